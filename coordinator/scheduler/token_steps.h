/* token_steps.h: the scheduler's steps for a text model. These are the text halves of
 * gl_scheduler_submit, gl_scheduler_plan and gl_scheduler_complete. */
#ifndef GL_COORDINATOR_SCHEDULER_TOKEN_STEPS_H
#define GL_COORDINATOR_SCHEDULER_TOKEN_STEPS_H
#include "coordinator/scheduler/internal.h"

/* Returns the sequence if it is to wait, or NULL if it has ended at once. */
gl_sequence *gl_receive_prompt(gl_scheduler *scheduler, const gl_submission *submission);
gl_step_message *gl_plan_tokens(gl_scheduler *scheduler);
gl_status gl_complete_tokens(gl_scheduler *scheduler, uint32_t lane, const gl_step_result *result,
                             gl_error *err);

#endif
