/* speech_family.h: what a family of speech models has in place of `forward` and `logits`. */
#ifndef GL_MODEL_SPEECH_FAMILY_H
#define GL_MODEL_SPEECH_FAMILY_H
#include "model/clip.h"
#include "model/weights/loader.h"
#include "parallel/transport/links.h"

/* A pass is one step on one stage. It has whole clips that fit the plan's rows together, or one
 * longer clip, or one piece of at most that many frames. A lane is in the middle of at most one
 * clip. */
typedef struct {
    gl_device *device;
    gl_links *links;
    bool graphs;
    uint32_t count;
    gl_clip_part parts[GL_MAX_CLIPS];
    /* The first stage gets each part's gl_mel_frames_for on the host, as f32 [mel frames, mel
     * bins]. */
    const float *features[GL_MAX_CLIPS];
} gl_speech_pass;

/* These are the tokens recognised in one part. They stay on the host until the next step. CTC gives
 * each run of a token, so a run that two pieces share comes twice. */
typedef struct {
    const gl_emission *emissions;
    uint32_t count;
} gl_clip_tokens;

typedef struct {
    float *x; /* f32 [count, width] on the device */
    uint32_t count;
} gl_speech_rows;

/* Calls that return a status wait for the device. */
typedef struct {
    /* Allocates the buffers for one whole clip of up to `frames`. Call it once, after
     * load_stage. */
    void (*load_long_clip_buffers)(void *stage, uint32_t frames, gl_loader *);
    /* Returns where the step's rows are after this many of the model's layers, which must be the
     * stage's first_layer or end_layer. */
    gl_speech_rows (*rows)(void *stage, const gl_speech_pass *, uint32_t layers);
    /* Queues the subsampling and the layers on MAIN. */
    gl_status (*encode)(void *stage, const gl_speech_pass *, gl_error *);
    /* Decodes on the last stage, and fills one result for each part. */
    gl_status (*decode)(void *stage, const gl_speech_pass *, gl_clip_tokens *, gl_error *);
} gl_speech_family;

#endif
