/* rope.h: rotary position frequencies, plain or stretched for a longer context. */
#ifndef GL_MODEL_BLOCKS_ROPE_H
#define GL_MODEL_BLOCKS_ROPE_H
#include "base/json.h"

enum { GL_MAX_ROPE_DIM = 1024 };

typedef enum { GL_ROPE_PLAIN, GL_ROPE_LINEAR, GL_ROPE_YARN, GL_ROPE_LLAMA3 } gl_rope_kind;

typedef struct {
    gl_rope_kind kind;
    double theta;
    double share;     /* of a head that turns: partial_rotary_factor */
    double factor;    /* 1 stretches nothing */
    double amplitude; /* multiplies the turned part of each query and key: attention_factor */
    /* Pairs that turn over beta_fast times in the original context are kept, and those under
     * beta_slow are slowed by the whole factor. */
    double original_context, beta_fast, beta_slow, mscale_all_dim;
    bool truncate;
} gl_rope;

/* Reads a config.json's RoPE as transformers does, and the longest sequence that it allows. `theta`
 * must hold the family's default. Unless the family is `partial`, whole heads turn. */
gl_status gl_rope_read(const json_t *config, bool partial, gl_rope *rope, uint32_t *context,
                       gl_error *err);
/* Writes the frequency of each of the dims / 2 pairs. */
void gl_rope_frequencies(const gl_rope *rope, uint32_t dims, float *frequencies);
/* Returns what latent attention multiplies its scores by, for mscale_all_dim. */
double gl_rope_score_gain(const gl_rope *rope);

#endif
