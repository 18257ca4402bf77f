#!/usr/bin/env bash
# Cold rows a second from the table store, against the disk's random-read rate by fio.
set -euo pipefail

if [[ $# -eq 0 || $1 == --help ]]; then
    echo "usage: tests/benchmarks/against_fio.sh MODEL [ROUNDS [SECONDS]]
Needs fio and jq. In each round (default 3) the store reads for SECONDS (default 3), and then fio
does, on the same files: once in blocks of 1 KiB and once of 4 KiB. The faster of those counts." >&2
    exit $(($# == 0 ? 2 : 0))
fi
model=$1 rounds=${2:-3} seconds=${3:-3}
build=${GRAMLINE_BUILD:-$(dirname "$0")/../../build}

# Prints reads a second, or 0 for a block that is smaller than the disk's sectors.
fio_rate() {
    { fio --name=rows --readonly --allow_file_create=0 --filename="$1" --rw=randread --bs="$2" \
        --direct=1 --ioengine="$3" --iodepth=128 --iodepth_batch_submit=128 \
        --iodepth_batch_complete_min=1 --iodepth_batch_complete_max=128 --norandommap \
        --randrepeat=0 --file_service_type=random --gtod_reduce=1 --time_based \
        --runtime="$seconds" --output-format=json || true; } |
        sed -n '/^{/,$p' | jq --slurp '.[0].jobs[0].read.iops // 0'
}

ratios=()
for ((round = 1; round <= rounds; round++)); do
    ours=$("$build/tests/table_bench" "$model" --seconds "$seconds")
    files=$(jq --raw-output '.files | keys | map(gsub(":"; "\\:")) | join(":")' <<<"$ours")
    engine=$(jq --raw-output 'if .method == "io_uring" then .method else "libaio" end' <<<"$ours")
    small=$(fio_rate "$files" 1k "$engine")
    large=$(fio_rate "$files" 4k "$engine")
    ratios+=("$(jq ".cold_rows_per_second / ([$small, $large] | max)" <<<"$ours")")
    jq --raw-output "\"store (\\(.method)): \\(.cold_rows_per_second | round) rows/s;\" +
        \" fio: \\($small | round) at 1 KiB, \\($large | round) at 4 KiB;\" +
        \" \\(${ratios[-1]} * 100 | round)%\"" <<<"$ours"
done
printf '%s\n' "${ratios[@]}" |
    jq --slurp --raw-output '"median: \(sort[length / 2 | floor] * 100 | round)% of fio"'
