#include "parallel/planner/hardware.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"

#define MIB(count) ((uint64_t)(count) << 20)
// clang-format off
#define NVLINK(gigabytes) ((gigabytes) * 1e9)
#define PCIE4 32e9
#define PCIE5 64e9
#define NETWORK(gigabits) ((gigabits) * 1e9 / 8)

enum { H100 = 2 };
static const gl_gpu GPUS[] = {
    {"a100-40g", "A100 SXM 40 GB", MIB(40960), 1555e9, 312e12, 0, 19.5e12, 8, false, NVLINK(300), NETWORK(200), "NVIDIA A100-SXM4-40GB"},
    {"a100", "A100 SXM 80 GB", MIB(81920), 2039e9, 312e12, 0, 19.5e12, 8, false, NVLINK(300), NETWORK(200), "NVIDIA A100-SXM4-80GB"},
    [H100] = {"h100", "H100 SXM", MIB(81559), 3350e9, 989e12, 1979e12, 67e12, 8, true, NVLINK(450), NETWORK(400), "NVIDIA H100 80GB HBM3"},
    {"h100-pcie", "H100 PCIe", MIB(81559), 2000e9, 756e12, 1513e12, 51e12, 8, true, PCIE5, NETWORK(100), "NVIDIA H100 PCIe"},
    {"h200", "H200 SXM", MIB(143771), 4800e9, 989e12, 1979e12, 67e12, 8, true, NVLINK(450), NETWORK(400), "NVIDIA H200"},
    {"h20", "H20", MIB(97871), 4000e9, 148e12, 296e12, 44e12, 8, true, NVLINK(450), NETWORK(200), "NVIDIA H20"},
    {"b200", "B200", MIB(183359), 8000e9, 2250e12, 4500e12, 75e12, 8, false, NVLINK(900), NETWORK(400), "NVIDIA B200"},
    {"l4", "L4", MIB(23034), 300e9, 121e12, 242e12, 30e12, 8, false, PCIE4, NETWORK(25), "NVIDIA L4"},
    {"l40s", "L40S", MIB(46068), 864e9, 362e12, 733e12, 92e12, 8, false, PCIE4, NETWORK(50), "NVIDIA L40S"},
    {"rtx-a6000", "RTX A6000", MIB(49140), 768e9, 155e12, 0, 39e12, 8, false, PCIE4, NETWORK(25), "NVIDIA RTX A6000"},
    {"rtx-6000-ada", "RTX 6000 Ada", MIB(49140), 960e9, 364e12, 728e12, 91e12, 8, false, PCIE4, NETWORK(25), "NVIDIA RTX 6000 Ada Generation"},
    {"rtx-4090", "RTX 4090", MIB(24564), 1008e9, 165e12, 330e12, 83e12, 4, false, PCIE4, NETWORK(10), "NVIDIA GeForce RTX 4090"},
    {"rtx-5090", "RTX 5090", MIB(32607), 1792e9, 209e12, 419e12, 105e12, 4, false, PCIE5, NETWORK(10), "NVIDIA GeForce RTX 5090"},
};
// clang-format on

uint64_t gl_usable_gpu_bytes(uint64_t memory_bytes) {
    return memory_bytes - GL_MIN(memory_bytes / 48, MIB(640)) -
           GL_MIN(memory_bytes / 16, MIB(1024));
}

const gl_gpu *gl_measured_gpu(void) {
    return &GPUS[H100];
}

const gl_gpu *gl_recognize_gpu(const char *driver_name) {
    for (size_t i = 0; i < GL_COUNT(GPUS); i++)
        if (strcmp(driver_name, GPUS[i].driver_name) == 0)
            return &GPUS[i];
    return NULL;
}

gl_status gl_find_gpu(const char *name, const gl_gpu **out, gl_error *err) {
    char known[256] = "";
    for (size_t i = 0, used = 0; i < GL_COUNT(GPUS); i++) {
        *out = &GPUS[i];
        if (strcasecmp(name, GPUS[i].name) == 0)
            return GL_OK;
        used += (size_t)snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "",
                                 GPUS[i].name);
    }
    *out = NULL;
    return gl_fail(err, GL_INVALID_ARGUMENT, "the GPU '%s' is unknown; the known ones are %s", name,
                   known);
}
