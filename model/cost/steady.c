#include "model/cost/steady.h"

#include <math.h>

#include "base/memory.h"
#include "model/cost/constants.h"

/* The sequences are dealt out to the lanes, and a lane's to as many steps as there are stages. A
 * sequence gets its tokens each time round: after its own step has passed all stages, and after the
 * slowest stage has run every step. */
gl_steady_estimate gl_estimate_steady(const gl_timed_grid *grid, gl_steady_load load) {
    uint32_t stages = grid->grid.stages, layers = grid->costs->info->layers;
    uint32_t lanes = GL_MIN(load.sequences, grid->grid.lanes);
    uint32_t of_lane = GL_CEIL_DIV(load.sequences, lanes), steps = GL_MIN(of_lane, stages);
    uint32_t each = 1 + load.drafts;
    gl_span_shape span = {GL_CEIL_DIV(of_lane, steps), each,
                          load.context - GL_MIN(each, load.context), each};
    uint32_t rows = span.sequences * each;
    gl_lane_shape lane = {.spans = &span, .span_count = 1};
    for (uint32_t pass = 0; pass < load.drafts; pass++)
        lane.chains[pass] = span.sequences;
    gl_stage_step step = {.lanes = &lane, .shapes = 1, .copies = lanes};

    gl_steady_estimate estimate = {0};
    double *parts = estimate.step.parts;
    double slowest = GL_SPAN_SECONDS * rows * lanes;
    if (!grid->rates->device.gpu || !gl_steps_can_overlap(grid->costs->info, grid->grid))
        parts[GL_TIME_HOST] = slowest + 2 * GL_MESSAGE_SECONDS;
    for (; step.stage < stages; step.stage++) {
        step.first_layer = step.end_layer;
        step.end_layer = load.split ? step.first_layer + load.split[step.stage]
                                    : (uint32_t)gl_part_start(layers, stages, step.stage + 1);
        gl_step_times times;
        gl_time_stage(grid, &step, &times);
        times.parts[GL_TIME_TABLES] =
            gl_table_seconds(grid, step.first_layer, step.end_layer, rows);
        if (step.stage > 0)
            times.parts[GL_TIME_HAND_OVER] =
                gl_cost_of_hand_over(grid, (gl_grid_place){.stage = step.stage - 1}, rows).seconds;
        slowest = fmax(slowest, times.seconds + times.parts[GL_TIME_HAND_OVER]);
        for (gl_time_part part = 0; part < GL_TIME_PARTS; part++)
            parts[part] += times.parts[part];
    }
    for (gl_time_part part = 0; part < GL_TIME_PARTS; part++)
        estimate.step.seconds += parts[part];
    estimate.user_tokens_per_second =
        (1 + load.drafts * load.acceptance) / fmax(estimate.step.seconds, steps * slowest);
    estimate.tokens_per_second = load.sequences * estimate.user_tokens_per_second;
    return estimate;
}

uint32_t gl_most_sequences_at(const gl_timed_grid *grid, gl_steady_load load,
                              double user_tokens_per_second) {
    uint32_t fast = 0, most = load.sequences;
    while (fast < most) {
        load.sequences = most - (most - fast) / 2;
        if (gl_estimate_steady(grid, load).user_tokens_per_second >= user_tokens_per_second)
            fast = load.sequences;
        else
            most = load.sequences - 1;
    }
    return fast;
}
