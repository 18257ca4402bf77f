/* steps.h: the rows of a step and where they stand, for the cases that take a gl_batch. */
#ifndef GL_TESTS_KERNELS_STEPS_H
#define GL_TESTS_KERNELS_STEPS_H
#include "tests/kernels/cases.h"

enum { EARLIER_ROWS = 200 }; /* the most that next_earlier puts in a piece */

/* A step as the host sees it. A decode step has spans here too, one for each row that is real. */
typedef struct {
    uint32_t rows, context, span_count, page_count, table_size, slot_count;
    uint32_t room;      /* the rows to allocate, which are the same in both rounds of a replay */
    uint32_t span_rows; /* unless 0, short spans go as a decode step with drafts, and this hint */
    bool decode;
    bool ordered; /* a row needs the one before, so only spans may bring several of a sequence */
    gl_span *spans;
    int32_t *positions, *page_starts, *state_slots, *pages;
} layout;

/* A prefill step if there are spans, which repeat until there are `rows` rows. Otherwise a decode
 * step, whose first row has `context` keys and whose others have fewer or are padding. Pages and
 * state slots are scattered. Without `history`, only the pages that the step's own rows fall in
 * exist. */
layout plan_step(trial *, uint32_t rows, uint32_t context, const case_span *spans, bool history);
/* The tokens that come before a step's. They fill pages and state through the operations, since
 * the order of those is the back end's own. */
layout plan_earlier(trial *, const layout *step);
/* The decode step that comes next, which shows what state a step left. It has no pages. */
layout plan_later(trial *, const layout *step);

gl_batch upload_batch(trial *, const layout *);
/* A split trial runs every other piece of a prefill step as a decode step, where that is valid. */
gl_batch batch_piece(trial *, const layout *, gl_batch, trial_piece);
/* As trial_next, for an earlier step: never a graph, and cut differently in a split trial. */
bool next_earlier(const trial *, const layout *earlier, trial_piece *);

/* Host values with `room` rows, of which the padding rows are NaN. */
void *random_rows(trial *, const layout *, gl_dtype, size_t width, float bound);

#endif
