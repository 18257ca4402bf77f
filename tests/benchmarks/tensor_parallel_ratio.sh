#!/usr/bin/env bash
# What tensor parallelism costs: two one-thread workers against one worker with two threads.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

if [[ $# == 0 || $1 == --help ]]; then
    echo "usage: [ROUNDS=N] [TOKENS=N] $0 MODEL [FLAGS OF BOTH SIDES...]
Both sides decode TOKENS (24) tokens of one sequence, in each of ROUNDS (8). Both are loaded at once."
    exit 0
fi

gramline=${GRAMLINE_BUILD:-$root/build}/gramline
rounds=${ROUNDS:-8}
tokens=${TOKENS:-24}
if ! [[ $rounds =~ ^[1-9][0-9]*$ && $tokens =~ ^[1-9][0-9]*$ ]]; then
    echo "tensor_parallel_ratio: ROUNDS and TOKENS must be positive numbers" >&2
    exit 2
fi
scratch=$(mktemp -d)
servers=()
declare -A address micros=([split]=0 [whole]=0) total=([split]=0 [whole]=0)
trap 'kill "${servers[@]}" 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT

serve() {
    local name=$1
    : >"$scratch/$name.log"
    "$gramline" serve "${@:2}" --device cpu --stages 1 --kv-tokens 4096 --no-prefix-cache \
        --draft off --listen 127.0.0.1:0 2>"$scratch/$name.log" &
    servers+=($!)
    until address[$name]=$(grep -oP 'listening on \K\S+' "$scratch/$name.log"); do
        kill -0 $! 2>/dev/null || { cat "$scratch/$name.log" >&2 && exit 2; }
        sleep 0.05
    done
}

# The prompt is one token, so every step is like a decode step.
decode() {
    local began=${EPOCHREALTIME/[.,]/}
    echo "{\"prompt_ids\": [5], \"max_tokens\": $2, \"temperature\": 0, \"ignore_eos\": true}" |
        "$gramline" submit --server "${address[$1]}" --input - >"$scratch/$1.out" 2>"$scratch/error" ||
        { cat "$scratch/error" >&2 && exit 2; }
    micros[$1]=$((${EPOCHREALTIME/[.,]/} - began))
}

rate() {
    awk "BEGIN { printf \"%.2f tokens/s\", $1 * 1e6 / $2 }"
}

serve split "$@" --workers 2 --tensor-parallel 2 --threads 1
serve whole "$@" --workers 1 --threads 2
for name in split whole; do decode $name 2; done

for ((round = 1; round <= rounds; round++)); do
    # The order alternates, so that a host that drifts favours neither side.
    if ((round % 2)); then order=(split whole); else order=(whole split); fi
    for name in "${order[@]}"; do
        decode "$name" "$tokens"
        total[$name]=$((total[$name] + micros[$name]))
    done
    if ! cmp -s "$scratch/split.out" "$scratch/whole.out"; then
        echo "tensor_parallel_ratio: the two sides gave different results" >&2
        exit 1
    fi
    echo "round $round: 2 workers $(rate "$tokens" "${micros[split]}")," \
        "2 threads $(rate "$tokens" "${micros[whole]}"), $((100 * micros[whole] / micros[split]))%"
done
echo "2 workers $(rate $((rounds * tokens)) "${total[split]}")," \
    "2 threads $(rate $((rounds * tokens)) "${total[whole]}"):" \
    "the workers have $((100 * total[whole] / total[split]))% of the threads' speed"
