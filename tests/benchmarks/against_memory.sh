#!/usr/bin/env bash
# Throughput with a large table cold on disk, against that with a small table in memory.
set -euo pipefail

if [[ $# -lt 2 ]]; then
    echo "usage: tests/benchmarks/against_memory.sh LARGE SMALL [ROUNDS [OPTIONS OF BENCH]]
LARGE and SMALL are checkpoints that differ only in their tables. Each round (default 1) runs both
on the CPU, by default with 4 requests of 256 + 16 new random tokens at once. Needs jq." >&2
    [[ ${1:-} == --help ]] && exit 0
    exit 2
fi
large=$1 small=$2 rounds=${3:-1}
shift $(($# < 3 ? $# : 3))
gramline=${GRAMLINE_BUILD:-$(dirname "$0")/../../build}/gramline

# With O_DIRECT the page cache cannot help, but a file system may not have it.
chill() {
    for file in "$1"/*.safetensors; do dd if="$file" iflag=nocache count=0 status=none; done
}

# The buffer that measures the limits would hide the table's part of the peak memory.
measure() {
    "$gramline" bench --device cpu --prompt-tokens 256 --output-tokens 16 --concurrency 4 \
        --runs 1 --no-warm-up --no-limits --seed "$RANDOM" --json "$@" | jq '.cases[0].warm'
}

small_table=$("$gramline" plan "$small" --json | jq .model.table_bytes)
ratios=()
for ((round = 1; round <= rounds; round++)); do
    chill "$large"
    disk=$(measure "$large" --tables disk "$@")
    memory=$(measure "$small" --tables host "$@")
    ratios+=("$(jq --slurp 'map(.total.tokens_per_second) | .[0] / .[1]' <<<"$disk $memory")")
    jq --slurp --raw-output --argjson table "$small_table" '
        def percent: (. * 1000 | round) / 10;
        def ratio(phase): map(phase.tokens_per_second) | .[0] / .[1] | percent;
        "disk \(.[0].total.tokens_per_second) tokens/s, memory \(.[1].total.tokens_per_second):" +
        " \(ratio(.total))%; waiting for rows: \(.[0].whole.stages[0].table_wait | percent)% of" +
        " the time; the table takes" +
        " \((.[0].peak_resident_bytes - .[1].peak_resident_bytes + $table) / 1e6 | round) MB"
    ' <<<"$disk $memory"
done
printf '%s\n' "${ratios[@]}" |
    jq --slurp --raw-output '"median: \(sort[length / 2 | floor] * 100 | round)% of the throughput"'
