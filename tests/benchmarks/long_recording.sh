#!/usr/bin/env bash
# What a long recording costs: an hour of audio against six minutes, both with local attention.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

if [[ ${1-} == --help ]]; then
    echo "usage: [LAYERS=N] $0 [FLAGS OF THE SERVER...]
The model is parakeet-ctc-0.6b with random weights, cut to LAYERS (2). Each recording goes to a
new server. Times leave out loading, and the memory is the sum of each process's peak.
Processor time is the one to trust on a busy host."
    exit 0
fi

gramline=${GRAMLINE_BUILD:-$root/build}/gramline
layers=${LAYERS:-2}
if ! [[ $layers =~ ^[1-9][0-9]*$ ]]; then
    echo "long_recording: LAYERS must be a positive number" >&2
    exit 2
fi
scratch=$(mktemp -d)
server=
trap '[[ -z $server ]] || kill "$server"; wait; rm -rf "$scratch"' EXIT
sed "s/\"num_hidden_layers\": 24/\"num_hidden_layers\": $layers/" \
    "$root/model/parakeet/configs/parakeet-ctc-0.6b.json" >"$scratch/config.json"

# Noise, as 16-bit mono at 16 kHz in a WAV file that does not state its length.
write_noise() {
    printf 'RIFF\xff\xff\xff\xffWAVEfmt \x10\0\0\0\1\0\1\0\x80\x3e\0\0\0\x7d\0\0\2\0\x10\0'
    printf 'data\xff\xff\xff\xff'
    head -c $(($1 * 60 * 32000)) /dev/urandom
}

peak_kib() {
    local sum=0 pid
    for pid; do
        sum=$((sum + $(awk '/^VmHWM/ { print $2 }' "/proc/$pid/status")))
    done
    echo "$sum"
}

ticks() {
    local sum=0 pid
    for pid; do
        sum=$((sum + $(awk '{ print $14 + $15 }' "/proc/$pid/stat")))
    done
    echo "$sum"
}

measure() {
    local minutes=$1 address began ended workers before
    write_noise "$minutes" >"$scratch/noise.wav"
    echo '{"audio": "noise.wav", "attention": "local:128,128"}' >"$scratch/batch"
    : >"$scratch/log"
    "$gramline" serve "$scratch/config.json" --random-weights --listen 127.0.0.1:0 "${@:2}" \
        2>"$scratch/log" &
    server=$!
    until address=$(grep -oP 'listening on \K\S+' "$scratch/log"); do
        kill -0 "$server" 2>/dev/null || { server= && cat "$scratch/log" >&2 && exit 2; }
        sleep 0.05
    done
    mapfile -t workers < <("$gramline" status --server "$address" --json | grep -oP '"pid": *\K\d+')
    before=$(ticks "$server" "${workers[@]}")
    began=$(date +%s.%N)
    "$gramline" submit --server "$address" --input "$scratch/batch" >"$scratch/out" 2>&1 ||
        { cat "$scratch/out" >&2 && exit 1; }
    ended=$(date +%s.%N)
    echo "$minutes $began $ended $(peak_kib "$server") $(peak_kib "${workers[@]}")" \
        "$(($(ticks "$server" "${workers[@]}") - before))" >>"$scratch/figures"
    kill "$server"
    wait "$server"
    server=
}

measure 6 "$@"
measure 60 "$@"
awk -v hertz="$(getconf CLK_TCK)" '{
    seconds[NR] = $3 - $2; memory[NR] = $4 + $5; used[NR] = $6 / hertz
    printf "%2d minutes: %5.1f s, %5.1f s of processor time; ", $1, seconds[NR], used[NR]
    printf "coordinator %3.0f MiB, workers %3.0f MiB\n", $4 / 1024, $5 / 1024
} END {
    printf "an hour takes %.1f times the time, ", seconds[2] / seconds[1]
    printf "%.1f times the processor time and ", used[2] / used[1]
    printf "%.1f times the memory\n", memory[2] / memory[1]
}' "$scratch/figures"
