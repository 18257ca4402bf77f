#include "parallel/planner/rating.h"

#include "base/memory.h"

/* A typical request brings this many tokens for each one that it makes. */
static const double PROMPT_TOKENS = 4;

gl_layout_rating gl_rate_layout(const gl_layout_speeds *speeds, const gl_layout *layout) {
    gl_layout_rating rating = {.grid = gl_layout_grid(layout),
                               .lone_speed = speeds->decode(speeds->model, layout, 1),
                               .prefill = speeds->prefill(speeds->model, layout) /
                                          gl_grid_workers(gl_layout_grid(layout))};
    /* Each user's speed falls as more come, so a binary search finds how many can have enough. */
    uint32_t high = speeds->most_users(speeds->model, layout);
    while (rating.users < high) {
        uint32_t users = high - (high - rating.users) / 2;
        double speed = speeds->decode(speeds->model, layout, users);
        if (speed >= speeds->user_speed) {
            rating.users = users;
            rating.user_speed = speed;
        } else {
            high = users - 1;
        }
    }
    return rating;
}

double gl_rated_throughput(const gl_layout_rating *rating) {
    return rating->users ? rating->users * rating->user_speed / gl_grid_workers(rating->grid) : 0;
}

/* Returns the seconds that the cluster spends on each token that it makes, with that token's share
 * of the prompt. Users beyond its room wait. */
static double token_seconds(const gl_layout_speeds *speeds, const gl_layout *layout,
                            uint32_t users) {
    users = GL_MIN(users, speeds->most_users(speeds->model, layout));
    return 1 / (users * speeds->decode(speeds->model, layout, users)) +
           PROMPT_TOKENS / speeds->prefill(speeds->model, layout);
}

bool gl_keeps_up(const gl_layout_speeds *speeds, const gl_layout *a, const gl_layout *b,
                 double ratio) {
    uint32_t most = speeds->most_users(speeds->model, b);
    for (uint32_t users = 1; users < 2 * most; users *= 2)
        if (token_seconds(speeds, a, users) > ratio * token_seconds(speeds, b, users))
            return false;
    return true;
}
