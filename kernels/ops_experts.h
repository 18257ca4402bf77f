/* ops_experts.h: a mixture of experts, from routing to the sum of their outputs.
 * The rules at the top of ops.h hold. */
#ifndef GL_KERNELS_OPS_EXPERTS_H
#define GL_KERNELS_OPS_EXPERTS_H
#include "kernels/ops.h"

/* A row's choices are distinct. */
typedef struct {
    int32_t expert; /* -1 in a padding row */
    float weight;
} gl_choice;

/* Chooses the top_k largest of softmax(logits) + bias, best first and the lower id on a tie.
 * A choice weighs scale * its probability. Ids stay in range even if the logits are NaN. */
typedef struct {
    gl_choice *choices;       /* [rows, top_k] */
    const float *logits;      /* [rows, options] */
    const float *bias;        /* may be NULL */
    const int32_t *positions; /* of the batch */
    uint32_t rows, options, top_k;
    float scale;
    bool normalize;  /* divides the weights by the sum of the chosen probabilities */
    uint64_t *loads; /* [options]; each choice adds 1, unless this is NULL */
    /* Unless this is NULL, row r's choice of option i has the id destinations[i][r % spread]. */
    const int32_t *destinations;
    uint32_t spread;
} gl_route_op;

GL_INLINE int32_t gl_destination(const gl_route_op *op, size_t row, int32_t option) {
    return op->destinations ? op->destinations[(size_t)option * op->spread + row % op->spread]
                            : option;
}

/* Rows travel between workers as records, each of which has a row of act and then its choices.
 * Records lie in regions, which are filled from their start. With records, an operation's `rows` is
 * the most in any region, `in` and `choices` point into the first record, and its other arrays have
 * a row for each record, used or not. If all of this is zero, rows and choices are dense arrays. */
typedef struct {
    uint32_t regions, capacity; /* the second in records */
    uint32_t bytes;             /* of a record */
    const uint32_t *counts;     /* of the records in each region */
    uint32_t total;             /* at least the sum of those */
} gl_records;

GL_INLINE uint32_t gl_record_choices_offset(uint32_t width, gl_dtype act) {
    return (uint32_t)(width * gl_dtype_size(act) + 15) / 16 * 16;
}

GL_INLINE uint32_t gl_record_bytes(uint32_t width, gl_dtype act, uint32_t top_k) {
    return gl_record_choices_offset(width, act) + (top_k + 1) / 2 * 16;
}

/* A kernel finds all the rows by asking gl_row_at about each index below this. */
GL_INLINE uint32_t gl_row_indexes(gl_records records, uint32_t rows) {
    return records.regions ? records.regions * rows : rows;
}

/* Returns a row, or -1 for a record that is not in use. */
GL_INLINE int32_t gl_row_at(gl_records records, uint32_t rows, uint32_t index) {
    if (!records.regions)
        return (int32_t)index;
    uint32_t region = index / rows, place = index % rows;
    return place < records.counts[region] ? (int32_t)(region * records.capacity + place) : -1;
}

/* Returns the elements from one row to the next. */
GL_INLINE uint32_t gl_row_stride(gl_records records, uint32_t width, gl_dtype act) {
    return records.regions ? records.bytes / (uint32_t)gl_dtype_size(act) : width;
}

GL_INLINE const gl_choice *gl_choices_of(gl_records records, const gl_choice *choices,
                                         uint32_t top_k, size_t row) {
    return choices + row * (records.regions ? records.bytes / sizeof(gl_choice) : top_k);
}

/* Makes one record of a row in each region that any of its choices leads to, in the order of the
 * rows. A choice with the id i leads to regions_of[i / slots], unless that is -1 or i is out of
 * range. The first choice to lead to a record has its number as its place, and others have -1.
 * Counts are written even if there are no rows. */
typedef struct {
    void *out;
    uint32_t *counts; /* of each region, and then `cleared` zeros */
    int32_t *places;  /* [rows, top_k] */
    const void *in;   /* act */
    const gl_choice *choices;
    const int32_t *regions_of; /* [workers] */
    uint32_t rows, width, top_k, workers, slots;
    uint32_t regions, capacity, cleared; /* a region has room for all the rows */
    gl_records records;                  /* of `in` */
} gl_dispatch_op;

GL_INLINE int32_t gl_region_of(const gl_dispatch_op *op, gl_choice choice) {
    uint32_t id = (uint32_t)choice.expert;
    return id < op->workers * op->slots ? op->regions_of[id / op->slots] : -1;
}

/* A deterministic device rounds each weighted expert output to a multiple of 1 / GL_SUM_GRID and
 * adds in f64. Such sums are exact below 2^23, so they do not depend on how experts are spread
 * over workers. Other devices add in f32. Either is a `partial`. */
#define GL_SUM_GRID 1073741824.0F

/* Returns the bytes of an element of a record's partial. Those travel, so they are rounded to act
 * unless they must be exact. */
GL_INLINE size_t gl_record_partial_size(gl_dtype act, bool deterministic) {
    return deterministic ? sizeof(double) : gl_dtype_size(act);
}

/* partials[r] = the sum of weight * down_e(silu(gate_e(in[r])) * up_e(in[r])) over row r's choices
 * e that are held here, or zeros. Group g of the matrices has the id first_expert + g. */
typedef struct {
    void *partials; /* [rows, width] */
    const void *in; /* act [rows, width] */
    const gl_choice *choices;
    const gl_matrix *gate_up, *down; /* host; there may be no groups */
    uint32_t rows, top_k, first_expert;
    gl_records records;
    uint32_t routed_rows; /* by all workers, if there are records; it only sizes the work */
} gl_experts_op;

/* For each record, out[r] = the sum of the partials at its places. All are records' partials. */
typedef struct {
    void *out;
    const void *partials;
    const int32_t *places; /* as `dispatch` wrote them */
    uint32_t rows, width, top_k;
    gl_records records;
} gl_reduce_op;

/* out[r] = row r's partial, rounded to f32, plus w * in[r], where w adds the weights of its
 * identity experts in the order chosen, plus sigmoid(shared_logits[r]) * shared[r]. */
typedef struct {
    float *out;
    const void *partials;
    const void *in; /* act */
    const gl_choice *choices;
    uint32_t rows, width, top_k, first_identity;
    const float *shared, *shared_logits; /* both may be NULL */
    /* Unless this is NULL, `partials` are those of records, and a row's is the sum of those at its
     * places. */
    const int32_t *places;
} gl_combine_op;

#endif
