/* experts.h: which of a stage's workers hold each expert of one layer. */
#ifndef GL_PARALLEL_PLANNER_EXPERTS_H
#define GL_PARALLEL_PLANNER_EXPERTS_H
#include <stdint.h>

/* A layer's `copies` are cut evenly among the workers, the first of which may get one more. A table
 * is [workers, slots] expert ids, in which each worker's unused slots come last and hold -1. */
typedef struct {
    uint32_t experts, workers;
    uint32_t copies; /* at least one of each expert */
    uint32_t slots;
} gl_expert_room;

/* `redundant` is how many more copies than experts are wanted. No worker holds an expert twice. */
gl_expert_room gl_room_for_experts(uint32_t experts, uint32_t redundant, uint32_t workers);
uint32_t gl_room_of_worker(gl_expert_room room, uint32_t worker);
/* Fills a table so that the workers' loads are even, with the spare copies given to the busiest
 * experts. `loads` has how often each expert was chosen, or is NULL if that is not known. */
void gl_place_experts(gl_expert_room room, const uint64_t *loads, int32_t *table);
/* Returns the load of the busiest worker, if an expert's copies share its load evenly. */
double gl_busiest_load(gl_expert_room room, const uint64_t *loads, const int32_t *table);

#endif
