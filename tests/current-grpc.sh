#!/usr/bin/env bash
# Checks that the binding compiles with a current gRPC as well as with Debian's. It needs a finished
# build, and that gRPC's headers under PREFIX/include, where tests/setup.sh puts them.
#   tests/current-grpc.sh [PREFIX]
set -euo pipefail
cd "$(dirname "$0")/.."
headers=${1:-.venv/grpc}/include

if [[ ! -e $headers/grpc/credentials.h ]]; then
    echo "$headers has no headers of gRPC 1.67 or later" >&2
    exit 1
fi
# Only gRPC's own are shown to the compiler, or the prefix's OpenSSL would be taken too.
only=$(mktemp -d)
trap 'rm -r "$only"' EXIT
ln -s "$(realpath "$headers/grpc")" "$only/grpc"
"${CC:-cc}" -std=c11 -D_GNU_SOURCE -fsyntax-only -Wall -Wextra -Werror -I. -isystem "$only" \
    -isystem "${GRAMLINE_BUILD:-build}/generated" proto/rpc/*.c
