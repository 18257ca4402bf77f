/* pacing.h: how much a step should take on. A pipeline goes at the pace of its slowest step, and a
 * step at that of its slowest lane, so steps and lanes are made even in cost.
 * The unit of cost is one token's matrix products. */
#ifndef GL_COORDINATOR_SCHEDULER_PACING_H
#define GL_COORDINATOR_SCHEDULER_PACING_H
#include "model/cost/costs.h"

/* What attention adds to a token's cost. With all zeros, every token costs 1. */
typedef struct {
    double key, read;   /* for each key that a token attends to: in a chunk, and when decoding */
    uint32_t most_keys; /* 0 is no limit */
} gl_attention_weights;

gl_attention_weights gl_weigh_attention(const gl_model_costs *costs, bool gpus);
double gl_decode_cost(const gl_attention_weights *weights, uint32_t position);
double gl_chunk_cost(const gl_attention_weights *weights, uint32_t first, uint32_t tokens);
/* Returns the most tokens from `first` on, from 1 to `most`, that cost no more than `cost`. */
uint32_t gl_chunk_within(const gl_attention_weights *weights, uint32_t first, uint32_t most,
                         double cost);

/* The work that is waiting, summed over all lanes. */
typedef struct {
    uint32_t stages, lanes, max_batch_tokens;
    uint32_t decoding;     /* sequences, in this step or not */
    double decode_cost;    /* of those in this step */
    double backlog_tokens; /* of prompts, not yet in any step */
    double backlog_cost;
    double fullest_cost; /* the most that one lane has of prompts, counting those in flight */
    double median_cost;  /* that more than half of the lanes have in their backlog */
} gl_demand;

/* Returns the most that more than half of the costs reach. It sorts them. */
double gl_median_cost(double *costs, uint32_t count);
/* Returns the cost up to which each lane fills this step with prompts. *pace is the prompts' part
 * of it, which the caller keeps from step to step. */
double gl_step_level(const gl_demand *demand, double *pace);
/* Returns whether to plan a step beyond one a stage. Such a step keeps the first stage from waiting
 * for the last, but would delay any sequence that is decoding. */
bool gl_wants_spare_step(const gl_demand *demand);

#endif
