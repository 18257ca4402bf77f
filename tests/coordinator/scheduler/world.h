/* world.h: a scheduler, its fake workers and its clients. Each update is checked against what its
 * request would get alone, with no pages at all. */
#ifndef GL_TESTS_COORDINATOR_SCHEDULER_WORLD_H
#define GL_TESTS_COORDINATOR_SCHEDULER_WORLD_H
#include "tests/coordinator/scheduler/fake_grid.h"

enum { LONGEST = 600, MOST_CLIENTS = 64 };

typedef struct {
    gl_request asked; /* without its arrays */
    int32_t tokens[LONGEST], stop_token;
    uint32_t length, scored, cached_tokens;
    double deadline;
    bool cancelled;
    gl_finish finish;
    gl_status error;
} client;

typedef struct {
    gl_scheduler_config config;
    gl_scheduler *scheduler;
    fake_grid *grid;
    client clients[MOST_CLIENTS];
    uint32_t client_count;
} world;

world *make_world(gl_scheduler_config config);
world *recurrent_world(uint32_t stages, uint32_t lanes, uint32_t state_slots);
world *roomy_world(uint32_t stages, uint32_t lanes);
/* Prompts with one `theme` are the same as far as they go. */
client *new_client(world *w, uint64_t theme, uint32_t prompt_length, uint32_t max_tokens);
client *submit(world *w, client *c);
/* Returns the rows in lane 0 of the step that it posted, or 0 if there was none. */
size_t post_step(world *w);
void complete_oldest_step(world *w);
void run_until_idle(world *w);
/* Checks that every request ends and every page and slot comes back, and frees the world. */
gl_engine_status finish_world(world *w);

#endif
