/* fake_grid.h: workers for testing the scheduler. A KV slot holds its token, and the "model" is a
 * digest of what a row finds in its pages, so a page that is wrong in any stage changes the result.
 * A state slot holds the digest so far, which must agree with the pages.
 * Each worker runs steps in order, but as far behind the others as the test likes. */
#ifndef GL_TESTS_COORDINATOR_SCHEDULER_FAKE_GRID_H
#define GL_TESTS_COORDINATOR_SCHEDULER_FAKE_GRID_H
#include "coordinator/scheduler/scheduler.h"

enum { FAKE_VOCAB = 40 };

uint64_t fake_digest(uint32_t lora, const int32_t *tokens, size_t count);
float fake_logprob(uint64_t digest, int32_t token);
int32_t fake_alternative(uint64_t digest, uint32_t place);
/* generated[t] is the times that t is in the output, or -1 if no penalty applies to it. */
int32_t fake_sample(uint64_t digest, uint32_t random, const int generated[FAKE_VOCAB]);

typedef struct fake_grid fake_grid;

fake_grid *fake_grid_create(const gl_scheduler_config *config);
void fake_grid_destroy(fake_grid *grid);
/* Checks a step against the limits, and queues a copy. */
void fake_grid_post(fake_grid *grid, const gl_step_message *step);
/* Runs one worker's next step if its input is there. The last stage completes the step. */
void fake_grid_advance(fake_grid *grid, uint32_t stage, uint32_t lane, gl_scheduler *scheduler);

#endif
