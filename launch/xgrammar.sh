#!/usr/bin/env bash
# Fetches XGrammar's source with pip, and compiles it into build-xgrammar/, where every build folder
# of this checkout finds it. It does nothing if that is up to date. setup.sh runs it.
set -euo pipefail
cd "$(dirname "$0")/.."

version=0.2.9
sha256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
# Higher levels take longer to compile, and masks are a small part of a step already.
flags=(-std=c++17 -O1 -fPIC -w -DXGRAMMAR_ENABLE_CPPTRACE=0 -DXGRAMMAR_ENABLE_INTERNAL_CHECK=0)

folder=$PWD/build-xgrammar
stamp="$sha256 ${flags[*]} $(sha256sum <launch/xgrammar.patch)"
[[ ! -e $folder/stamp || $(<"$folder/stamp") != "$stamp" ]] || exit 0

echo "Compiling XGrammar $version, once" >&2
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
echo "xgrammar==$version --hash=sha256:$sha256" >"$work/requirements.txt"
python3 -m pip download --quiet --disable-pip-version-check --no-deps --no-binary xgrammar \
    --require-hashes --requirement "$work/requirements.txt" --dest "$work" >&2
tar --extract --strip-components=1 --file "$work/xgrammar-$version.tar.gz" --directory "$work"
patch --quiet --strip=1 --directory "$work" <launch/xgrammar.patch

cd "$work"
# The largest files go first, so that the cores finish together.
find cpp -name '*.cc' -not -path '*/tvm_ffi/*' -printf '%s %p\n' | sort -rn | cut -d' ' -f2 |
    xargs --max-procs="$(nproc)" --max-args=1 "${CXX:-g++}" -c "${flags[@]}" \
        -Iinclude -I3rdparty/picojson -I3rdparty/dlpack/include
rm -rf "$folder"
mkdir -p "$folder/include"
ar rcs "$folder/libxgrammar.a" ./*.o
cp -r include/xgrammar 3rdparty/dlpack/include/dlpack "$folder/include"
cp LICENSE NOTICE "$folder"
echo "$stamp" >"$folder/stamp"
