#!/usr/bin/env bash
# Usage: tests/fuzz/run.sh [SECONDS [TARGET...]]
# Builds the fuzz targets with clang and runs them, as many at once as there are cores.
# With no arguments it is CI's short run, from a fixed seed. With SECONDS each target runs that
# long from a random seed, and goes on from the inputs that earlier such runs kept.
set -euo pipefail
cd "$(dirname "$0")/../.."

# The inputs that a short run tries, and the sources whose strings make each dictionary.
declare -A runs=([safetensors]=200 [config]=200 [control]=300 [batch]=400 [tokenizer]=1000
    [template]=3000)
declare -A sources=(
    [safetensors]='model/weights/checkpoint.c model/weights/source.c'
    [config]='model/*.c model/families/registry.c model/families/*/config.c model/families/*/ngram.c model/blocks/rope.c'
    [control]='tests/fuzz/fuzz_control.c'
    [batch]='launch/batch/*.c launch/batch/input/*.c coordinator/api/*/*.c'
    [tokenizer]='coordinator/text/tokenizer/*'
    [template]='coordinator/text/chat_template.c coordinator/text/jinja/*.c'
)

seconds=${1:-}
targets=("${@:2}")
((${#targets[@]})) || targets=(safetensors config control batch tokenizer template)
for target in "${targets[@]}"; do
    if [[ ! $seconds =~ ^([1-9][0-9]*)?$ || ! ${runs[$target]:-} ]]; then
        echo "Usage: $0 [SECONDS [TARGET...]], where the targets are ${!runs[*]}" >&2
        exit 2
    fi
done

build=$PWD/build-fuzz
launch/setup.sh clang libclang-rt-dev llvm
CC=clang cmake -S . -B "$build" -GNinja --log-level=WARNING -DGRAMLINE_CUDA=OFF \
    -DGRAMLINE_FUZZ=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS="-O0 -w -gline-tables-only -gdwarf-4 \
-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all" >/dev/null
cmake --build "$build" --parallel "$(nproc)" --target "${targets[@]/#/fuzz_}" -- --quiet

fuzz() {
    local target=$1 work=$build/$1${seconds:+-long}
    local program=$build/fuzz_$target log=$work/log limits=("-max_total_time=$seconds" -entropic_scale_per_exec_time=1)
    rm -rf "$work/seeds" "$work/tmp"
    if [[ ! $seconds ]]; then
        rm -rf "$work"
        limits=(-seed=1 "-runs=${runs[$target]}" -max_total_time=10)
    fi
    mkdir -p "$work"/{corpus,seeds,tmp}
    [[ ! -d tests/fuzz/cases/$target ]] || cp "tests/fuzz/cases/$target"/* "$work/seeds"
    # shellcheck disable=SC2086 # they are patterns
    grep -ohE '"[A-Za-z_][A-Za-z0-9_/-]*"' ${sources[$target]} | sort -u >"$work/words"

    export TMPDIR=$work/tmp UBSAN_OPTIONS=print_stacktrace=1
    if "$program" --seeds="$work/seeds" >"$log" 2>&1 &&
        "$program" "${limits[@]}" -dict="$work/words" -timeout=60 -close_fd_mask=3 \
            -artifact_prefix="$work/" "$work/corpus" "$work/seeds" >"$log" 2>&1; then
        sed -En "s/^#([0-9]+)\s+DONE\s+cov: ([0-9]+).*/$target: \1 inputs, \2 edges, no finding/p" "$log"
    else
        grep -vE '^(#[0-9]|\s*NEW_FUNC)' "$log" | cut -c -200 | tail -n 80
        echo "$target: FAILED; $program FILE runs an input again"
        return 1
    fi
}

rm -f "$build/failed"
for target in "${targets[@]}"; do
    (($(jobs -pr | wc -l) < $(nproc))) || wait -n
    { fuzz "$target" || touch "$build/failed"; } &
done
wait
[[ ! -e $build/failed ]]
