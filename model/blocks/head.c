#include "model/blocks/head.h"

#include "base/memory.h"

bool gl_head_stays_tied(gl_checkpoint *checkpoint, const char *embedding, bool tied) {
    if (tied && !gl_checkpoint_has_prefix(checkpoint, gl_name("%s.", embedding).text))
        gl_checkpoint_rename(checkpoint, "lm_head.", gl_name("%s.", embedding).text);
    return tied && !gl_checkpoint_find(checkpoint, "lm_head.weight");
}

gl_embedding gl_load_embedding(gl_loader *loader, gl_tensor tensor) {
    return (gl_embedding){gl_load_rows(loader, tensor), loader->weight_dtype, tensor.cols};
}

void gl_run_embedding(const gl_embedding *embedding, const gl_pass *pass, float scale, float *out) {
    pass->device->gather(pass->device, GL_STREAM_MAIN,
                         &(gl_gather_op){.out = out,
                                         .table = embedding->rows,
                                         .index = pass->tokens,
                                         .out_dtype = GL_F32,
                                         .table_dtype = embedding->dtype,
                                         .rows = pass->batch.rows,
                                         .width = embedding->width,
                                         .scale = scale});
}

gl_head gl_load_head(gl_loader *loader, gl_tensor tensor, uint32_t rows) {
    uint32_t logit_rows = GL_MIN(rows, GL_MAX_LOGIT_ROWS);
    uint32_t vocab = (uint32_t)tensor.rows, width = tensor.cols;
    gl_head head;
    head.matrix = gl_load_matrix(loader, tensor);
    head.selected = gl_load_buffer(loader, logit_rows, width * gl_dtype_size(loader->act));
    head.logits = gl_load_buffer(loader, logit_rows, vocab * sizeof(float));
    loader->limits.sample_rows = logit_rows;
    loader->limits.vocab = vocab;
    return head;
}

const void *gl_select_rows(gl_device *device, const void *rows, uint32_t width,
                           const int32_t *row_indexes, uint32_t first, uint32_t count,
                           void *buffer) {
    if (!row_indexes)
        return (const char *)rows + (size_t)first * width * gl_dtype_size(device->dtype);
    device->gather(device, GL_STREAM_MAIN,
                   &(gl_gather_op){.out = buffer,
                                   .table = rows,
                                   .index = row_indexes + first,
                                   .out_dtype = device->dtype,
                                   .table_dtype = device->dtype,
                                   .rows = count,
                                   .width = width,
                                   .scale = 1});
    return buffer;
}

float *gl_run_head(const gl_head *head, gl_device *device, const void *normed,
                   const int32_t *row_indexes, uint32_t first, uint32_t count) {
    const void *in = gl_select_rows(device, normed, head->matrix.cols, row_indexes, first, count,
                                    head->selected);
    device->matmul(device, GL_STREAM_MAIN,
                   &(gl_matmul_op){.out = head->logits,
                                   .in = in,
                                   .matrix = &head->matrix,
                                   .rows = count,
                                   .epilogue = GL_STORE_F32});
    return head->logits;
}
