#!/usr/bin/env bash
# Installs those of Gramline's Debian 12 packages that are missing, and compiles XGrammar.
# Arguments name further packages.
set -euo pipefail

packages=(
    gcc g++ libc6-dev cmake ninja-build pkgconf patch python3-pip ca-certificates
    libopenmpi-dev openmpi-bin libhwloc-dev
    libgrpc-dev grpc-proto libprotobuf-c-dev protobuf-compiler protobuf-c-compiler
    libjansson-dev libpcre2-dev libutf8proc-dev liburing-dev libmicrohttpd-dev libcmocka-dev
    libssl-dev libcurl4-openssl-dev zlib1g-dev libxxhash-dev
    libavformat-dev libavcodec-dev libavutil-dev libsndfile1-dev libsoxr-dev
    "$@"
)

xgrammar=$(dirname "$0")/xgrammar.sh

if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get, so see to the equivalents of: ${packages[*]}" >&2
    exec "$xgrammar"
fi

missing=()
for package in "${packages[@]}"; do
    state=$(dpkg-query --show --showformat='${db:Status-Status} ' "$package" 2>/dev/null) || true
    [[ " $state" == *" installed "* ]] || missing+=("$package")
done
((${#missing[@]})) || exec "$xgrammar"

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
        echo "There is no sudo. As root, run: apt-get install ${missing[*]}" >&2
        exit 2
    fi
    apt=(sudo "${apt[@]}")
fi
echo "Installing ${missing[*]}" >&2
"${apt[@]}" update >&2
"${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >&2
exec "$xgrammar"
