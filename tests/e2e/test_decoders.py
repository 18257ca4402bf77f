"""What a recording can make the server do: its decoders' limits, and their ends."""

import os
import re
import shutil
import signal
import socket
import struct
import subprocess

import grpc
import numpy as np
import psutil
import pytest
from harness import BUILD, GRAMLINE, TIME_LIMIT, Process, Server, is_alive, json_lines, wait_until
from recordings import RATE, TDT, ffmpeg_forms, save, speech, wav
from riva.client.proto import riva_asr_pb2, riva_asr_pb2_grpc

CPU = ("--device", "cpu", "--threads", 1, "--dtype", "f32")
CLIP = TDT / "clip1.wav"
GOLDENS = {case["id"]: case["expected"] for case in json_lines((TDT / "cases.jsonl").read_text())}
TEXT = GOLDENS["clip1-full"]["text"]


@pytest.fixture(scope="module")
def server():
    with Server(TDT, *CPU) as running:
        yield running


def decoders_of(server):
    children = psutil.Process(server.popen.pid).children()
    return [child for child in children if is_alive(child) and child.name() == "gramline-decode"]


def transcribe(server, folder, *files):
    for i, content in enumerate(files):
        (folder / str(i)).write_bytes(content)
    return (
        server.submit([{"audio": str(folder / str(i))} for i in range(len(files))]).wait().results
    )


def box(name, *parts):
    body = b"".join(parts)
    return struct.pack(">I", 8 + len(body)) + name + body


def edit_box(mp4, path, change):
    """Replaces the last box of a path with change(its bytes)."""
    at = 0
    while mp4[at + 4 : at + 8] != path[0]:
        at += int.from_bytes(mp4[at : at + 4], "big")
    end = at + int.from_bytes(mp4[at : at + 4], "big")
    if len(path) == 1:
        return mp4[:at] + change(mp4[at:end]) + mp4[end:]
    return mp4[:at] + box(path[0], edit_box(mp4[at + 8 : end], path[1:], change)) + mp4[end:]


MEDIA = [b"moov", b"trak", b"mdia", b"minf"]


def test_a_file_cannot_name_a_path_or_a_url(server, tmp_path):
    secret = tmp_path / "secret.wav"
    secret.write_bytes(wav(speech()))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        concat = "ffconcat version 1.0\nfile '{}'\n"
        lists = [form.format(place).encode() for form in (hls, concat) for place in (url, secret)]
        for result in transcribe(server, tmp_path, *lists):
            assert re.search("of (hls|concat|unknown) format", result["error"]["message"])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()

    # A QuickTime alias says that the samples are in another file.
    m4a = ffmpeg_forms()["alac.m4a"]
    secret.write_bytes(m4a)
    path = bytes(secret) + bytes(len(bytes(secret)) % 2)
    record = bytes(14 + 28 + 12 + 64 + 16) + struct.pack(">hh", 1, 1) + bytes(16)
    alias = box(b"alis", record, struct.pack(">hh", 2, len(path)), path, b"\xff\xff\0\0")
    elsewhere = box(b"dinf", box(b"dref", struct.pack(">II", 0, 1), alias))
    (result,) = transcribe(server, tmp_path, edit_box(m4a, [*MEDIA, b"dinf"], lambda _: elsewhere))
    assert "refers to another file" in result["error"]["message"]
    for decoder in decoders_of(server):
        assert (decoder.rlimit(psutil.RLIMIT_NOFILE), decoder.num_fds()) == ((0, 0), 3)


def test_a_small_file_cannot_take_much_memory(server, tmp_path):
    count = 50_000_000  # FFmpeg's index takes 24 bytes for each of these packets
    m4a = ffmpeg_forms()["phone.m4a"]
    tables = {b"stsz": (0, 1, count), b"stts": (0, 1, count, 1024), b"stsc": (0, 1, 1, count, 1)}
    for name, fields in tables.items():
        table = box(name, struct.pack(f">{len(fields)}I", *fields))
        m4a = edit_box(m4a, [*MEDIA, b"stbl", name], lambda _, table=table: table)
    log = server.stderr
    bomb, silence, after = transcribe(
        server, tmp_path, m4a, save(np.zeros(RATE), "FLAC", rate=1000) * 700, CLIP.read_bytes()
    )
    assert "needs more than the 256 MiB of memory" in bomb["error"]["message"]
    assert "longer than the limit of 10800.00 s" in silence["error"]["message"]
    assert after["text"] == TEXT
    assert server.stderr == log
    (decoder,) = decoders_of(server)
    with open(f"/proc/{decoder.pid}/status") as status:
        assert int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) < 400_000
    assert decoder.rlimit(psutil.RLIMIT_AS)[1] - decoder.memory_info().vms <= 256 << 20


def test_a_decoder_is_stopped_at_the_deadline_and_replaced_when_it_dies(server):
    lines = [{"audio": str(CLIP)}]
    assert server.generate(lines)[0]["text"] == TEXT
    (frozen,) = decoders_of(server)
    frozen.suspend()
    request = riva_asr_pb2.RecognizeRequest(audio=CLIP.read_bytes())
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        grpc.channel_ready_future(channel).result(TIME_LIMIT)
        with pytest.raises(grpc.RpcError) as caught:
            riva_asr_pb2_grpc.RivaSpeechRecognitionStub(channel).Recognize(request, timeout=3)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: not is_alive(frozen), "the decoder to be killed")

    assert server.generate(lines)[0]["text"] == TEXT
    (decoder,) = decoders_of(server)
    decoder.send_signal(signal.SIGTERM)  # a service manager sends this to all of a server
    assert server.generate(lines)[0]["text"] == TEXT
    assert decoders_of(server) == [decoder]
    decoder.kill()
    wait_until(lambda: not is_alive(decoder), "the decoder to end")
    assert server.generate(lines)[0]["text"] == TEXT


def test_a_missing_decoder_is_named_and_the_bundles_stands_in(tmp_path):
    program = shutil.copy(GRAMLINE, tmp_path)
    missing = Process([program, "transcribe", TDT, CLIP, *CPU]).wait()
    assert missing.returncode == 2
    assert "speech needs gramline-decode" in missing.stderr
    os.symlink(BUILD / "tests/plain_decode", tmp_path / "gramline-decode")
    assert Process([program, "transcribe", TDT, CLIP, *CPU]).succeed().stdout == TEXT + "\n"
    libraries = subprocess.check_output(["ldd", program], text=True, timeout=TIME_LIMIT)
    assert "libav" not in libraries
