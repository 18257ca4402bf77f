/* split.h: how the workers of a lane split a block among them, which is tensor parallelism.
 *
 * A matrix is split by its outputs, and an all-gather then gives every worker the whole rows. No
 * sum crosses workers, so each output has the bits that one worker would give it. Where the device
 * does not promise the same bits, the second matrix of a pair is split by its inputs: each worker
 * multiplies the outputs that it has of the first, and one all-reduce replaces two all-gathers.
 * Either way a block takes and gives whole rows, on every worker alike.
 *
 * The first worker has the largest part of every cut, so a plan need only fit that one. A later
 * worker may have nothing, and still joins each all-gather. */
#ifndef GL_MODEL_BLOCKS_SPLIT_H
#define GL_MODEL_BLOCKS_SPLIT_H
#include "model/pass.h"
#include "model/weights/loader.h"

/* Worker t has the items [starts[t], starts[t + 1]). A cut of all zeros splits nothing. */
typedef struct {
    gl_tp tp;
    uint32_t starts[GL_MAX_TP_SIZE + 1];
} gl_cut;

static inline bool gl_is_split(const gl_cut *cut) {
    return cut->tp.size > 1;
}

static inline gl_range gl_own_part(const gl_cut *cut) {
    const uint32_t *start = cut->starts + cut->tp.rank;
    return (gl_range){start[0], start[1] - start[0]};
}

static inline uint32_t gl_cut_total(const gl_cut *cut) {
    return cut->starts[cut->tp.size];
}

/* Cuts a product's outputs, at multiples that keep each part aligned for the fast kernels. */
gl_cut gl_cut_outputs(gl_tp tp, uint32_t outputs);

/* Returns whether the lane's workers may split second matrices by their inputs. */
static inline bool gl_may_cut_inputs(const gl_loader *loader) {
    return loader->tp.size > 1 && !gl_loader_is_exact(loader);
}

/* These two cut a second matrix's inputs: evenly, or as the heads that give them are cut. The cut
 * splits nothing if the matrix is to be split by its outputs, as it also is where a worker would
 * get no inputs, or a part would not suit the matrix's scales or the fast kernels. */
gl_cut gl_cut_inputs(const gl_loader *loader, const gl_tensor *matrix);
gl_cut gl_cut_inputs_by_heads(const gl_loader *loader, const gl_tensor *matrix, gl_cut heads);

typedef struct {
    gl_cut heads;
    gl_range shared; /* those that this worker's heads read */
} gl_head_cut;

/* Cuts heads that read `shared` others in equal groups, as query heads read key-value heads. A
 * worker gets whole groups, or a part of one if there are more workers than groups. Either way its
 * own heads form equal groups again. */
gl_head_cut gl_cut_heads(gl_tp tp, uint32_t heads, uint32_t shared);

/* Adds to the loader's counts an all-gather that each pass will make. */
void gl_count_all_gather(gl_loader *loader, size_t row_bytes);
/* Gives every worker the whole rows on MAIN, once each has written its own items there. */
void gl_gather_in_place(const gl_pass *pass, const gl_cut *cut, size_t item_bytes, uint32_t rows,
                        void *whole);
/* Does the same for the pass's rows from `own`, which has this worker's items alone. Where nothing
 * is split, `own` must be `whole`. */
void gl_gather_from(const gl_pass *pass, const gl_cut *cut, size_t item_bytes, const void *own,
                    void *whole);

/* An attention writes its own heads to `own`. Its output projection gathers all the heads in `all`,
 * or else writes its partial sums there, which are `width` wide. */
typedef struct {
    gl_cut cut;
    size_t head_bytes;
    void *own, *all;
} gl_head_outputs;

gl_head_outputs gl_load_head_outputs(gl_loader *loader, gl_cut cut, uint32_t head_dim,
                                     uint32_t width, uint32_t rows);

#endif
