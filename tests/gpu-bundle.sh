#!/bin/bash
# Packs what gpu-check.sh needs into one folder, for a host with a GPU and none of our packages.
# That host supplies glibc and libstdc++, no older than this one's, and NVIDIA's libraries.
set -euo pipefail

with_models=true
if [[ ${1:-} == --no-models ]]; then
    with_models=false
    shift
fi
if (($# != 2)) || [[ ! -f $1/CMakeCache.txt ]]; then
    echo "usage: tests/gpu-bundle.sh [--no-models] BUILD_FOLDER BUNDLE_FOLDER
  --no-models  for a host that has this checkout too; run gpu-check.sh from its root" >&2
    exit 2
fi
source=$(realpath "$(dirname "$0")/..")
build=$(realpath "$1")
bundle=$(realpath -m "$2")
most_megabytes=60

# Enough of Open MPI to start ranks on one host and pass messages through shared memory.
mpi_plugins=(allocator_basic allocator_bucket bml_r2 btl_self btl_vader coll_basic coll_libnbc
    coll_self coll_tuned errmgr_default_app errmgr_default_hnp errmgr_default_orted ess_env ess_hnp
    ess_pmi ess_singleton grpcomm_direct iof_hnp iof_orted odls_default oob_tcp plm_isolated plm_rsh
    pmix_ext3x pmix_isolated pml_ob1 reachable_weighted regx_fwd rmaps_round_robin rml_oob
    routed_direct routed_radix rtc_hwloc schizo_ompi schizo_orte shmem_mmap state_app state_hnp
    state_orted)
host_libraries='^(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|cuda|cudart|cublas|cublasLt|nccl))\.so'

mpi_path() {
    ompi_info --parsable --path "$1" | cut -d: -f3-
}

# A part that is absent fails its own steps and no others, so it only earns a warning.
add_built() {
    if [[ -f $build/$1 ]]; then
        strip --strip-unneeded -o "$bundle/$2/${3:-${1##*/}}" "$build/$1"
    else
        echo "warning: $build/$1 has not been built" >&2
    fi
}

add_libraries() {
    local name path
    find "$bundle"/{bin,emulated,lib} -type f -exec ldd {} + |
        awk '$2 == "=>" && $3 ~ /^\// { print $1, $3 }' | sort -u |
        while read -r name path; do
            [[ $name =~ $host_libraries ]] || cp -L "$path" "$bundle/lib/$name"
        done
}

if [[ -f $bundle/gpu-check.sh && -d $bundle/lib/openmpi ]]; then
    rm -r "$bundle"
elif [[ -e $bundle && -n $(ls -A "$bundle") ]]; then
    echo "$bundle exists and is not a bundle; name another folder" >&2
    exit 2
fi
mkdir -p "$bundle"/{bin,emulated,lib/openmpi,lib/pmix,share/openmpi}

for part in gramline libgramline-cuda.so tests/kernel_table tests/kernel_bench tests/ptx_check; do
    add_built "$part" bin
done
add_built tests/libgramline-cuda-emulated.so emulated
# FFmpeg is larger than all the rest. The fixtures and `bench` have plain WAV, which this reads.
add_built tests/plain_decode bin gramline-decode

cp "$source"/tests/{gpu-check.sh,check_fixture.py,gpu_targets.py} "$bundle"
if $with_models; then
    (cd "$source" && tar -czf "$bundle/models.tar.gz" launch/demo/{model,prompts.jsonl} model/*/configs \
        tests/fixtures/{longcat-{tiny,aligned,fp8},qwen4-exp-{tiny,aligned,fp8},llama-tiny,lora})
fi
git -C "$source" describe --always --dirty >"$bundle/version" 2>/dev/null ||
    echo unknown >"$bundle/version"

cp -L "$(mpi_path bindir)/orterun" "$bundle/bin/mpirun"
cp -L "$(mpi_path bindir)/orted" "$bundle/bin"
cp "$(mpi_path pkgdatadir)"/help-*.txt "$bundle/share/openmpi"
plugin_folder=$(mpi_path pkglibdir)
for plugin in "${mpi_plugins[@]}"; do
    cp -L "$plugin_folder/mca_$plugin.so" "$bundle/lib/openmpi"
done
pmix=$(ldd "$plugin_folder/mca_pmix_ext3x.so" | awk '$1 ~ /^libpmix/ { print $3 }')
cp "$(dirname "$(realpath "$pmix")")"/pmix/*.so "$bundle/lib/pmix"
add_libraries

bytes=$(du -sb "$bundle" | cut -f1)
echo "$bundle: $((bytes / 1000000)).$((bytes / 100000 % 10)) MB; copy it to the host and run its gpu-check.sh"
if ((bytes >= most_megabytes * 1000000)); then
    echo "the bundle must stay under $most_megabytes MB" >&2
    exit 1
fi
