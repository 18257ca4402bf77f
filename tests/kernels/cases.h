/* cases.h: the kinds of case, and the table of them that every back end must pass. */
#ifndef GL_TESTS_KERNELS_CASES_H
#define GL_TESTS_KERNELS_CASES_H
#include "tests/kernels/trial.h"

enum {
    PLAIN = 0,
    SPLIT = 1,     /* the bits must survive TRIAL_SPLIT; a CPU is held to this in every case */
    REPLAY = 2,    /* also runs as TRIAL_REPLAY */
    BF16_ONLY = 4, /* `act` plays no part, or f32 would add only time */
    LARGE = 8,     /* too slow for the emulated GPU */
};

typedef struct {
    const char *kind, *arguments;
    unsigned flags;
    case_fn *run;
    const void *parameters;
} kernel_case;

extern const kernel_case kernel_cases[];
extern const size_t kernel_case_count;

typedef struct {
    uint32_t count;
} transfer_case;

typedef struct {
    uint32_t count;
    uint64_t first;
    gl_dtype dtype;
} randomize_case;

/* Reads a matrix back, exactly, by multiplying it with the identity. */
typedef struct {
    uint32_t outs, cols;
    gl_dtype weights;
    bool randomized;
} matrix_case;

typedef struct {
    uint32_t rows, width;
    gl_dtype from, to;
} gather_case;

typedef struct {
    uint32_t rows, width;
    bool add, no_out;
} norm_case;

typedef struct {
    uint32_t rows, outs, cols; /* outs counts the matrix's rows, both halves of a gated one */
    gl_epilogue epilogue;
    gl_dtype weights;
    bool gated, randomized;
    gl_stream stream;
    bool bias;
    gl_activation activation;
    bool fp8_inputs;
    uint32_t spare; /* columns after each row of outputs, which must stay as they are */
} matmul_case;

enum { MAX_SPANS = 6 };

typedef struct {
    uint32_t first_position, rows;
} case_span;

/* Here and below, `rows`, `context` and `spans` are as plan_step takes them. */
typedef struct {
    gl_mla_shape shape;
    uint32_t rows, context;
    case_span spans[MAX_SPANS];
    gl_dtype weights;
    bool randomized;
    uint32_t span_rows;
} mla_case;

/* Stores, and then attends: to random blocks, if there are `most_blocks`. */
typedef struct {
    gl_gqa_shape shape;
    uint32_t rows, context, turned, block_tokens, most_blocks;
    case_span spans[MAX_SPANS];
    bool norms, gates;
} gqa_case;

typedef struct {
    gl_index_shape shape;
    uint32_t rows, context, turned;
    case_span spans[MAX_SPANS];
    bool level, nan; /* `level` gives all tokens one key */
} gqa_select_case;

typedef struct {
    uint32_t rows, context, width, taps, dilation;
    case_span spans[MAX_SPANS];
    bool add;
} convolve_case;

typedef struct {
    gl_delta_shape shape;
    uint32_t rows, context;
    case_span spans[MAX_SPANS];
    bool silu_gate;
    float size; /* bounds the queries, keys and values; 0 is 2 */
} delta_case;

/* A case gives the sizes of one operation. Its first sequence has a prompt of `context` tokens. */
typedef struct {
    uint32_t sequences, context; /* 1, 2, 3, 4 or 6 sequences */
    uint32_t channels, dilation; /* of a convolution */
    gl_delta_shape delta;
    gl_index_shape index;
    gl_gqa_shape gqa;
    gl_mla_shape mla;
} drafts_case;

typedef struct {
    uint32_t rows, width, spare; /* `spare` columns follow a row's inputs */
    gl_activation activation;
    bool owners, wild;
} activate_case;

typedef struct {
    gl_residual_shape shape;
    enum { INJECT, SPREAD, KEEP } write;
    bool no_out;
} residual_norm_case;

typedef struct {
    gl_residual_shape shape;
} residual_mix_case, residual_gate_case;

typedef struct {
    uint32_t rows, options, top_k;
    bool ties, nan, normalize; /* `normalize` also leaves out the bias */
    uint32_t spread;           /* of the destinations, or 0 for none */
} route_case;

uint64_t *zeroed_loads(trial *, uint32_t options);
void record_loads(trial *, const uint64_t *on_device, uint32_t options);

/* Of `options` experts, `held` are here, from `first` on. */
typedef struct {
    uint32_t rows, width, inner, options, first, held, top_k;
    bool crowded; /* every row chooses the last expert held, and none the first */
    bool randomized;
    gl_dtype weights;
    bool fp8_inputs;
    uint32_t wave_choices;
    uint32_t hops; /* for `dispatch`, which takes the rows there and back */
} experts_case;

typedef struct {
    uint32_t rows, width, records, top_k; /* with no records, the partials are dense */
    bool shared;
} combine_case;

/* In the three fusions, `refused` says that a GPU leaves the case to its operations. */
typedef struct {
    gl_residual_shape shape;
    uint32_t rank;
    bool keep, refused; /* `keep` gives no addend */
} residual_read_case;

typedef struct {
    uint32_t rows, outs, cols, width;
    gl_dtype weights;
    bool refused;
} convolved_product_case;

typedef struct {
    uint32_t rows, width;
    bool refused;
} joined_norms_case;

typedef struct {
    uint32_t rows, width, inner, experts, identities, top_k;
    uint32_t shared; /* the width of the shared expert, or 0 */
    gl_dtype weights;
    bool refused;
} mixture_case;

/* Rows take turns with the rules of the set. */
typedef enum { GREEDY, DRAWN, PENALISED, BIASED, DRAFTED, FORCED } rule_set;
typedef enum { SMOOTH, TIED, MASKED, NOT_NUMBERS } logit_kind;

typedef struct {
    uint32_t rows, vocab;
    rule_set rules;
    logit_kind logits;
} sample_case;

typedef struct {
    uint32_t rows, advance;
    bool sampled;
} accept_drafts_case;

typedef struct {
    uint32_t rows, width;
    bool in_place;
    float mean;
} layer_norm_case;

enum { MAX_CLIPS = 4 };

typedef struct {
    uint32_t rows;
    gl_key_mask mask;
} case_clip;

/* Here and below, the clips are repeated if there are `copies`. */
typedef struct {
    uint32_t width, taps, copies;
    case_clip clips[MAX_CLIPS];
} glu_convolve_case;

typedef struct {
    uint32_t heads, head_dim, copies;
    case_clip clips[MAX_CLIPS];
    bool sharp;    /* scores are far apart */
    bool in_parts; /* a split trial cuts the first clip, whose mask is local and has no `right` */
} relative_attend_case;

typedef struct {
    uint32_t bins, channels, width, tile_frames, copies;
    uint32_t lengths[MAX_CLIPS];
} subsample_case;

typedef struct {
    uint32_t rows, width, zero_row;
} sinusoids_case;

typedef struct {
    uint32_t rows, vocab;
    bool nan;
} best_token_case;

typedef struct {
    uint32_t rows, width;
    bool wild;
} lstm_case;

typedef struct {
    uint32_t rows, width, vocab;
} tdt_case;

typedef mla_case mla_store_case, mla_attend_case;
typedef experts_case dispatch_case;

case_fn run_transfer, run_randomize, run_matrix, run_gather, run_norm, run_matmul, run_mla_store,
    run_mla_attend, run_route, run_dispatch, run_experts, run_combine, run_sample, run_gqa,
    run_gqa_select, run_convolve, run_delta, run_activate, run_residual_norm, run_residual_mix,
    run_residual_gate, run_layer_norm, run_glu_convolve, run_relative_attend, run_subsample,
    run_sinusoids, run_best_token, run_lstm, run_tdt;
case_fn run_accept_drafts;
case_fn run_residual_read, run_convolved_product, run_mixture, run_joined_norms, run_drafts;

#endif
