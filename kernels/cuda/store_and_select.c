/* store_and_select.c: gqa_store and gqa_select, with one launch for the stores of both. */
#include "kernels/cuda/fusions.h"
#include "kernels/cuda/gqa.h"

bool gl_cuda_fuse_store_and_select(gl_device *device, gl_stream stream,
                                   const gl_store_and_select_fusion *op) {
    if (stream != GL_STREAM_MAIN)
        return false;
    gl_index_and_gqa_store(gl_cuda_of(device), op);
    gl_gqa_choose_blocks(gl_cuda_of(device), &op->select);
    return true;
}
