#include "model/blocks/head.h"

#include "base/memory.h"

bool gl_head_stays_tied(gl_checkpoint *checkpoint, const char *embedding, bool tied) {
    if (tied && !gl_checkpoint_has_prefix(checkpoint, gl_name("%s.", embedding).text))
        gl_checkpoint_rename(checkpoint, "lm_head.", gl_name("%s.", embedding).text);
    return tied && !gl_checkpoint_find(checkpoint, "lm_head.weight");
}

gl_embedding gl_load_embedding(gl_loader *loader, gl_tensor tensor) {
    gl_embedding embedding = {.dtype = loader->weight_dtype,
                              .columns = gl_cut_outputs(loader->tp, tensor.cols)};
    gl_range own = gl_own_part(&embedding.columns);
    embedding.rows = gl_load_rows(loader, tensor, own);
    if (gl_is_split(&embedding.columns))
        embedding.own = gl_load_buffer(loader, loader->limits.rows, own.count * sizeof(float));
    gl_count_all_gather(loader, tensor.cols * sizeof(float));
    return embedding;
}

static float *own_columns(const gl_embedding *embedding, float *out) {
    return embedding->own ? embedding->own : out;
}

float *gl_embed_own_columns(const gl_embedding *embedding, const gl_pass *pass, float scale,
                            float *out) {
    gl_gather_op op = {.out = own_columns(embedding, out),
                       .table = embedding->rows,
                       .index = pass->tokens,
                       .out_dtype = GL_F32,
                       .table_dtype = embedding->dtype,
                       .rows = pass->batch.rows,
                       .width = gl_own_part(&embedding->columns).count,
                       .scale = scale};
    if (op.width > 0)
        pass->device->gather(pass->device, GL_STREAM_MAIN, &op);
    return op.out;
}

void gl_gather_embedding(const gl_embedding *embedding, const gl_pass *pass, float *out) {
    gl_gather_from(pass, &embedding->columns, sizeof *out, own_columns(embedding, out), out);
}

void gl_run_embedding(const gl_embedding *embedding, const gl_pass *pass, float scale, float *out) {
    gl_embed_own_columns(embedding, pass, scale, out);
    gl_gather_embedding(embedding, pass, out);
}

gl_head gl_load_head(gl_loader *loader, gl_tensor tensor, uint32_t rows) {
    uint32_t logit_rows = GL_MIN(rows, GL_MAX_LOGIT_ROWS);
    uint32_t vocab = (uint32_t)tensor.rows, width = tensor.cols;
    gl_head head = {.vocab = gl_cut_outputs(loader->tp, vocab)};
    head.matrix =
        gl_load_stacked(loader, &tensor, 1, false, gl_one_range(gl_own_part(&head.vocab)));
    gl_count_all_gather(loader, vocab * sizeof(float));
    head.selected = gl_load_buffer(loader, logit_rows, width * gl_dtype_size(loader->act));
    head.logits = gl_load_buffer(loader, logit_rows, vocab * sizeof(float));
    loader->limits.sample_rows = logit_rows;
    loader->limits.vocab = vocab;
    return head;
}

void gl_load_head_copy(gl_loader *loader, gl_tensor tensor, gl_head *head) {
    gl_quantize quantize = loader->source.quantize;
    if ((quantize == GL_QUANTIZE_NONE && !loader->source.fp8_release) ||
        gl_is_quantized(head->matrix.dtype))
        return;
    loader->source.quantize = GL_QUANTIZE_INT8;
    head->copy =
        gl_load_stacked(loader, &tensor, 1, false, gl_one_range(gl_own_part(&head->vocab)));
    loader->source.quantize = quantize;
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

float *gl_run_head(const gl_head *head, const gl_pass *pass, const void *normed,
                   const int32_t *row_indexes, uint32_t first, uint32_t count) {
    gl_device *device = pass->device;
    const void *in = gl_select_rows(device, normed, head->matrix.cols, row_indexes, first, count,
                                    head->selected);
    if (head->matrix.rows > 0)
        device->matmul(device, GL_STREAM_MAIN,
                       &(gl_matmul_op){.out = head->logits + gl_own_part(&head->vocab).first,
                                       .in = in,
                                       .matrix = &head->matrix,
                                       .rows = count,
                                       .epilogue = GL_STORE_F32,
                                       .out_stride = gl_cut_total(&head->vocab)});
    gl_gather_in_place(pass, &head->vocab, sizeof(float), count, head->logits);
    return head->logits;
}

float *gl_run_draft_head(const gl_head *head, const gl_pass *pass, const void *normed,
                         uint32_t first, uint32_t count) {
    gl_head chosen = *head;
    if (head->copy.rows > 0 && count <= GL_MOST_HEAD_COPY_ROWS)
        chosen.matrix = head->copy;
    return gl_run_head(&chosen, pass, normed, NULL, first, count);
}
