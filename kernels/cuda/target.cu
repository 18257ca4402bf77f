// target.cu: asks the kernels that the driver has chosen for this GPU what they can do.
//
// The GPU's own capability does not tell: an H100 also runs a build for sm_90, which has no wgmma,
// and one for sm_80, in which await_inputs waits for nothing.
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/target.cuh"

namespace {

struct target {
    uint32_t capability, wgmma;
};

struct target_args {
    target *out;
};

__global__ void report_target(target_args args) {
    begin_kernel();
    *args.out = {compiled_capability(), compiled_with_wgmma()};
}

// A graph can hold a kernel that starts early only from CUDA 12.3.
constexpr int first_early_version = 12030;

} // namespace

void gl_cuda_find_target(gl_cuda *cuda) {
    gl_device *device = &cuda->device;
    // Nothing has been loaded yet, so the loader's buffers are free.
    auto *on_device = reinterpret_cast<target *>(cuda->unsplit_rows);
    auto *found = static_cast<target *>(cuda->staging[0]);
    launch(cuda, GL_STREAM_MAIN, report_target, 1, 1, 0, {on_device});
    device->download(device, GL_STREAM_MAIN, found, on_device, sizeof *found);
    int driver = 0;
    gl_cuda_check(cuda, cudaDriverGetVersion(&driver), "asking for its driver's version");
    if (device->finish(device, GL_STREAM_MAIN, nullptr) != GL_OK)
        return;
    cuda->has_wgmma = found->wgmma;
    cuda->starts_early =
        found->capability >= 90 && GL_MIN(driver, CUDART_VERSION) >= first_early_version;
}
