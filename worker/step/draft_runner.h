/* draft_runner.h: on the last stage, runs the draft layer after a step's sampling. It keeps that
 * layer's cache level with the trunk's, and guesses the next tokens of the spans that ask for some.
 * The host sees no token in between, so all of it can be recorded as graphs. */
#ifndef GL_WORKER_STEP_DRAFT_RUNNER_H
#define GL_WORKER_STEP_DRAFT_RUNNER_H
#include "worker/step/step_input.h"

/* These arrays are uploaded. The host's buffer and the device's have the same layout. */
typedef struct {
    int32_t *page_starts, *state_slots; /* of each chain */
    gl_sampling *sampling;
    gl_draft_source *links; /* [GL_MAX_DRAFTS, most_chains] */
    gl_draft_source *rows;  /* for each row of the step */
} gl_draft_inputs;

/* These are the device's own, and are the outputs of accept_drafts. */
typedef struct {
    int32_t *followed, *tokens, *positions;
} gl_draft_rows;

/* A chain is the guesses for one span. Pass j of the draft layer has a row for each chain, which
 * makes its guess j. Longer chains come first, so that a pass can leave out those that have
 * ended. */
typedef struct {
    const gl_worker_context *ctx;
    const void *weights; /* the family's stage */
    uint32_t most_chains;
    bool padded; /* every pass of every lane has the rows of one bucket, and they replay */
    bool traced; /* GRAMLINE_TRACE_DRAFTS is set */
    gl_draft_inputs host, device;
    gl_draft_rows step_rows, chain_rows;    /* the second are [GL_MAX_DRAFTS, most_chains] */
    float *x;                               /* the chains' residual stream */
    gl_sample *guesses, *pinned_guesses;    /* [GL_MAX_DRAFTS, most_chains] */
    gl_graph *(*graphs)[1 + GL_MAX_DRAFTS]; /* by rows and passes */
    int32_t *drafts;                        /* these two are for the result */
    float *logprobs;

    /* Of the latest step. */
    uint32_t passes, lane_rows[GL_MAX_DRAFTS][GL_MAX_LANES];
    uint32_t starts;  /* chains whose first row gl_draft_runner_follow finds, padding included */
    uint32_t *chains; /* of each span that has one */
} gl_draft_runner;

/* Free it even after a failure. */
gl_status gl_draft_runner_init(gl_draft_runner *runner, const gl_worker_context *ctx,
                               const void *weights, gl_error *err);
void gl_draft_runner_free(gl_draft_runner *runner);

/* A step makes these four calls in order. The first queues the upload of the runner's inputs. */
void gl_draft_runner_upload(gl_draft_runner *runner, const gl_step_message *step,
                            const gl_step_input *input);
/* After the trunk's `pass` and its `samples`, finds where each chain starts and fills the draft
 * layer's cache. It overwrites the pass's x. It belongs in the trunk's graph, since in a padded
 * step its work depends on the step's shape alone. */
void gl_draft_runner_follow(const gl_draft_runner *runner, const gl_pass *pass,
                            const gl_sample *samples);
/* Queues the chains, if any lane has some. `pass` gives the links and caches. The chains have
 * graphs of their own, so that their shapes do not multiply the trunk's far larger graphs. */
void gl_draft_runner_guess(gl_draft_runner *runner, const gl_pass *pass,
                           const gl_step_input *input);
/* Adds the guesses to `result`, once the queued work has run. */
void gl_draft_runner_collect(const gl_draft_runner *runner, const gl_lane_message *lane,
                             gl_step_result *result);

#endif
