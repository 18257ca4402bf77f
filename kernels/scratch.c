/* These estimates follow the large terms of each back end's `reserve`. tests/e2e/test_plan.py and
 * test_cuda_scratch compare the CUDA one with what the emulated GPU is asked for. */
#include "kernels/scratch.h"

#include "base/memory.h"
#include "kernels/cpu/cpu.h"
#include "kernels/sample_parts.h"

#define MIB(count) ((uint64_t)(count) << 20)

/* Operations take turns with one arena, and the largest work in waves of bounded size. */
static uint64_t cpu_scratch(const gl_work_limits *limits) {
    uint64_t pairs = GL_MIN((uint64_t)limits->expert_rows * limits->top_k, 768);
    uint64_t inputs =
        GL_MIN((uint64_t)limits->rows * limits->cols * sizeof(float), GL_STAGED_INPUT_BYTES);
    return GL_STAGING_BYTES + inputs +
           pairs * (limits->expert_width + limits->width) * sizeof(float);
}

/* For the same bits a row has up to 32 parts of 256 keys or more, and a round has 2,048 parts. */
static uint64_t cuda_fixed_parts(uint64_t rows, uint32_t context) {
    return GL_MIN(rows * GL_MIN(GL_CEIL_DIV(context, 256), 32), 2048);
}

/* This and the next count the partial results of split keys on an H100's 132 multiprocessors. */
static uint64_t cuda_mla_scratch(const gl_work_limits *limits, uint64_t act, bool blas) {
    const gl_mla_shape *shape = &limits->mla;
    uint64_t absorbed_row = (uint64_t)shape->heads * shape->kv_rank;
    uint64_t bytes = 2 * GL_MIN(limits->rows, 2048) * absorbed_row * act;
    if (act == sizeof(gl_bf16) && shape->kv_rank == 512) {
        uint64_t rows = GL_MIN(limits->rows, 256);
        uint64_t parts = blas ? rows * shape->heads + UINT64_C(132) * 64
                              : cuda_fixed_parts(rows, limits->context) * shape->heads;
        bytes += parts * (shape->kv_rank * act + sizeof(float));
    }
    if (blas) {
        uint64_t tokens = GL_MIN(limits->context, 1U << 17);
        bytes += tokens * (shape->kv_rank + shape->rope_dim) * act +
                 GL_MIN(tokens * shape->heads, 1U << 18) * (shape->nope_dim + shape->v_dim) * act;
    }
    return bytes;
}

static uint64_t cuda_gqa_scratch(const gl_work_limits *limits, uint64_t act, bool fast) {
    const gl_gqa_shape *shape = &limits->gqa;
    const gl_index_shape *index = &limits->index;
    uint64_t rows = limits->rows, bytes = 0;
    if (act == sizeof(gl_bf16) && shape->heads) {
        uint64_t parts = fast ? UINT64_C(4) * 132 * GL_MIN(shape->heads / shape->kv_heads, 16)
                              : cuda_fixed_parts(rows, limits->context) * shape->heads;
        bytes += parts * (shape->head_dim + 1) * sizeof(float);
    }
    if (fast) /* a bit for each key of a sparse row, up to eight times its budget */
        bytes += rows * GL_MIN(limits->context, 8 * index->most_blocks * index->block_tokens) / 8;
    if (index->heads)
        bytes += rows * index->heads * index->head_dim * act +
                 GL_MIN(rows * (limits->context / index->block_tokens), 1U << 24) * sizeof(float);
    return bytes;
}

/* Each chunk of a prompt keeps 17 KiB for a key head, and 5.25 KiB for a value head. */
static uint64_t cuda_delta_scratch(const gl_work_limits *limits, bool fast) {
    const gl_delta_shape *shape = &limits->delta;
    if (!fast || shape->key_dim != 128 || shape->value_dim != 128)
        return 0;
    uint64_t chunks = GL_MIN(limits->rows / 16, 128);
    return chunks * (shape->key_heads * 17408 + shape->value_heads * 5376);
}

/* Each of two streams keeps rounded inputs and their scales. The experts add only scales. */
static uint64_t cuda_rounding_scratch(const gl_work_limits *limits, uint64_t act,
                                      uint64_t choices) {
    uint64_t groups = 2ULL * limits->rows * GL_CEIL_DIV(limits->fp8_cols, GL_INPUT_GROUP);
    if (limits->fp8_experts)
        groups +=
            GL_MIN(limits->expert_rows, choices) * GL_CEIL_DIV(limits->width, GL_INPUT_GROUP) +
            choices * GL_CEIL_DIV(limits->expert_width, GL_INPUT_GROUP);
    return 2 * act * limits->rows * limits->fp8_cols + groups * sizeof(float);
}

static uint64_t cuda_scratch(const gl_device_options *options, const gl_work_limits *limits) {
    uint64_t act = gl_dtype_size(options->dtype);
    bool blas = options->dtype == GL_BF16 && !options->deterministic;
    uint64_t choices = gl_wave_choices(limits, options->dtype);
    return GL_STAGING_BYTES + gl_sample_scratch_floats(limits) * sizeof(float) + MIB(32) +
           (blas ? (uint64_t)limits->rows * limits->gated_rows * act : 0) +
           choices * ((limits->expert_width + limits->width) * act + 2 * sizeof(uint32_t)) +
           cuda_mla_scratch(limits, act, blas) + cuda_gqa_scratch(limits, act, blas) +
           cuda_delta_scratch(limits, blas) + cuda_rounding_scratch(limits, act, choices);
}

uint64_t gl_estimate_scratch(const gl_device_options *options, const gl_work_limits *limits) {
    return options->kind == GL_DEVICE_CUDA ? cuda_scratch(options, limits) : cpu_scratch(limits);
}
