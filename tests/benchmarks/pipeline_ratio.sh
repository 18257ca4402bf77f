#!/usr/bin/env bash
# What pipelining costs: two one-thread stages against two independent one-thread engines.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

if [[ ${1-} == --help ]]; then
    echo "usage: [ROUNDS=N] [PROMPTS=N] $0 [MODEL [FLAGS OF THE PIPELINE...]]
Both sides prefill PROMPTS (96) prompts of 128 tokens, 256 tokens a step, in each of ROUNDS (2).
MODEL is a folder or a config.json, with random weights; by default SmolLM2-135M's shapes."
    exit 0
fi

gramline=${GRAMLINE_BUILD:-$root/build}/gramline
model=${1:-$root/model/llama/configs/smollm2-135m.json}
rounds=${ROUNDS:-2}
prompts=${PROMPTS:-96}
if ! [[ $rounds =~ ^[1-9][0-9]*$ && $prompts =~ ^[1-9][0-9]*$ ]] || ((prompts % 2)); then
    echo "pipeline_ratio: ROUNDS must be a positive number, and PROMPTS an even one" >&2
    exit 2
fi
scratch=$(mktemp -d)
servers=()
declare -A address
trap 'kill "${servers[@]}" 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT

serve() {
    local name=$1
    : >"$scratch/$name.log"
    "$gramline" serve "$model" --random-weights --device cpu --threads 1 --max-batch-tokens 256 \
        --no-prefix-cache --listen 127.0.0.1:0 "${@:2}" 2>"$scratch/$name.log" &
    servers+=($!)
    until address[$name]=$(grep -oP 'listening on \K\S+' "$scratch/$name.log"); do
        kill -0 $! 2>/dev/null || { cat "$scratch/$name.log" >&2 && exit 2; }
        sleep 0.05
    done
}

# Sends a server the prompts from number $2 to number $3.
prefill() {
    sed -n "$2,$3p" "$scratch/prompts" |
        "$gramline" submit --server "${address[$1]}" --input - >/dev/null 2>"$scratch/$1.error" ||
        { cat "$scratch/$1.error" >&2 && return 2; }
}

# Prints the tokens a second of one server that gets these prompts.
rate() {
    local began=${EPOCHREALTIME/[.,]/}
    prefill "$@" || return
    echo $((($3 - $2 + 1) * 128 * 1000000 / (${EPOCHREALTIME/[.,]/} - began)))
}

run_pipeline() {
    piped=$(rate pipeline 1 "$prompts")
}

run_engines() {
    rate first 1 $((prompts / 2)) >"$scratch/rate" &
    local other=$!
    apart=$(rate second $((prompts / 2 + 1)) "$prompts")
    wait "$other"
    apart=$((apart + $(<"$scratch/rate")))
}

awk -v prompts="$prompts" 'BEGIN {
    for (p = 0; p < prompts; p++) {
        printf "{\"max_tokens\": 1, \"prompt_ids\": ["
        for (t = 0; t < 128; t++) printf "%s%d", t ? ", " : "", rand() * 256
        print "]}"
    }
}' >"$scratch/prompts"
serve pipeline --workers 2 --stages 2 "${@:2}"
serve first --workers 1
serve second --workers 1
for name in pipeline first second; do prefill $name 1 2; done

all_piped=0 all_apart=0
for ((round = 1; round <= rounds; round++)); do
    # The order alternates, so that a host that drifts favours neither side.
    if ((round % 2)); then run_pipeline; else run_engines; fi
    if ((round % 2)); then run_engines; else run_pipeline; fi
    echo "round $round: 2 stages $piped tokens/s, 2 engines $apart tokens/s"
    all_piped=$((all_piped + piped)) all_apart=$((all_apart + apart))
done
echo "the pipeline has $((100 * all_piped / all_apart))% of the engines' throughput"
