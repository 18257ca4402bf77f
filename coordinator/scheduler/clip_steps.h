/* clip_steps.h: the scheduler's steps for a speech model. Lanes share nothing, so each step is one
 * lane's: whole clips, or one piece of a long one. */
#ifndef GL_COORDINATOR_SCHEDULER_CLIP_STEPS_H
#define GL_COORDINATOR_SCHEDULER_CLIP_STEPS_H
#include "coordinator/scheduler/internal.h"

/* These are the speech halves of gl_scheduler_submit, gl_scheduler_plan and gl_scheduler_complete.
 * The first returns the clip if it is to wait, or NULL if it has ended at once. */
gl_sequence *gl_receive_clip(gl_scheduler *scheduler, const gl_submission *submission);
gl_step_message *gl_plan_clips(gl_scheduler *scheduler);
gl_status gl_complete_clips(gl_scheduler *scheduler, uint32_t lane, const gl_step_result *result,
                            gl_error *err);

#endif
