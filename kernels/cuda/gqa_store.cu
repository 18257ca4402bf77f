// gqa_store.cu: the kernel of gqa_store.
#include "kernels/cuda/gqa_store.cuh"

namespace {

constexpr uint32_t warps = 4;

struct gqa_store_args : gl_gqa_store_op {
    gl_dtype act;
};

__global__ void __launch_bounds__(32 * warps) gqa_store(gqa_store_args op) {
    begin_kernel();
    store_gqa_head(op, op.act, blockIdx.x, blockIdx.y * warps + warp_id());
}

} // namespace

void gl_cuda_gqa_store(gl_device *device, gl_stream stream, const gl_gqa_store_op *op) {
    launch(gl_cuda_of(device), stream, gqa_store,
           {op->batch.rows, GL_CEIL_DIV(stored_heads(*op), warps)}, 32 * warps, 0,
           {*op, device->dtype});
}
