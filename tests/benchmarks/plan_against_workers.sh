#!/usr/bin/env bash
# Compares what plan says with what the workers of a server really hold.
set -euo pipefail

if [[ $# -eq 0 || $1 == --help ]]; then
    echo "usage: tests/benchmarks/plan_against_workers.sh MODEL [OPTIONS OF SERVE]
Runs on the CPU, and needs jq. It fails if any worker differs from the plan." >&2
    exit $(($# == 0 ? 2 : 0))
fi
gramline=${GRAMLINE_BUILD:-$(dirname "$0")/../../build}/gramline

held='.workers[] | {rank, layers, experts, table_rows, bytes}'
planned=$("$gramline" plan "$@" --device cpu --json | jq --compact-output "$held")

log=$(mktemp)
"$gramline" serve "$@" --device cpu --listen 127.0.0.1:0 2>"$log" &
server=$!
trap 'kill "$server" 2>/dev/null && wait "$server"; rm -f "$log"' EXIT
until address=$(sed -n 's/.*listening on //p' "$log") && [[ -n $address ]]; do
    if ! kill -0 "$server" 2>/dev/null; then
        cat "$log" >&2
        exit 2
    fi
    sleep 0.1
done
real=$("$gramline" status --server "$address" --json | jq --compact-output "$held")
printf 'planned:\n%s\nheld:\n%s\n' "$planned" "$real"
if [[ $planned != "$real" ]]; then
    echo "They differ."
    exit 1
fi
echo "They are equal."
