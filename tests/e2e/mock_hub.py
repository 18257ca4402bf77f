"""A Hugging Face hub on loopback, which sends large files on to a second server."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

COMMIT = "c0ffee" + "0" * 34
PAGE = 3


def is_large(name):
    return name.endswith(".safetensors")


def entry_of(name, data):
    blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": name, "size": len(data), "oid": blob}
    if is_large(name):
        digest = hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
    return entry


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, code, body=b"", headers=None, size=None):
        self.send_response(code)
        for name, value in {"Content-Length": size or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        parts = url.path.removeprefix("/api/models").split("/", 5)[1:]
        repository, action = "/".join(parts[:2]), parts[2]
        files, token = hub.models.get(repository), self.headers["Authorization"]
        is_store = self.server is hub.store
        hub.requests.append((is_store, token))
        if files is None:
            return self.answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if action == "revision":
            return self.answer(200, json.dumps({"id": repository, "sha": hub.commit}).encode())
        entries = {
            name: entry_of(name, data) | hub.listed.get(name, {}) for name, data in files.items()
        }
        if action == "tree":
            return self.send_page(url, list(entries.values()))
        name = parts[4]
        if hub.token and not is_store and token != f"Bearer {hub.token}":
            return self.answer(403, b"{}", {"X-Error-Code": "GatedRepo", "X-Error-Message": token})
        if name not in files:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        etag = entries[name].get("lfs", entries[name])["oid"]
        headers = {"X-Repo-Commit": hub.commit, "ETag": f'"{etag}"'}
        if is_large(name) and not is_store:
            headers |= {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": len(files[name])}
            return self.answer(302, b"moved", headers | {"Location": hub.url(hub.store) + url.path})
        return self.send_file(name, files[name], headers)

    do_HEAD = do_GET

    def send_page(self, url, entries):
        hub, start = self.server.hub, int(parse_qs(url.query).get("cursor", [0])[0])
        link = {"Link": f'<{hub.url(hub.front)}{url.path}?cursor={start + PAGE}>; rel="next"'}
        body = json.dumps(entries[start : start + PAGE]).encode()
        self.answer(200, body, link if start + PAGE < len(entries) else {})

    def send_file(self, name, data, headers):
        hub = self.server.hub
        wanted = self.headers["Range"] if hub.ranges else None
        start = int(wanted.removeprefix("bytes=").removesuffix("-")) if wanted else 0
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        body = data[start:]
        if self.command == "GET":
            hub.fetched.append((name, start))
            body = hub.alter(name, body)
        self.answer(206 if wanted else 200, body, headers, max(len(body), len(data) - start))


class Hub:
    """`alter` may change or hold back a file's bytes, and `listed` its entry in the list."""

    def __init__(self, home):
        self.home, self.models, self.listed = home, {}, {}
        self.commit, self.token, self.ranges = COMMIT, None, True
        self.requests, self.fetched = [], []
        self.alter = lambda _, body: body
        self.front, self.store = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in "ab")
        for server in (self.front, self.store):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        self.env = {"HF_HOME": str(home), "HF_ENDPOINT": self.url(self.front) + "/"}
        self.env |= {"HF_HUB_OFFLINE": "0", "no_proxy": "*", "HF_HUB_DISABLE_PROGRESS_BARS": ""}
        self.env |= {"HF_HUB_ETAG_TIMEOUT": "90", "HF_HUB_DOWNLOAD_TIMEOUT": "90"}
        for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH"):
            self.env[name] = ""
        self.env |= {"HUGGING_FACE_HUB_TOKEN": "", "HF_HUB_DISABLE_IMPLICIT_TOKEN": ""}

    def url(self, server):
        return f"http://127.0.0.1:{server.server_port}"

    def add(self, name, folder, more=None):
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        self.models[name] = files | (more or {})
        return self.models[name]

    def names_fetched(self):
        return sorted(name for name, _ in self.fetched)

    def close(self):
        for server in (self.front, self.store):
            server.shutdown()
            server.server_close()
