/* clip_step.h: a speech model's step on one stage: its clips, and the tokens that they emit. */
#ifndef GL_WORKER_STEP_CLIP_STEP_H
#define GL_WORKER_STEP_CLIP_STEP_H
#include "worker/step/stage_io.h"

typedef struct {
    const gl_worker_context *ctx;
    void *weights; /* the family's stage, which has the buffers too */
    gl_stage_io *stage_io;
    uint32_t long_frames; /* the most in a whole clip that is alone in its step */
    gl_speech_pass pass;
    gl_clip_tokens emitted[GL_MAX_CLIPS];
    uint32_t counts[GL_MAX_CLIPS];
    gl_step_result result;
} gl_clip_step;

void gl_clip_step_init(gl_clip_step *self, const gl_worker_context *ctx, void *weights,
                       gl_stage_io *stage_io);
gl_status gl_clip_step_allocate(gl_clip_step *self, const gl_start_message *sizes, gl_error *err);
/* This is gl_stage_run for a speech model. */
gl_status gl_clip_step_run(gl_clip_step *self, const gl_step_message *step, gl_step_result **result,
                           gl_error *err);
void gl_clip_step_free(gl_clip_step *self);

#endif
