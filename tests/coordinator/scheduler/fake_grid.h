/* fake_grid.h: workers for testing the scheduler. A KV slot holds its token, and the "model" is a
 * digest of what a row finds in its pages, so a page that is wrong in any stage changes the result.
 * A state slot holds the digest so far, which must agree with the pages, and those after
 * each draft of its last span. The draft layer knows the truth, and tells it as often as asked.
 * Each worker runs steps in order, but as far behind the others as the test likes. */
#ifndef GL_TESTS_COORDINATOR_SCHEDULER_FAKE_GRID_H
#define GL_TESTS_COORDINATOR_SCHEDULER_FAKE_GRID_H
#include "coordinator/scheduler/scheduler.h"

enum { FAKE_VOCAB = 40 };

uint64_t fake_digest(uint32_t lora, const int32_t *tokens, size_t count);
float fake_logprob(uint64_t digest, int32_t token);
int32_t fake_alternative(uint64_t digest, uint32_t place);

/* All that decides a sampled token. */
typedef struct {
    uint64_t digest;
    uint32_t random;
    int32_t last; /* token */
    float min_p;  /* how often the token follows from the last alone, so that lookup can guess it */
    bool biased;
    int generated[FAKE_VOCAB]; /* times that each is in the output, or -1 if no penalty applies */
} fake_row;

int32_t fake_sample(const fake_row *row);

typedef struct fake_grid fake_grid;

fake_grid *fake_grid_create(const gl_scheduler_config *config);
/* Sets how many in a hundred of the draft layer's guesses are right. */
void fake_grid_set_accuracy(fake_grid *grid, uint32_t percent);
void fake_grid_destroy(fake_grid *grid);
/* Checks a step against the limits, and queues a copy. */
void fake_grid_post(fake_grid *grid, const gl_step_message *step);
/* Runs one worker's next step if its input is there. The last stage completes the step. */
void fake_grid_advance(fake_grid *grid, uint32_t stage, uint32_t lane, gl_scheduler *scheduler);

#endif
