#include "model/blocks/split.h"

#include "base/memory.h"

/* A GPU's block takes this many rows of weights, and a CPU's panel takes this many or twice. */
enum { OUTPUT_UNIT = 16 };
/* A GPU's tensor cores take only a matrix whose inputs are a multiple of this. */
enum { TENSOR_CORE_INPUTS = 64 };

static gl_cut cut_in_units(gl_tp tp, uint32_t total, uint32_t unit) {
    gl_cut cut = {.tp = tp};
    for (uint32_t t = 1; t <= tp.size; t++) {
        uint64_t start = gl_part_start(GL_CEIL_DIV(total, unit), tp.size, t) * unit;
        cut.starts[t] = (uint32_t)GL_MIN(start, total);
    }
    return cut;
}

gl_cut gl_cut_outputs(gl_tp tp, uint32_t outputs) {
    return cut_in_units(tp, outputs, OUTPUT_UNIT);
}

static uint32_t input_unit(const gl_loader *loader, const gl_tensor *matrix) {
    gl_dtype dtype = gl_held_dtype(&loader->source, matrix, GL_BF16);
    if (gl_is_quantized(dtype))
        return GL_MAX(gl_format_of(dtype).group, GL_INPUT_GROUP);
    return loader->act == GL_BF16 && matrix->cols % TENSOR_CORE_INPUTS == 0 ? TENSOR_CORE_INPUTS
                                                                            : 1;
}

static gl_cut if_it_suits(const gl_loader *loader, const gl_tensor *matrix, gl_cut cut) {
    bool suits = gl_may_cut_inputs(loader);
    for (uint32_t t = 0; suits && t < cut.tp.size; t++)
        suits =
            cut.starts[t] < cut.starts[t + 1] && cut.starts[t] % input_unit(loader, matrix) == 0;
    return suits ? cut : (gl_cut){0};
}

gl_cut gl_cut_inputs(const gl_loader *loader, const gl_tensor *matrix) {
    uint32_t unit = GL_MAX(input_unit(loader, matrix), OUTPUT_UNIT);
    return if_it_suits(loader, matrix, cut_in_units(loader->tp, matrix->cols, unit));
}

gl_cut gl_cut_inputs_by_heads(const gl_loader *loader, const gl_tensor *matrix, gl_cut heads) {
    uint32_t head_dim = gl_is_split(&heads) ? matrix->cols / gl_cut_total(&heads) : 0;
    for (uint32_t t = 0; t <= heads.tp.size; t++)
        heads.starts[t] *= head_dim;
    return if_it_suits(loader, matrix, heads);
}

gl_head_cut gl_cut_heads(gl_tp tp, uint32_t heads, uint32_t shared) {
    uint32_t group = heads / shared;
    gl_cut cut = cut_in_units(tp, heads, group);
    /* Spare workers go to the last groups, which leaves the first worker the largest part. */
    for (uint32_t i = 0, t = 0; tp.size > shared && i < shared; i++) {
        uint32_t workers = (tp.size + i) / shared;
        for (uint32_t j = 0; j < workers; j++)
            cut.starts[t++] = i * group + (uint32_t)gl_part_start(group, workers, j);
    }
    gl_range own = gl_own_part(&cut);
    return (gl_head_cut){cut, {own.first / group, GL_CEIL_DIV(own.count, group)}};
}

void gl_count_all_gather(gl_loader *loader, size_t row_bytes) {
    if (loader->tp.size > 1) {
        loader->gathers++;
        loader->gather_bytes += row_bytes;
    }
}

static void all_gather(const gl_pass *pass, const gl_cut *cut, size_t item_bytes,
                       gl_all_gather gather) {
    if (!gl_is_split(cut) || gather.rows == 0)
        return;
    for (uint32_t t = 0; t <= cut->tp.size; t++)
        gather.starts[t] = cut->starts[t] * item_bytes;
    pass->links->all_gather(pass->links, GL_STREAM_MAIN, &gather);
}

void gl_gather_in_place(const gl_pass *pass, const gl_cut *cut, size_t item_bytes, uint32_t rows,
                        void *whole) {
    all_gather(pass, cut, item_bytes,
               (gl_all_gather){.whole = whole,
                               .own = (char *)whole + gl_own_part(cut).first * item_bytes,
                               .own_stride = gl_cut_total(cut) * item_bytes,
                               .rows = rows});
}

void gl_gather_from(const gl_pass *pass, const gl_cut *cut, size_t item_bytes, const void *own,
                    void *whole) {
    all_gather(pass, cut, item_bytes,
               (gl_all_gather){.whole = whole,
                               .own = own,
                               .own_stride = gl_own_part(cut).count * item_bytes,
                               .rows = pass->batch.rows});
}

gl_head_outputs gl_load_head_outputs(gl_loader *loader, gl_cut cut, uint32_t head_dim,
                                     uint32_t width, uint32_t rows) {
    gl_head_outputs heads = {.cut = cut, .head_bytes = head_dim * gl_dtype_size(loader->act)};
    size_t widest = GL_MAX(gl_cut_total(&cut) * head_dim, gl_may_cut_inputs(loader) ? width : 0);
    heads.own = heads.all = gl_load_buffer(loader, rows, widest * gl_dtype_size(loader->act));
    if (gl_is_split(&cut) && gl_own_part(&cut).count > 0)
        heads.own = gl_load_buffer(loader, rows, gl_own_part(&cut).count * heads.head_bytes);
    return heads;
}
