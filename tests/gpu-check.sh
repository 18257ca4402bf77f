#!/bin/bash
# Checks and times the CUDA back end on a real GPU, from the folder that gpu-bundle.sh packs.
# shellcheck disable=SC2317 # the steps are called by name
set -uo pipefail

usage() {
    cat >&2 <<'END'
usage: gpu-check.sh [--emulated] [--report FILE] [STEP...]
       gpu-check.sh [--emulated] --exec COMMAND...
All steps take at most 14 minutes. Each of these two names its group, which takes under 10:
  checks         table ptx demo goldens families sanitizer nccl
  speeds         targets kernel-bench bench
With several GPUs, the step `gpus` follows, and takes at most 8 minutes more.
  --emulated     rehearses on the emulated GPU, at small sizes
  --report FILE  default gpu-report.txt
  --exec         runs one command with the bundle's programs and libraries
A bundle that was packed with --no-models takes them from the checkout in the current folder.
Exits with 1 if a check failed.
END
    exit 2
}

checks=(table ptx demo goldens families sanitizer nccl)
speeds=(targets kernel-bench bench)
# Seconds. What one step leaves goes to the next, and all together end at `most_seconds`.
declare -A allowance=([table]=135 [ptx]=10 [demo]=20 [goldens]=60 [families]=90 [sanitizer]=95
    [nccl]=185 [targets]=380 [kernel-bench]=120 [bench]=70 [gpus]=480)
most_seconds=830
bundle=$(realpath "$(dirname "$0")")
report=gpu-report.txt
emulated=false
patience=1
summary=()

# NVIDIA's libraries may come from the toolkit, the system or Python wheels.
use_nvidia_library() {
    local folder wheels
    wheels=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia
    for folder in "${CUDA_HOME:-/usr/local/cuda}"/lib{64,} /usr/local/cuda*/lib{64,} \
        "$wheels"/*/lib; do
        if [[ -e $folder/$1 ]]; then
            LD_LIBRARY_PATH+=:$folder
            return
        fi
    done
}

enter_bundle() {
    export PATH=$bundle/bin:$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
    export LD_LIBRARY_PATH=$bundle/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export OPAL_PREFIX=$bundle OPAL_LIBDIR=$bundle/lib OPAL_PKGLIBDIR=$bundle/lib/openmpi
    export OPAL_PKGDATADIR=$bundle/share/openmpi OPAL_SYSCONFDIR=$bundle/etc
    export PMIX_MCA_mca_base_component_path=$bundle/lib/pmix
    export OMPI_MCA_plm_rsh_agent=false OMPI_MCA_oob_tcp_if_include=lo NCCL_SOCKET_IFNAME=lo
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export GRAMLINE_CUDA_MODULE=$bundle/bin/libgramline-cuda.so
    if $emulated; then
        GRAMLINE_CUDA_MODULE=$bundle/emulated/libgramline-cuda-emulated.so
        return
    fi
    for library in $(ldd "$GRAMLINE_CUDA_MODULE" | awk '$1 ~ /^lib(cu|nccl)/ { print $1 }'); do
        use_nvidia_library "$library"
    done
}

# The fixtures named "aligned" have sizes that reach the tensor-core kernels.
find_models() {
    local root=$PWD
    if [[ -f $bundle/models.tar.gz ]]; then
        root=$scratch/checkout
        mkdir "$root" && tar -xzf "$bundle/models.tar.gz" -C "$root" || exit 2
    elif [[ ! -d tests/fixtures/longcat-tiny ]]; then
        echo "This bundle has no models. Run it from the root of a checkout." >&2
        exit 2
    fi
    models=$scratch/models
    mkdir "$models"
    ln -s "$root"/{tests/fixtures/*,model/*/configs/*.json,launch/demo} "$models"
}

say() {
    printf '%s\n' "$@" | tee -a "$report"
}

verdict() {
    summary+=("$(printf '%-8s%s' "$1" "$2")")
    say "${summary[-1]}"
}

# check SECONDS NAME COMMAND...: the limit holds unless the step has less time left.
check() {
    local limit=$(($1 * patience)) name=$2 start=$SECONDS size status
    shift 2
    ((limit < deadline - SECONDS)) || limit=$((deadline - SECONDS))
    say "" "== $name"
    if ((limit <= 0)); then
        verdict FAILED "$name: its step had no time left"
        return
    fi
    # Into a file, since a process that outlived its limit would hold a pipe open.
    size=$(stat -c %s "$report")
    timeout --kill-after 2 "$limit" "$@" >>"$report" 2>&1 </dev/null
    status=$?
    tail -c "+$((size + 1))" "$report"
    case $status in
    0) verdict passed "$name ($((SECONDS - start)) s)" ;;
    124) verdict FAILED "$name: not done in $limit s" ;;
    *) verdict FAILED "$name: exit status $status after $((SECONDS - start)) s" ;;
    esac
}

step_table() {
    local jobs table
    jobs=$(nproc)
    table=(kernel_table --device cuda --jobs $((jobs < 16 ? jobs : 16)) --seconds $((40 * patience)))
    $emulated || table+=(--large)
    check 110 "kernel table" "${table[@]}"
    GRAMLINE_CUDA_WGMMA=0 check 40 "kernel table, GRAMLINE_CUDA_WGMMA=0" "${table[@]}" \
        {matmul,experts,mla_attend,'gqa '}'*bf16 fast'
}

step_ptx() {
    if $emulated; then
        verdict skipped "PTX wrappers: they need a GPU"
    else
        check 10 "PTX wrappers against their twins" ptx_check
    fi
}

# Trained weights and a tokenizer, as a new user runs them, so Hopper's kernels must also pass the
# self-test at start-up. In f32 the GPU must write the CPU's text.
step_demo() {
    local -x GRAMLINE_CUDA_WGMMA=auto
    local run=(gramline run "$models/demo/model" --input "$scratch/demo.batch" --workers 1)
    python3 - "$models/demo/prompts.jsonl" >"$scratch/demo.batch" <<'END'
import json, sys
for line in open(sys.argv[1]):
    print(json.dumps({**json.loads(line), "temperature": 0, "max_tokens": 16}))
END
    # shellcheck disable=SC2016 # the inner shell expands these
    check 10 "the demo model, on the device that it chooses" bash -c \
        '"${@:2}" 2>"$1"; status=$?; cat "$1"; ((status == 0)) && grep -q "using device cuda" "$1" &&
            ! grep -q self-test "$1"' \
        - "$scratch/demo.log" "${run[@]}"
    # shellcheck disable=SC2016
    check 15 "the demo model and its accepted drafts in f32, against the CPU" bash -c \
        'for device in cpu cuda; do
            "${@:2}" --device "$device" >"$1.$device" 2>"$1.log" &&
                grep "drafted tokens" "$1.log" >>"$1.$device" || { cat "$1.log"; exit 1; }
        done; diff "$1.cpu" "$1.cuda"' \
        - "$scratch/demo" "${run[@]}" --dtype f32 --draft mtp --draft-tokens 3
}

# goldens FIXTURE DTYPE FLAG...
goldens() {
    check "${run_seconds:-25}" "goldens $*${label:-}" python3 "$bundle/check_fixture.py" "$models/$1" \
        --dtype "$2" --command gramline -- --device cuda "${@:3}"
}

goldens_in_each_mode() {
    goldens "$@" --workers 1 --tables device
    goldens "$@" --workers 1 --tables host
    goldens "$@" --workers 1 --no-graphs
    goldens "$@" --workers 1 --deterministic
}

step_goldens() {
    goldens_in_each_mode longcat-tiny f32
    goldens_in_each_mode longcat-aligned bf16
    goldens longcat-tiny bf16 --workers 1
    GRAMLINE_CUDA_WGMMA=0 GRAMLINE_CUDA_FUSIONS=0 label=", without wgmma or fusions" \
        goldens longcat-aligned bf16 --workers 1
}

# adapter_goldens FIXTURE DTYPE: the fixture's weights, with the cases of its two adapters.
adapter_goldens() {
    local folder=$scratch/$1-$2 adapters=$models/lora/$1
    mkdir -p "$folder"
    ln -sf "$models/$1"/* "$folder"
    ln -sf "$adapters/cases.jsonl" "$folder"
    check 25 "goldens with adapters $*" python3 "$bundle/check_fixture.py" "$folder" --dtype "$2" \
        --command gramline -- --device cuda --workers 1 --lora "broad=$adapters/broad" \
        --lora "narrow=$adapters/narrow"
}

step_families() {
    goldens qwen4-exp-tiny f32 --workers 1 --tables device
    goldens qwen4-exp-tiny bf16 --workers 1 --tables disk
    goldens qwen4-exp-aligned f32 --workers 1 --tables host
    goldens qwen4-exp-aligned bf16 --workers 1
    goldens qwen4-exp-aligned bf16 --workers 1 --deterministic
    goldens llama-tiny f32 --workers 1
    goldens llama-tiny bf16 --workers 1
    goldens qwen4-exp-fp8 f32 --workers 1 --tables device
    goldens longcat-fp8 bf16 --workers 1
    local fixture
    for fixture in longcat-fp8 qwen4-exp-fp8 llama-tiny; do
        check 25 "goldens $fixture with FP8 activations" python3 "$bundle/check_fixture.py" \
            "$models/$fixture" --dtype bf16 --activations fp8 --command gramline -- --device cuda \
            --workers 1
    done
    adapter_goldens qwen4-exp-tiny f32
    adapter_goldens longcat-aligned bf16
}

# sanitize TOOL PATTERN...
sanitize() {
    if $emulated; then
        verdict skipped "compute-sanitizer $1: it needs a GPU"
    else
        check 45 "compute-sanitizer $1" compute-sanitizer --tool "$1" --error-exitcode 1 \
            --print-limit 10 kernel_table --device cuda --no-fork "${@:2}"
    fi
}

step_sanitizer() {
    sanitize memcheck 'bf16 fast' 'matmul rows=65*bf16' 'experts rows=65*bf16'
    # racecheck has not been tried on buffers that change hands through mbarriers.
    GRAMLINE_CUDA_WGMMA=0 sanitize racecheck 'matmul*cols=192*bf16 deterministic' 'norm rows=5*bf16 fast' \
        'attend*REAL(17)*bf16 fast' 'attend*{0,260}*bf16 fast' 'route rows=17*fast' \
        'experts rows=9,width=192*bf16 fast' 'experts rows=160*bf16 fast' 'sample*9001*fast' \
        'gqa QWEN*bf16 fast' 'gqa_select INDEXER(6)*bf16 fast' 'delta*{1,3,128,128}*bf16 fast' \
        'residual_gate*fast' 'residual_read*fast' 'convolved_product*fast' 'mixture*fast' \
        'matmul rows=65*GL_FP8*bf16 fast'
}

# write_sampled_batch FIXTURE FILE
write_sampled_batch() {
    python3 - "$models/$1/cases.jsonl" >"$2" <<'END'
import json, sys
for seed, line in enumerate(open(sys.argv[1])):
    request = {key: value for key, value in json.loads(line).items() if key != "expected"}
    request.update(temperature=0.9, top_p=0.95, seed=seed, logprobs=2, prompt_logprobs=0)
    print(json.dumps(request))
END
}

# grid_flags GRID: sets `layout` for STAGESxLANESxT.
grid_flags() {
    local stages lanes tp
    IFS=x read -r stages lanes tp <<<"$1"
    layout=(--workers $((stages * lanes * tp)) --stages "$stages" --tensor-parallel "$tp")
}

# same_bits FIXTURE GRID...
same_bits() {
    local grid layout files=$scratch/$1
    local run=(gramline run "$models/$1" --device cuda --deterministic --kv-tokens 4096
        --input "$files.batch")
    if [[ ! -f $files.batch ]]; then
        write_sampled_batch "$1" "$files.batch"
        check 15 "sampled batch of $1 on one worker" "${run[@]}" --workers 1 --output "$files.alone"
    fi
    for grid in "${@:2}"; do
        grid_flags "$grid"
        rm -f "$files.grid"
        # shellcheck disable=SC2016 # the inner shell expands these
        check "${run_seconds:-25}" "same bits of $1 on $grid, in small steps${label:-}" bash -c \
            '"${@:3}" --output "$2" && test -s "$1" && cmp "$1" "$2"' - "$files.alone" "$files.grid" \
            "${run[@]}" "${layout[@]}" --max-batch-tokens 37
    done
}

# Prints the visible GPUs, one a line, as CUDA_VISIBLE_DEVICES names them.
list_gpus() {
    if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
        tr , '\n' <<<"$CUDA_VISIBLE_DEVICES"
    elif $emulated; then
        seq 0 $((${GRAMLINE_EMU_DEVICES:-8} - 1))
    else
        timeout 10 nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null | grep -x '[0-9]*'
    fi
}

# All workers share the first GPU, and so use NCCL's send and receive. The emulator runs a double.
step_nccl() {
    local -x GRAMLINE_SHARE_GPU=1 CUDA_VISIBLE_DEVICES=${gpus[0]:-0}
    goldens longcat-tiny f32 --workers 2 --stages 1 --kv-tokens 4096
    goldens longcat-tiny f32 --workers 4 --stages 2 --kv-tokens 4096
    goldens longcat-aligned bf16 --workers 4 --stages 2 --kv-tokens 4096
    goldens qwen4-exp-tiny f32 --workers 4 --stages 2 --kv-tokens 4096
    goldens llama-tiny f32 --workers 2 --stages 1 --tensor-parallel 2 --kv-tokens 4096
    goldens longcat-aligned bf16 --workers 2 --stages 1 --tensor-parallel 2 --kv-tokens 4096
    # In BF16 it takes over two workers to reduce a prompt in slices.
    goldens llama-tiny bf16 --workers 4 --stages 1 --tensor-parallel 4 --kv-tokens 4096
    # A later stage serves table rows from its GPU while it loads kernels and awaits a receive.
    local -x CUDA_MODULE_LOADING=LAZY
    goldens longcat-aligned bf16 --workers 2 --stages 2 --kv-tokens 4096 --tables device
    goldens longcat-tiny f32 --workers 4 --stages 2 --kv-tokens 4096 --tables device
    goldens qwen4-exp-tiny f32 --workers 4 --stages 2 --kv-tokens 4096 --tables device
    same_bits longcat-aligned 2x1x1 1x2x1 1x2x2
    same_bits qwen4-exp-aligned 2x1x2
}

# Sets `ways` to the values of GRAMLINE_NCCL_DEVICE that can be checked. GPUs or an NCCL that lack
# the device API are no fault of ours, but a self-test that has run and failed may be.
find_ways() {
    local log=$scratch/ways.log choice
    echo '{"prompt_ids": [5, 9, 2], "max_tokens": 2}' >"$scratch/ways.batch"
    # shellcheck disable=SC2016 # the inner shell expands these
    GRAMLINE_NCCL_DEVICE=auto check 60 "choosing the exchange on $1 GPUs" bash -c \
        '"${@:2}" 2>"$1"; status=$?; cat "$1"; ((status == 0)) && grep -q "exchange by" "$1" &&
            ! grep -Eq "self-test (waited|received)" "$1"' - "$log" \
        gramline run "$models/longcat-tiny" --device cuda --input "$scratch/ways.batch" \
        --workers "$1" --stages 1 --kv-tokens 4096
    choice=$(grep -o 'exchange by.*' "$log")
    if [[ $choice == *"the self-test has passed" ]]; then
        ways=(0 1)
    else
        ways=(0)
        verdict skipped "NCCL's device API: the workers ${choice:-have not started}"
    fi
}

# Each worker has a GPU of its own. Both exchanges must give one worker's bits, and are timed.
step_gpus() {
    local count=$((${#gpus[@]} < 4 ? 2 : 4)) model=lite-slice.json ways way label grid layout
    if ((${#gpus[@]} < 2)); then
        verdict skipped "both exchanges between GPUs: this host shows fewer than two"
        return
    fi
    local run_seconds=45 # NCCL takes longer to connect several GPUs
    local grids=("1x${count}x1" "1x$((count / 2))x2")
    ! $emulated || model=longcat-tiny
    find_ways "$count"
    for way in "${ways[@]}"; do
        local -x GRAMLINE_NCCL_DEVICE=$way
        label=", GRAMLINE_NCCL_DEVICE=$way"
        grid_flags "${grids[1]}"
        goldens longcat-aligned bf16 "${layout[@]}" --kv-tokens 4096
        same_bits longcat-aligned "${grids[@]}" "2x1x$((count / 2))"
        same_bits qwen4-exp-aligned "${grids[1]}"
    done
    for grid in "${grids[@]}"; do
        grid_flags "$grid"
        for way in "${ways[@]}"; do
            GRAMLINE_NCCL_DEVICE=$way label=", GRAMLINE_NCCL_DEVICE=$way" bench "$model" "${layout[@]}"
        done
    done
}

# against_old FLAG... PATTERN...: times kernels with wgmma, and then those that run without it.
against_old() {
    local wgmma
    for wgmma in 1 0; do
        GRAMLINE_CUDA_WGMMA=$wgmma check 30 "kernel benchmark of $*, GRAMLINE_CUDA_WGMMA=$wgmma" \
            kernel_bench --device cuda "${size[@]}" "$@"
    done
}

step_kernel-bench() {
    local size=() products=(matmul experts) attention=(mla_prefill mla_decode gqa_attend)
    ! $emulated || size=(--small)
    check 50 "kernel benchmark" kernel_bench --device cuda "${size[@]}"
    GRAMLINE_CUDA_WGMMA=0 check 30 "kernel benchmark, GRAMLINE_CUDA_WGMMA=0" \
        kernel_bench --device cuda "${size[@]}" "${products[@]}" "${attention[@]}"
    against_old --weights fp8 "${products[@]}"
    against_old --weights fp8 --activations fp8 "${products[@]}"
    check 30 "kernel benchmark of --deterministic" kernel_bench --device cuda "${size[@]}" \
        --deterministic "${products[@]}" "${attention[@]}"
}

# The whole model takes 75 GB on the GPU and 63 GB of tables on the host.
largest_model() {
    local gpu_mib host_kib
    gpu_mib=$(nvidia-smi --query-gpu=memory.free --format=csv,noheader,nounits | head -n 1)
    host_kib=$(awk '/^MemAvailable/ { print $2 }' /proc/meminfo)
    if [[ $gpu_mib =~ ^[0-9]+$ ]] && ((gpu_mib > 76000 && host_kib > 70000000)); then
        echo longcat-flash-lite.json
    else
        echo lite-slice.json
    fi
}

# report_bench NAME MODEL FLAG...: writes the report that gpu_targets.py reads under that name.
report_bench() {
    local cases=(--prompt-tokens '32,32,4096,5000' --output-tokens '128,64,1,128')
    ! $emulated || cases=(--prompt-tokens '2,2,9,9' --output-tokens '3,2,1,3' --runs 1 --no-warm-up)
    # shellcheck disable=SC2016 # the inner shell expands these
    check 150 "bench of ${*:2}" bash -c 'exec "${@:2}" >"$1"' - "$scratch/reports/$1.json" \
        gramline bench "$models/$2" --device cuda --workers 1 --random-weights --tables host \
        "${cases[@]}" --concurrency 1,16,1,1 --json "${@:3}"
}

step_targets() {
    local lite=longcat-tiny qwen=qwen4-exp-tiny
    $emulated || lite=$(largest_model) qwen=qwen-slice.json
    mkdir -p "$scratch/reports"
    ((deadline -= 5)) # so that the table is printed even if the last bench runs out of time
    report_bench qwen "$qwen"
    report_bench lite "$lite"
    report_bench lite-fp8 "$lite" --quantize fp8
    report_bench lite-fp8-activations "$lite" --quantize fp8 --activations fp8
    report_bench lite-deterministic "$lite" --deterministic
    ((deadline += 5))
    check 5 "the figures beside their targets" python3 "$bundle/gpu_targets.py" "$scratch/reports"
}

# bench MODEL FLAG...
bench() {
    local cases=(--prompt-tokens '32,32,4096' --output-tokens '128,64,1' --concurrency '1,16,1')
    ! $emulated || cases=(--prompt-tokens '8,16' --output-tokens '4,1' --runs 1)
    check 60 "bench of $*${label:-}" gramline bench "$models/$1" --device cuda \
        --random-weights --tables host "${cases[@]}" "${@:2}"
}

# Times the two slices with the fusions and without, and what `targets` leaves out.
step_bench() {
    local model list=(llama-tiny qwen4-exp-tiny longcat-tiny)
    $emulated || list=(smollm2-135m.json qwen-slice.json lite-slice.json)
    for model in "${list[@]:1}"; do
        bench "$model" --workers 1
        GRAMLINE_CUDA_FUSIONS=0 label=", GRAMLINE_CUDA_FUSIONS=0" bench "$model" --workers 1
    done
    bench "${list[0]}" --workers 1
    bench "${list[1]}" --workers 1 --deterministic
}

describe_host() {
    say "Gramline $(<"$bundle/version"), $(date -u '+%F %T UTC'), $(nproc) cores"
    if $emulated; then
        say "EMULATED: nothing here ran on a GPU, and its timings mean nothing."
    else
        say "$(timeout 10 nvidia-smi --query-gpu=name,memory.total,driver_version \
            --format=csv,noheader 2>&1)"
        say "$(ldd "$GRAMLINE_CUDA_MODULE" 2>&1 | grep -E 'libcu|libnccl|not found|No such')"
    fi
}

chosen=()
while (($#)); do
    case $1 in
    --emulated) emulated=true patience=10 ;;
    --report)
        (($# > 1)) || usage
        report=$2
        shift
        ;;
    --exec)
        (($# > 1)) || usage
        break
        ;;
    checks) chosen+=("${checks[@]}") ;;
    speeds) chosen+=("${speeds[@]}") ;;
    *)
        [[ " ${checks[*]} ${speeds[*]} gpus " == *" $1 "* && $1 != *" "* ]] || usage
        chosen+=("$1")
        ;;
    esac
    shift
done
if [[ ! -d $bundle/lib/openmpi ]]; then
    echo "Run the copy of this script in the folder that tests/gpu-bundle.sh packs." >&2
    exit 2
fi
enter_bundle
(($# == 0)) || exec "${@:2}"
((${#chosen[@]})) || chosen=("${checks[@]}" "${speeds[@]}" gpus)

: >"$report" || exit 2
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
find_models
# Without this, a kernel that failed the self-test would be replaced, and its checks would pass.
export GRAMLINE_CUDA_WGMMA=${GRAMLINE_CUDA_WGMMA:-1}
mapfile -t gpus < <(list_gpus)
describe_host
deadline=0
for step in "${chosen[@]}"; do
    [[ $step != gpus ]] || ((most_seconds += allowance[gpus]))
    deadline=$((deadline + allowance[$step] * patience))
    ((deadline < most_seconds * patience)) || deadline=$((most_seconds * patience))
    "step_$step"
done

$emulated && where=emulated || where="not emulated"
say "" "== Summary: $where, $SECONDS s" "${summary[@]}"
[[ ${summary[*]} != *FAILED* ]]
