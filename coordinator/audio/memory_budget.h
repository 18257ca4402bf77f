/* memory_budget.h: bounds the memory that features take in this process, whatever the number of
 * calls. A few bytes of FLAC can hold hours of silence, so the size of a message bounds nothing.
 * Features take at most the limit and one recording. Threads: any, one at a time for each claim. */
#ifndef GL_COORDINATOR_AUDIO_MEMORY_BUDGET_H
#define GL_COORDINATOR_AUDIO_MEMORY_BUDGET_H
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

/* One recording's share. Starts zeroed. */
typedef struct {
    size_t bytes;
    bool is_complete;
} gl_claim;

/* By default the limit is a quarter of the memory that is free at the first claim. */
void gl_memory_budget_set_limit(size_t bytes);
/* Raises a claim to `bytes`. Returns false, after a short wait, if it may not grow further yet. */
bool gl_claim_grow(gl_claim *claim, size_t bytes);
/* Gives a claim its final size. Others may wait for it, since it will be released in any case. */
void gl_claim_complete(gl_claim *claim, size_t bytes);
void gl_claim_release(gl_claim *claim);

/* Waits for a signal, but no longer than a caller may go without checking its deadline. */
void gl_wait_briefly(pthread_cond_t *condition, pthread_mutex_t *lock);

#endif
