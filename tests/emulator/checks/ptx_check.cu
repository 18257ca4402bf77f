// ptx_check: runs each PTX wrapper on a GPU and compares it with its emulated twin.
// Exits with 1 if one differs, and 77 if there is no GPU.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/cuda/tma.h"
#include "tests/emulator/checks/probes.cuh"

namespace {

using Words = std::vector<uint32_t>;
constexpr size_t words = probe_threads * probe_words, bytes = words * sizeof(uint32_t);

void must(cudaError_t result) {
    if (result == cudaSuccess)
        return;
    printf("FAIL: %s\n", cudaGetErrorString(result));
    exit(1);
}

// Brings a probe its input a millisecond late, which it misses unless await_inputs works.
__global__ void deliver_late(ProbeArguments copy) {
    start_next_kernel();
    await_inputs();
    for (long long began = clock64(); clock64() - began < 2000000;)
        continue;
    for (unsigned i = threadIdx.x; i < words; i += blockDim.x)
        copy.out[i] = copy.in[i];
}

Words run_on_gpu(const Probe &probe, const Words &input, bool early) {
    uint32_t *source = nullptr;
    must(cudaMalloc(&source, 3 * bytes));
    uint32_t *in = source + words, *out = in + words;
    cudaStream_t stream = nullptr;
    must(cudaStreamCreate(&stream));
    ProbeArguments arguments = {in, out, {}};
    if (probe.needs_sm90)
        must(gl_cuda_map_matrix(&arguments.map, in, probe_threads, probe_row_bytes,
                                probe_row_stride, probe_panel_rows));
    Words output(words);
    // A kernel's first launch loads it, which may keep it from starting early.
    for (int round = 0; round < 2; round++) {
        must(cudaMemcpyAsync(source, input.data(), bytes, cudaMemcpyHostToDevice, stream));
        must(cudaMemsetAsync(in, 0, 2 * bytes, stream));
        launch_shape shape = {1, probe_threads, probe_shared_bytes, stream, early};
        must(launch_kernel(deliver_late, shape, ProbeArguments{source, in, {}}));
        must(launch_kernel(probe.kernel, shape, arguments));
        must(cudaMemcpyAsync(output.data(), out, bytes, cudaMemcpyDeviceToHost, stream));
        must(cudaStreamSynchronize(stream));
    }
    must(cudaStreamDestroy(stream));
    must(cudaFree(source));
    return output;
}

bool agree(uint32_t gpu, uint32_t twin, unsigned ulps) {
    float a = 0, b = 0;
    memcpy(&a, &gpu, sizeof a);
    memcpy(&b, &twin, sizeof b);
    return ulps ? std::fabs(a - b) <= std::fabs(b) * float(ulps) * 0x1p-23F : gpu == twin;
}

bool compare(const Probe &probe, const Words &gpu, const Words &twin) {
    size_t wrong = 0;
    for (size_t i = 0; i < words; i++)
        if (!agree(gpu[i], twin[i], probe.ulps) && ++wrong <= 4)
            printf("     thread %zu, word %zu: %08x on the GPU, %08x emulated\n", i / probe_words,
                   i % probe_words, gpu[i], twin[i]);
    printf("%s %s: %zu words differ\n", wrong ? "FAIL" : "ok  ", probe.name, wrong);
    return !wrong;
}

} // namespace

int main() {
    std::mt19937 random(1);
    Words input(words);
    for (uint32_t &word : input)
        word = random();
    cudaDeviceProp gpu = {};
    cudaError_t found = cudaGetDeviceProperties(&gpu, 0);
    bool passed = true;
    for (const Probe &probe : probes) {
        Words twin(words);
        run_twin(&probe - probes, input.data(), twin.data());
        if (twin == Words(words)) {
            printf("FAIL %s: the twin gives only zeros\n", probe.name);
            passed = false;
        } else if (found != cudaSuccess || (probe.needs_sm90 && gpu.major != 9)) {
            printf("skip %s: %s\n", probe.name, found ? cudaGetErrorString(found) : "needs sm_90");
        } else {
            passed &= compare(probe, run_on_gpu(probe, input, gpu.major >= 9), twin);
        }
    }
    return !passed ? 1 : found == cudaSuccess ? 0 : 77;
}
