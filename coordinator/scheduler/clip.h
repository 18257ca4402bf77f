/* clip.h: a recording inside the scheduler. It is a sequence whose prompt is its frames, so it
 * waits, is cancelled and outlives its workers as any other does. */
#ifndef GL_COORDINATOR_SCHEDULER_CLIP_H
#define GL_COORDINATOR_SCHEDULER_CLIP_H
#include "coordinator/scheduler/config.h"
#include "coordinator/scheduler/sequence.h"
#include "model/clip.h"

/* Takes over the request's arrays, and chooses a mask if it has none. */
gl_sequence *gl_clip_create(const gl_submission *submitted);
/* Returns whether the clip passes through the pipeline in pieces: it is longer than a step, and its
 * mask allows that. */
bool gl_clip_needs_pieces(const gl_sequence *clip, const gl_scheduler_config *config);
/* Fails if a lane has no room for it. */
gl_status gl_clip_check_room(const gl_sequence *clip, const gl_scheduler_config *config,
                             gl_error *err);

/* Schedules the clip, or its next piece. */
gl_clip_part gl_clip_next_part(gl_sequence *clip, const gl_scheduler_config *config,
                               gl_span_request *span_request);
/* Takes the emissions of one part, which may end the clip. */
void gl_clip_take_results(const gl_span_request *span_request, const gl_speech_info *speech,
                          const gl_emission *emissions, size_t count);
/* Ends the clip, and sends its transcript. */
void gl_clip_finish(gl_sequence *clip);

#endif
