#!/usr/bin/env bash
# Usage: tests/install/check.sh [unpacked | fresh | git]
# Installs Gramline outside the checkout, and has it serve the demo model to the Python client.
#   unpacked  The packages of the build in GRAMLINE_BUILD, unpacked; the client's wheel. CI runs this.
#   fresh     The same package, installed by apt in a new Debian 12 root; the wheel, in a new venv.
#             It needs root.
#   git       A build and a client from this repository's git URL, as of its last commit.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD build=$(realpath "${GRAMLINE_BUILD:-build}") mode=${1:-unpacked}
work=$(mktemp -d)
server=
clean_up() {
    [[ ! $server ]] || kill "$server" 2>/dev/null || true
    wait
    rm -rf --one-file-system "$work"
}
trap clean_up EXIT
trap 'exit 130' INT TERM HUP
pip_flags=(--quiet --disable-pip-version-check)

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

make_packages() {
    "$root/launch/setup.sh" dpkg-dev file
    cpack --config "$build/CPackConfig.cmake" -B "$work/packages" >"$work/cpack.log" ||
        fail "$(<"$work/cpack.log")"
    "$root/.venv/bin/pip" wheel "${pip_flags[@]}" --no-deps --no-build-isolation \
        --wheel-dir "$work/packages" "$root"
}

new_client() {
    python3 -m venv "$work/venv"
    "$work/venv/bin/pip" install "${pip_flags[@]}" "$1"
    python=("$work/venv/bin/python")
}

# Takes the installation's prefix, as the program sees it, and then the words that go before it.
serve_demo() {
    local prefix=$1 deadline=$((SECONDS + 90)) model text
    local gramline=("${@:2}" "$prefix/bin/gramline")
    model=$("${gramline[@]}" --help | sed -En 's/^ *gramline serve (\S+).*/\1/p')
    [[ $model == "$prefix/share/gramline/demo/model" ]] || fail "--help names the model $model"
    "${gramline[@]}" serve "$model" --device cpu --workers 2 --listen 127.0.0.1:0 2>"$work/log" &
    server=$!
    until [[ -e $work/log && $(<"$work/log") =~ listening\ on\ (127\.0\.0\.1:[0-9]+) ]]; do
        if ((SECONDS > deadline)) || ! kill -0 "$server" 2>/dev/null; then
            fail "the server did not start: $(<"$work/log")"
        fi
        sleep 0.1
    done
    text=$(timeout 90 "${python[@]}" - "${BASH_REMATCH[1]}" "$work" <<'PYTHON'
import sys
import gramline
assert gramline.__file__.startswith(sys.argv[2]), gramline.__file__
with gramline.Client(sys.argv[1]) as client:
    print(client.generate(prompt="And the king said", max_tokens=8, temperature=0).text)
PYTHON
    )
    [[ $text == " unto"* ]] || fail "the answer is: $text"
    kill "$server"
    wait "$server" || fail "the server ended badly: $(<"$work/log")"
    server=
    echo "$mode: $prefix/bin/gramline served: And the king said$text"
}

check_files() {
    local prefix=$1 complaints
    "$root/launch/setup.sh" groff-base
    complaints=$(zcat "$prefix/share/man/man1/gramline.1.gz" | groff -man -Tutf8 -ww -z 2>&1)
    [[ ! $complaints ]] || fail "the manual page: $complaints"
    bash -ec 'source "$0"; complete -p gramline' \
        "$prefix/share/bash-completion/completions/gramline" >/dev/null
    (cd "$prefix/share/gramline/proto" && protoc -o/dev/null ./*.proto)
    "$prefix/bin/gramline" plan "$prefix/share/gramline/configs/longcat-flash-lite.json" \
        --gpu h100 >/dev/null
    local speech=$root/tests/fixtures/parakeet-tdt-tiny
    [[ $("$prefix/bin/gramline" transcribe "$speech" "$speech/clip1.wav" --device cpu) ]] ||
        fail "the installed program transcribes nothing"
    [[ -e $build/libgramline-cuda.so ]] || return 0
    # Only a module that has loaded can find that it has no GPU.
    complaints=$(CUDA_VISIBLE_DEVICES='' "$prefix/bin/gramline" run "$prefix/share/gramline/demo/model" \
        --device cuda --input /dev/null 2>&1) || true
    [[ $complaints =~ no\ (GPU|NVIDIA\ driver) ]] || fail "the CUDA module: $complaints"
}

unpacked() {
    make_packages
    for package in "$work"/packages/*.deb; do
        dpkg-deb --extract "$package" "$work/root"
    done
    [[ $(dpkg-deb --field "$work"/packages/gramline_*.deb Depends) == *openmpi-bin*libavformat*libgrpc*libxxhash* ]] ||
        fail "the package lacks dependencies"
    "$root/.venv/bin/pip" install "${pip_flags[@]}" --no-deps --target "$work/site" \
        "$work"/packages/*.whl
    python=(env "PYTHONPATH=$work/site" "$root/.venv/bin/python")
    check_files "$work/root/usr"
    serve_demo "$work/root/usr"
}

fresh() {
    ((EUID == 0)) || fail "a new root needs root"
    make_packages
    "$root/launch/setup.sh" debootstrap
    # The mounts are a namespace's, so that they end with it.
    # shellcheck disable=SC2016 # for the inner shell
    local inside=(unshare --mount sh -c 'for folder in proc sys dev; do
        mount --rbind "/$folder" "$0/$folder"; done && exec chroot "$0" "$@"' "$work/root")
    # shellcheck disable=SC2016 # apt's own variable
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | head -n 1)
    unshare --mount debootstrap --variant=minbase bookworm "$work/root" "$mirror" >"$work/log" ||
        fail "$(tail "$work/log")"
    cp "$work"/packages/gramline_*.deb "$work/root/gramline.deb"
    "${inside[@]}" env DEBIAN_FRONTEND=noninteractive sh -c 'apt-get update &&
        apt-get install --yes --no-install-recommends /gramline.deb' >"$work/log" 2>&1 ||
        fail "$(tail "$work/log")"
    new_client "$work"/packages/*.whl
    serve_demo /usr "${inside[@]}"
}

from_git() {
    git clone --quiet "file://$root" source
    cp -r "$root/build-xgrammar" source # which saves compiling it again
    source/launch/setup.sh
    cmake -S source -B source/build -GNinja -DGRAMLINE_TESTS=OFF -DGRAMLINE_CUDA=OFF >/dev/null
    cmake --build source/build >"$work/log" || fail "$(tail -n 40 "$work/log")"
    cmake --install source/build --prefix "$work/prefix" >/dev/null
    rm -rf source
    new_client "git+file://$root"
    serve_demo "$work/prefix"
}

cd "$work"
case $mode in
unpacked | fresh) "$mode" ;;
git) from_git ;;
*) fail "Usage: $0 [unpacked | fresh | git]" ;;
esac
