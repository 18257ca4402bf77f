// draft.cu: the rows of a draft layer's pass.
#include "kernels/cuda/common.cuh"

namespace {

constexpr unsigned threads = 64;

__global__ void __launch_bounds__(threads) accept_drafts(gl_accept_drafts_op op) {
    await_inputs();
    uint32_t row = blockIdx.x * threads + threadIdx.x;
    if (row < op.rows)
        gl_accept_row(&op, row);
}

struct nothing {};

__global__ void barrier(nothing /*unused*/) {
    await_inputs();
}

} // namespace

// A kernel that starts early reads its batch before it waits for its inputs. The barrier does not
// start early, so no later kernel can until the positions that are written here are visible.
void gl_cuda_accept_drafts(gl_device *device, gl_stream stream, const gl_accept_drafts_op *op) {
    gl_cuda *cuda = gl_cuda_of(device);
    launch(cuda, stream, accept_drafts, GL_CEIL_DIV(op->rows, threads), threads, 0, *op);
    if (cuda->starts_early && op->rows > 0 && gl_cuda_ready(cuda, stream))
        gl_cuda_check(cuda, launch_kernel(barrier, {1, 1, 0, cuda->streams[stream], false}, {}),
                      "launching a kernel");
}
