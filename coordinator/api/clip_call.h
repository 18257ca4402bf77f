/* clip_call.h: takes a batch's recordings to the engine as features, and brings back text and
 * words. */
#ifndef GL_COORDINATOR_API_CLIP_CALL_H
#define GL_COORDINATOR_API_CLIP_CALL_H
#include <stdatomic.h>

#include "coordinator/audio/audio.h"
#include "coordinator/audio/memory_budget.h"
#include "coordinator/engine/engine.h"
#include "proto/inference.h"

/* The clips of one call. The caller sets the first three members, and zeroes the rest. */
typedef struct {
    gl_engine *engine;
    double deadline;                /* in gl_seconds, or 0 for none */
    const atomic_bool *interrupted; /* stops a decoding */
    atomic_size_t count, frames;    /* of those in the engine */
    size_t workers;
} gl_clip_flow;

/* Starts zeroed. */
typedef struct {
    gl_clip_flow *flow; /* NULL unless it is in the engine */
    gl_claim claim;
    uint32_t frames;
    gl_audio_times times;
    double heard; /* the seconds that the model gets, which follow times.lead */
} gl_clip;

/* Returns the length in seconds of the longest recording that the model takes, or 0 for a text
 * model. */
double gl_longest_recording(const gl_engine_info *engine);
/* Whether the engine could run short of work without another clip. If not, one of this call's clips
 * is in the engine, and its end will wake the reader to ask again. */
bool gl_clip_flow_wants_more(const gl_clip_flow *flow);
/* Gives a checked request its features, on the caller's thread. It waits while other calls have
 * too many. It does nothing if the request has no audio, and clears `out` on failure. */
gl_status gl_clip_decode(gl_clip_flow *flow, const gl_api_request *request, gl_clip *clip,
                         gl_request *out, gl_error *err);
/* Passes an update on. A transcript gains its text and words, and a long one comes in pieces. */
void gl_clip_pass_update(gl_clip *clip, const gl_update *update, gl_update_fn *on_update,
                         void *context);

#endif
