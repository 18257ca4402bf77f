/* overlap.h: plans a decode step while the one before it runs, so that the workers of a single
 * stage do not wait for the coordinator. Each span of such a step follows one of the step in
 * flight, and the workers fill in its tokens from their own result; see Span.follows. */
#ifndef GL_COORDINATOR_SCHEDULER_DRAFTS_OVERLAP_H
#define GL_COORDINATOR_SCHEDULER_DRAFTS_OVERLAP_H
#include "coordinator/scheduler/internal.h"

/* Call this with one step in flight. It begins a step in each lane and adds the spans, or returns
 * false if some sequence is better served by waiting for the result. */
bool gl_plan_followers(gl_scheduler *scheduler);

#endif
