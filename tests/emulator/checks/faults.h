// faults.h: small CUDA programs, each with a mistake that can be switched on.
#ifndef GL_EMU_FAULTS_H
#define GL_EMU_FAULTS_H
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime_api.h>
#include <vector>

struct Fault {
    const char *name;
    // Returns whether its result was right. It runs in a process of its own.
    bool (*run)(bool planted);
    // What stderr must say when the mistake is planted; null if the result is simply wrong.
    const char *report;
    // A variable without which the mistake may go unseen.
    const char *setting = nullptr;
};

std::vector<Fault> kernel_faults(), pipeline_faults(), stream_faults(), nccl_faults();

/* Takes the result of any library's call, where 0 is success. */
inline void must(int result) {
    if (!result)
        return;
    fprintf(stderr, "a call returned %d\n", result);
    _Exit(1);
}

constexpr unsigned value_count = 64;
constexpr size_t value_bytes = value_count * sizeof(float);

// A stream and two device arrays; `in` holds 0, 1, 2 and so on.
struct Bench {
    cudaStream_t stream = new_stream();
    float *host = allocate(cudaMallocHost), *in = allocate(cudaMalloc), *out = allocate(cudaMalloc);

    Bench() {
        for (unsigned i = 0; i < value_count; i++)
            host[i] = float(i);
        must(cudaMemcpyAsync(in, host, value_bytes, cudaMemcpyHostToDevice, stream));
        must(cudaStreamSynchronize(stream));
    }

    static cudaStream_t new_stream() {
        cudaStream_t made = nullptr;
        must(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
        return made;
    }

    static float *allocate(cudaError_t (*allocator)(void **, size_t)) {
        void *memory = nullptr;
        must(allocator(&memory, value_bytes));
        return static_cast<float *>(memory);
    }

    template <typename Expected>
    bool gives(Expected expected) {
        must(cudaMemcpyAsync(host, out, value_bytes, cudaMemcpyDeviceToHost, stream));
        must(cudaStreamSynchronize(stream));
        return std::all_of(host, host + value_count,
                           [&](const float &value) { return value == expected(&value - host); });
    }

    bool gives_input() {
        return gives([](long i) { return float(i); });
    }
};

inline void copy(float *to, const float *from, cudaStream_t stream) {
    must(cudaMemcpyAsync(to, from, value_bytes, cudaMemcpyDefault, stream));
}

#endif
