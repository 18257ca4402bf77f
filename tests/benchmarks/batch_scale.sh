#!/usr/bin/env bash
# Whether a batch's time grows in proportion to its length, and its memory not at all.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

if [[ ${1-} == --help ]]; then
    echo "usage: [REQUESTS=N] $0
Takes REQUESTS (100000) short requests, and ten times as many, through run and through submit.
It fails if the longer batch takes over 12 times the time, or 1.5 times a process's peak memory.
It needs GNU time, from Debian's package of that name."
    exit 0
fi

gramline=${GRAMLINE_BUILD:-$root/build}/gramline
short=${REQUESTS:-100000}
if ! [[ $short =~ ^[1-9][0-9]*$ ]]; then
    echo "batch_scale: REQUESTS must be a positive number" >&2
    exit 2
fi
scratch=$(mktemp -d)
server=
trap '[[ $server ]] && kill "$server"; wait; rm -rf "$scratch"' EXIT
trap 'cat "$scratch"/*.log >&2' ERR

# The model is as small as can be, so that the figures are those of the batch's own handling.
jq '.num_hidden_layers = 1 | .num_attention_heads = 2 | .vocab_size = 32' \
    "$root/tests/fixtures/llama-odd/config.json" >"$scratch/config.json"
model=("$scratch/config.json" --random-weights --device cpu --threads 1)

# Appends "NAME SECONDS KIB USER SYSTEM" to the figures. KIB is its largest process's peak.
measure() {
    local name=$1 count=$2
    /usr/bin/time --append --output "$scratch/figures" --format "$name %e %M %U %S" \
        "$gramline" "${@:3}" --input "$scratch/batch" --output "$scratch/results" --overwrite \
        2>"$scratch/client.log"
    [[ $(grep -c completion_tokens "$scratch/results") == "$count" ]]
}

for count in "$short" $((10 * short)); do
    seq "$count" | awk '{ printf "{\"prompt_ids\": [%d], \"max_tokens\": 1}\n", $1 % 32 }' \
        >"$scratch/batch"
    measure run "$count" run "${model[@]}"

    : >"$scratch/server.log"
    "$gramline" serve "${model[@]}" --listen 127.0.0.1:0 2>"$scratch/server.log" &
    server=$!
    until [[ $(<"$scratch/server.log") =~ listening\ on\ ([0-9.:]+) ]]; do
        kill -0 "$server"
        sleep 0.1
    done
    measure submit "$count" submit --server "${BASH_REMATCH[1]}"
    awk '/^VmHWM/ { print "serve", 0, $2 }' "/proc/$server/status" >>"$scratch/figures"
    kill "$server"
    wait "$server"
    server=
done

trap - ERR
awk -v short="$short" '
    BEGIN { printf "%d requests, then %d\n", short, 10 * short }
    !($1 in kib) { seconds[$1] = $2; kib[$1] = $3; busy[$1] = $4 + $5; next }
    {
        printf "%-7s %5.1f, %5.1f MiB: %.2fx", $1, kib[$1] / 1024, $3 / 1024, $3 / kib[$1]
        if ($2) printf "   %6.2f, %6.2f s: %.1fx", seconds[$1], $2, $2 / seconds[$1]
        if ($2) printf "   CPU time %.1fx", ($4 + $5) / busy[$1]
        printf "\n"
        if ($3 > 1.5 * kib[$1] || $2 > 12 * seconds[$1]) failed = 1
    }
    END { exit failed }' "$scratch/figures"
