#!/usr/bin/env bash
# Builds Gramline, serves the demo model on 2 stages x 2 lanes, and sends it a batch over gRPC.
# It then times one request on such a grid, without drafts and with them.
# GRAMLINE_BUILD names another build folder.
set -euo pipefail
cd "$(dirname "$0")/.."
build=${GRAMLINE_BUILD:-build}

launch/setup.sh jq
CMAKE_GENERATOR=Ninja cmake -S . -B "$build" --log-level=WARNING >&2
cmake --build "$build" --target gramline >&2

log=$(mktemp)
server=
clean_up() {
    if [[ $server ]]; then
        kill "$server" 2>/dev/null || true
        wait "$server" || true
    fi
    rm -f "$log"
}
trap clean_up EXIT
trap 'exit 130' INT TERM HUP

# Rank 0 is the coordinator. The options let five ranks share a few cores, as root too, and stay
# on this host. Nothing here needs ssh, but Open MPI insists on some launcher.
echo "Starting a coordinator and 4 workers with mpirun" >&2
mpirun --allow-run-as-root --oversubscribe --bind-to none --mca plm_rsh_agent false \
    --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo \
    --mca odls_base_sigkill_timeout 0 -n 5 \
    "$build/gramline" serve launch/demo/model --device cpu --stages 2 --listen 127.0.0.1:0 \
    </dev/null >"$log" 2>&1 &
server=$!

deadline=$((SECONDS + 60))
until [[ $(<"$log") =~ listening\ on\ (127\.0\.0\.1:[0-9]+) ]]; do
    if ((SECONDS > deadline)) || ! kill -0 "$server" 2>/dev/null; then
        cat "$log" >&2
        echo "The server did not start." >&2
        exit 2
    fi
    sleep 0.1
done
address=${BASH_REMATCH[1]}
"$build/gramline" status --server "$address"

start=$(date +%s%N)
results=$("$build/gramline" submit --server "$address" --input launch/demo/prompts.jsonl)
nanoseconds=$(($(date +%s%N) - start))

jq --raw-output --slurp --slurpfile requests launch/demo/prompts.jsonl \
    --argjson nanoseconds "$nanoseconds" '
    (map(.usage.completion_tokens) | add) as $tokens
    | (to_entries[] | "\n[\($requests[.key].prompt)]\(.value.text)"),
      "\n\($tokens) tokens in \($nanoseconds / 1e6 | round) ms: "
        + "\($tokens * 1e9 / $nanoseconds | round) tokens/s"' <<<"$results"

kill "$server"
wait "$server" || true
server=
printf '\nOne request of 500 tokens, for which the draft layer gives the same text in fewer steps:\n'
for draft in "off" "mtp --draft-tokens 1"; do
    # shellcheck disable=SC2086 # $draft is several words
    "$build/gramline" run launch/demo/model --device cpu --workers 4 --stages 2 --draft $draft \
        --input - >/dev/null 2>"$log" \
        <<<'{"prompt": "In the beginning", "max_tokens": 500, "ignore_eos": true, "seed": 1}' ||
        { cat "$log" >&2 && exit 2; }
    speed=$(sed --quiet 's/.* \([0-9]*\)\.[0-9]* tokens.s generated.*/\1/p' "$log")
    accepted=$(sed --quiet 's/.* \([0-9]*\) of [0-9]* drafted tokens.*/\1/p' "$log")
    printf -- '--draft %-21s %d steps, %d tokens/s\n' "$draft" $((500 - ${accepted:-0})) "$speed"
done
