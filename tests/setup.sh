#!/usr/bin/env bash
# Installs what the tests need and is missing: Debian packages, and Python packages in .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

launch/setup.sh espeak-ng ffmpeg iproute2 jq python3 python3-venv ca-certificates
[[ -x .venv/bin/pip ]] || python3 -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check --requirement tests/requirements.txt
# The tests run offline, and read these tokenizers from the Hugging Face cache.
.venv/bin/python - <<'END'
from huggingface_hub import hf_hub_download, try_to_load_from_cache

for name in (
    ("openai-community/gpt2", "tokenizer.json"),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json"),
):
    try_to_load_from_cache(*name) or hf_hub_download(*name)
END
# Debian 12 has no grpcurl. Its test is skipped on a host that has neither it nor micromamba.
if ! command -v grpcurl >/dev/null && [[ ! -x .venv/grpcurl/bin/grpcurl ]] &&
    command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/.venv/grpcurl" --channel conda-forge grpcurl
fi
# tests/current-grpc.sh compiles against a newer gRPC than Debian's, and needs only its headers.
if [[ ! -e .venv/grpc/include/grpc/credentials.h ]] && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --no-deps --prefix "$PWD/.venv/grpc" --channel conda-forge \
        'libgrpc>=1.67'
fi
# Installing Debian's prometheus would start a server, so only promtool is taken from the package.
if ! command -v promtool >/dev/null && [[ ! -x .venv/promtool/usr/bin/promtool ]]; then
    mkdir -p .venv/promtool
    (cd .venv/promtool && apt-get -qq download prometheus &&
        dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x ./usr/bin/promtool && rm prometheus_*.deb) ||
        echo "There is no promtool, so its test will be skipped." >&2
fi
