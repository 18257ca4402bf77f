#include "model/blocks/linear.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"

/* Each LoRA starts at a multiple of the first, so that its sums pair up alike whatever others are
 * loaded. The whole rank is a multiple of the second, which suits the kernels. */
enum { LORA_ALIGNMENT = 8, RANK_ALIGNMENT = 32 };

static uint32_t rank_of(const gl_lora_set *loras, uint32_t index, const gl_tensor *parts,
                        size_t count) {
    uint32_t rank = 0;
    for (size_t i = 0; i < count; i++) {
        const gl_lora *lora = gl_find_lora(loras, index, &parts[i]);
        rank += lora ? lora->rank : 0;
    }
    return GL_ROUND_UP(rank, LORA_ALIGNMENT);
}

/* `up` is written transposed, so that each LoRA fills whole rows of both. */
typedef struct {
    float *down, *up_transposed;
    int32_t *owners;
} host_loras;

static void read_lora(gl_loader *loader, const gl_linear *linear, host_loras host, uint32_t index,
                      size_t first, const gl_tensor *parts, size_t count) {
    size_t rows = linear->up.rows;
    for (size_t i = 0, start = 0; i < count && gl_loader_ok(loader); start += parts[i++].rows) {
        const gl_lora *lora = gl_find_lora(loader->source.loras, index, &parts[i]);
        if (!lora)
            continue;
        float *up = gl_alloc(parts[i].rows * lora->rank, sizeof *up);
        gl_read_lora(lora, host.down + first * parts->cols, up, &loader->error);
        for (size_t k = 0; k < lora->rank; k++, first++) {
            host.owners[first] = (int32_t)index + 1;
            for (size_t r = 0; r < rows; r++) {
                size_t row = gl_picked(&linear->rows, r);
                if (row >= start && row < start + parts[i].rows)
                    host.up_transposed[first * rows + r] = up[(row - start) * lora->rank + k];
            }
        }
        free(up);
    }
}

static void fill_loras(gl_loader *loader, gl_linear *linear, const gl_tensor *parts, size_t count) {
    const gl_lora_set *loras = loader->source.loras;
    size_t rank = linear->down.rows, rows = linear->up.rows, cols = parts->cols;
    host_loras host = {gl_alloc(rank * cols, sizeof(float)), gl_alloc(rank * rows, sizeof(float)),
                       gl_alloc(rank, sizeof(int32_t))};
    for (size_t k = 0; k < rank; k++)
        host.owners[k] = -1;
    for (uint32_t i = 0, first = 0; i < gl_lora_count(loras); i++) {
        read_lora(loader, linear, host, i, first, parts, count);
        first += rank_of(loras, i, parts, count);
    }
    gl_write_group(loader, &linear->down, 0, host.down + gl_own_part(&linear->inputs).first, cols,
                   1);
    gl_write_group(loader, &linear->up, 0, host.up_transposed, 1, rows);
    linear->owners = gl_load_constants(loader, host.owners, (uint32_t)rank);
    free(host.down);
    free(host.up_transposed);
    free(host.owners);
}

static void load_loras(gl_loader *loader, gl_linear *linear, uint32_t rank, const gl_tensor *parts,
                       size_t count) {
    uint32_t rows = linear->matrix.rows, cols = linear->matrix.cols;
    double flops = loader->flops; /* most rows have no LoRA */
    linear->down = gl_place_matrix(loader, (gl_matrix){1, rank, cols, .dtype = loader->act});
    linear->up = gl_place_matrix(loader, (gl_matrix){1, rows, rank, .dtype = loader->act});
    loader->flops = flops;
    if (loader->device)
        fill_loras(loader, linear, parts, count);

    gl_lora_work *work = &loader->lora;
    work->rank = GL_MAX(work->rank, rank);
    work->width = GL_MAX(work->width, rows);
    if (!work->allocated) {
        size_t tokens = loader->limits.rows;
        work->reduced = gl_load_buffer(loader, tokens, work->rank * sizeof(float));
        work->owned = gl_load_buffer(loader, tokens, work->rank * gl_dtype_size(loader->act));
        work->sums = gl_load_buffer(loader, tokens, work->width * sizeof(float));
        work->allocated = true;
    }
    linear->work = *work;
}

/* `linear` comes with this worker's share: its rows and cuts. */
static gl_linear load(gl_loader *loader, const gl_tensor *parts, size_t count, bool gated,
                      gl_linear linear) {
    assert(count <= GL_MAX_LINEAR_PARTS);
    gl_tensor marked[GL_MAX_LINEAR_PARTS];
    for (size_t i = 0; i < count; i++) {
        marked[i] = parts[i];
        marked[i].lora_use = GL_LORA_BESIDE;
    }
    uint32_t rank = 0;
    for (uint32_t i = 0; i < gl_lora_count(loader->source.loras); i++)
        rank += rank_of(loader->source.loras, i, parts, count);
    if (rank > GL_MAX_WIDTH && gl_loader_ok(loader))
        gl_fail(&loader->error, GL_RESOURCE_EXHAUSTED,
                "the adapters' ranks for %s add up to over %d", parts->name, GL_MAX_WIDTH);
    /* A LoRA adds its product before the gate, which must then be an operation of its own. */
    linear.gate_apart = gated && rank > 0;
    linear.matrix = gl_is_split(&linear.inputs)
                        ? gl_load_columns(loader, marked, gl_own_part(&linear.inputs))
                        : gl_load_stacked(loader, marked, count, gated && rank == 0, linear.rows);
    if (rank > 0 && gl_loader_ok(loader))
        load_loras(loader, &linear, GL_ROUND_UP(rank, RANK_ALIGNMENT), parts, count);
    return linear;
}

gl_linear gl_load_linear(gl_loader *loader, const gl_tensor *parts, size_t count, bool gated) {
    return load(loader, parts, count, gated,
                (gl_linear){.rows = gl_all_of(gl_stacked_rows(parts, count))});
}

gl_linear gl_load_own_linear(gl_loader *loader, const gl_tensor *parts, size_t count,
                             gl_ranges rows) {
    return load(loader, parts, count, false, (gl_linear){.rows = rows});
}

gl_linear gl_load_split_linear(gl_loader *loader, const gl_tensor *parts, size_t count) {
    gl_cut cut = gl_cut_outputs(loader->tp, gl_stacked_rows(parts, count));
    gl_count_all_gather(loader, gl_cut_total(&cut) * sizeof(float));
    return load(loader, parts, count, false,
                (gl_linear){.rows = gl_one_range(gl_own_part(&cut)), .outputs = cut});
}

/* An output of a gate needs the same row of the up projection too. */
static gl_linear share_of_gate(gl_loader *loader, uint32_t outputs, gl_cut hidden) {
    gl_linear share = {0};
    if (!gl_is_split(&hidden)) {
        share.outputs = hidden = gl_cut_outputs(loader->tp, outputs);
        gl_count_all_gather(loader, outputs * gl_dtype_size(loader->act));
    }
    gl_range own = gl_own_part(&hidden);
    share.rows = (gl_ranges){{own, {outputs + own.first, own.count}}};
    return share;
}

gl_linear gl_load_split_gate(gl_loader *loader, const gl_tensor parts[2], gl_cut hidden) {
    return load(loader, parts, 2, true, share_of_gate(loader, (uint32_t)parts->rows, hidden));
}

/* A gated product takes no bias, so the gate is an operation of its own. */
gl_linear gl_load_split_biased_gate(gl_loader *loader, const gl_tensor parts[2], gl_cut hidden,
                                    float *sums) {
    gl_linear linear =
        load(loader, parts, 2, false, share_of_gate(loader, (uint32_t)parts->rows, hidden));
    gl_load_linear_biases(loader, &linear, parts, 2);
    linear.gate_apart = true;
    linear.work.sums = sums;
    return linear;
}

gl_linear gl_load_second_linear(gl_loader *loader, const gl_tensor *tensor, gl_cut hidden) {
    if (!gl_is_split(&hidden))
        return gl_load_split_linear(loader, tensor, 1);
    loader->reduces++;
    loader->reduced_values += tensor->rows;
    return load(loader, tensor, 1, false,
                (gl_linear){.rows = gl_all_of(tensor->rows), .inputs = hidden});
}

gl_linear gl_load_output_linear(gl_loader *loader, const gl_tensor *tensor, gl_cut heads) {
    gl_cut inputs = gl_cut_inputs_by_heads(loader, tensor, heads);
    if (!gl_is_split(&inputs))
        gl_count_all_gather(loader, tensor->cols * gl_dtype_size(loader->act));
    return gl_load_second_linear(loader, tensor, inputs);
}

/* Of several partial sums, only the first has the bias. */
void gl_load_linear_biases(gl_loader *loader, gl_linear *linear, const gl_tensor *parts,
                           size_t count) {
    linear->bias = gl_load_biases(loader, parts, count,
                                  linear->inputs.tp.rank == 0 ? linear->rows : gl_all_of(0));
}

/* This is where a product goes. A stride of 0 means dense rows. */
typedef struct {
    void *rows;
    uint32_t stride;
} target;

static void multiply(const gl_matrix *matrix, const float *bias, const gl_pass *pass,
                     const void *in, gl_epilogue epilogue, target out) {
    gl_matmul_op op = {.out = out.rows,
                       .in = in,
                       .matrix = matrix,
                       .rows = pass->batch.rows,
                       .epilogue = epilogue,
                       .add_scale = 1,
                       .bias = bias,
                       .out_stride = out.stride};
    pass->device->matmul(pass->device, GL_STREAM_MAIN, &op);
}

/* Every row is multiplied by all LoRAs, and keeps only its own one's columns between the two
 * products. The others add exact zeros, so the row's bits do not depend on its neighbours. */
static void add_loras(const gl_linear *linear, const gl_pass *pass, const void *in, target sums) {
    const gl_lora_work *work = &linear->work;
    multiply(&linear->down, NULL, pass, in, GL_STORE_F32, (target){work->reduced, 0});
    pass->device->activate(pass->device, GL_STREAM_MAIN,
                           &(gl_activate_op){.out = work->owned,
                                             .in = work->reduced,
                                             .row_owners = pass->loras,
                                             .column_owners = linear->owners,
                                             .rows = pass->batch.rows,
                                             .width = linear->down.rows,
                                             .in_stride = linear->down.rows,
                                             .activation = GL_IDENTITY,
                                             .scale = 1});
    multiply(&linear->up, NULL, pass, work->owned, GL_ADD_F32, sums);
}

static void run_own_rows(const gl_linear *linear, const gl_pass *pass, const void *in,
                         gl_epilogue epilogue, target out) {
    bool has_lora = linear->owners && pass->loras;
    bool rounds_later = epilogue == GL_STORE_ACT && (has_lora || linear->gate_apart);
    target sums = rounds_later ? (target){linear->work.sums, 0} : out;
    multiply(&linear->matrix, linear->bias, pass, in, rounds_later ? GL_STORE_F32 : epilogue, sums);
    if (has_lora)
        add_loras(linear, pass, in, sums);
    if (!rounds_later)
        return;
    uint32_t width = linear->matrix.rows;
    pass->device->activate(
        pass->device, GL_STREAM_MAIN,
        &(gl_activate_op){.out = out.rows,
                          .in = sums.rows,
                          .rows = pass->batch.rows,
                          .width = linear->gate_apart ? width / 2 : width,
                          .in_stride = width,
                          .activation = linear->gate_apart ? GL_SILU_GATE : GL_IDENTITY,
                          .scale = 1,
                          .out_stride = out.stride});
}

/* A worker writes its outputs in their very columns, so a residual connection needs no copy. */
void gl_run_linear(const gl_linear *linear, const gl_pass *pass, const void *in,
                   gl_epilogue epilogue, void *out) {
    const gl_cut *cut = &linear->outputs;
    size_t size = gl_dtype_size(epilogue == GL_STORE_ACT ? pass->device->dtype : GL_F32);
    if (linear->matrix.rows > 0)
        run_own_rows(linear, pass, in, epilogue,
                     (target){(char *)out + gl_own_part(cut).first * size, gl_cut_total(cut)});
    gl_gather_in_place(pass, cut, size, pass->batch.rows, out);
}

void gl_run_second_linear(const gl_linear *linear, const gl_pass *pass, const void *in,
                          void *partials, gl_epilogue epilogue, float *out) {
    if (!gl_is_split(&linear->inputs)) {
        gl_run_linear(linear, pass, in, epilogue, out);
        return;
    }
    run_own_rows(linear, pass, in, GL_STORE_ACT, (target){partials, 0});
    pass->links->all_reduce(pass->links, &(gl_all_reduce){.out = out,
                                                          .partials = partials,
                                                          .rows = pass->batch.rows,
                                                          .width = linear->matrix.rows,
                                                          .adds = epilogue == GL_ADD_F32});
}

void gl_run_output_linear(const gl_linear *linear, const gl_pass *pass,
                          const gl_head_outputs *heads, gl_epilogue epilogue, float *out) {
    if (gl_is_split(&linear->inputs)) {
        gl_run_second_linear(linear, pass, heads->own, heads->all, epilogue, out);
        return;
    }
    gl_gather_from(pass, &heads->cut, heads->head_bytes, heads->own, heads->all);
    gl_run_linear(linear, pass, heads->all, epilogue, out);
}
