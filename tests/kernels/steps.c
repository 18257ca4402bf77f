#include "tests/kernels/steps.h"

enum { NO_PAGE = 0x3FFFFFF }; /* far outside any cache, or any pool of state */

static uint32_t pages_for(uint32_t tokens) {
    return GL_CEIL_DIV(tokens, GL_PAGE_TOKENS);
}

/* Zero marks a padding row. */
static uint32_t decode_context(trial *t, uint32_t row, uint32_t longest) {
    static const uint32_t edges[] = {1, 32, 33, 64, 65};
    if (t->decoy)
        return row % 3 == 1 ? 0 : 1 + trial_below(t, GL_CEIL_DIV(longest, 2));
    if (row == 0)
        return longest;
    if (row % 5 == 2)
        return 0;
    return row % 2 ? 1 + trial_below(t, longest) : GL_MIN(edges[row / 4 % 5], longest);
}

static void plan_spans(trial *t, uint32_t rows, const case_span *spans, layout *step) {
    step->decode = spans[0].rows == 0;
    step->spans = trial_host(t, rows + MAX_SPANS, sizeof *step->spans);
    for (; step->decode && step->rows < rows; step->rows++) {
        uint32_t context = decode_context(t, step->rows, step->context);
        if (context)
            step->spans[step->span_count++] = (gl_span){step->rows, 1, context - 1, 0};
        step->table_size += pages_for(step->context) + 1;
    }
    uint32_t given = 0;
    while (given < MAX_SPANS && spans[given].rows)
        given++;
    while (given && (step->span_count < given || step->rows < rows)) {
        const case_span *span = &spans[step->span_count % given];
        uint32_t end = span->first_position + span->rows;
        step->spans[step->span_count++] =
            (gl_span){step->rows, span->rows, span->first_position, 0};
        step->rows += span->rows;
        step->context = GL_MAX(step->context, end);
        step->table_size += pages_for(end) + 1;
    }
}

/* Every row starts as padding. */
static void allocate_rows(trial *t, layout *step, uint32_t room) {
    step->room = room;
    step->positions = trial_host(t, room, sizeof(int32_t));
    step->page_starts = trial_host(t, room, sizeof(int32_t));
    step->state_slots = trial_host(t, room, sizeof(int32_t));
    for (size_t r = 0; r < room; r++) {
        step->positions[r] = -1;
        step->state_slots[r] = NO_PAGE;
    }
}

static void place_span(layout *step, gl_span span, int32_t state_slot) {
    for (uint32_t i = 0; i < span.rows; i++) {
        step->positions[span.first_row + i] = (int32_t)(span.first_position + i);
        step->page_starts[span.first_row + i] = (int32_t)span.page_start;
        step->state_slots[span.first_row + i] = state_slot;
    }
}

layout plan_step(trial *t, uint32_t rows, uint32_t context, const case_span *spans, bool history) {
    layout step = {.context = context};
    plan_spans(t, rows, spans, &step);
    step.page_count = 1 + (history ? step.table_size : step.rows);
    step.slot_count = 1 + (step.decode ? step.rows : step.span_count);
    const int32_t *free_pages = trial_shuffled(t, step.page_count);
    const int32_t *free_slots = trial_shuffled(t, step.slot_count);
    allocate_rows(t, &step, step.rows);
    step.pages = trial_host(t, step.table_size, sizeof(int32_t));
    for (size_t i = 0; i < step.table_size; i++)
        step.pages[i] = NO_PAGE;
    uint32_t page_start = 0;
    for (gl_span *span = step.spans; span < step.spans + step.span_count; span++) {
        uint32_t end = pages_for(span->first_position + span->rows);
        span->page_start = page_start;
        for (uint32_t i = history ? 0 : span->first_position / GL_PAGE_TOKENS; i < end; i++)
            step.pages[page_start + i] = *free_pages++;
        place_span(&step, *span, *free_slots++);
        page_start += end + 1;
    }
    return step;
}

/* Returns a step of the same sequences, with no rows yet. */
static layout neighbour_of(trial *t, const layout *step, bool decode, uint32_t room) {
    layout other = *step;
    other.rows = other.span_count = 0;
    other.decode = decode;
    other.spans = trial_host(t, step->span_count, sizeof *other.spans);
    allocate_rows(t, &other, room);
    return other;
}

layout plan_earlier(trial *t, const layout *step) {
    uint32_t room = step->decode ? step->rows * step->context : 0;
    for (size_t i = 0; !step->decode && i < step->span_count; i++)
        room += step->spans[i].first_position;
    layout earlier = neighbour_of(t, step, false, room);
    earlier.ordered = true;
    for (const gl_span *span = step->spans; span < step->spans + step->span_count; span++) {
        gl_span before = {earlier.rows, span->first_position, 0, span->page_start};
        earlier.spans[earlier.span_count++] = before;
        earlier.rows += before.rows;
        place_span(&earlier, before, step->state_slots[span->first_row]);
    }
    return earlier;
}

layout plan_later(trial *t, const layout *step) {
    layout later = neighbour_of(t, step, true, step->slot_count);
    later.rows = later.room;
    for (const gl_span *span = step->spans; span < step->spans + step->span_count; span++) {
        gl_span next = {later.span_count, 1, span->first_position + span->rows, 0};
        later.spans[later.span_count++] = next;
        place_span(&later, next, step->state_slots[span->first_row]);
    }
    return later;
}

gl_batch upload_batch(trial *t, const layout *step) {
    gl_batch batch = {.rows = step->rows};
    batch.positions = trial_input(t, step->positions, step->room * sizeof(int32_t));
    batch.page_starts = trial_input(t, step->page_starts, step->room * sizeof(int32_t));
    batch.state_slots = trial_input(t, step->state_slots, step->room * sizeof(int32_t));
    batch.pages = trial_input(t, step->pages, step->table_size * sizeof(int32_t));
    return batch;
}

gl_batch batch_piece(trial *t, const layout *step, gl_batch batch, trial_piece piece) {
    batch.rows = piece.rows;
    batch.positions += piece.first;
    batch.page_starts += piece.first;
    batch.state_slots += piece.first;
    bool may_decode = step->ordered ? piece.rows == 1 : piece.number % 2 == 1;
    batch.span_rows = step->span_rows;
    if (step->decode || step->span_rows || (t->variant == TRIAL_SPLIT && may_decode))
        return batch;
    gl_span *spans = trial_host(t, step->span_count, sizeof *spans);
    for (const gl_span *span = step->spans; span < step->spans + step->span_count; span++) {
        uint32_t first = GL_MAX(span->first_row, piece.first);
        uint32_t end = GL_MIN(span->first_row + span->rows, piece.first + piece.rows);
        if (first < end)
            spans[batch.span_count++] =
                (gl_span){first - piece.first, end - first, (uint32_t)step->positions[first],
                          span->page_start};
    }
    batch.spans = spans;
    return batch;
}

bool next_earlier(const trial *t, const layout *earlier, trial_piece *piece) {
    uint32_t most = t->variant != TRIAL_SPLIT ? EARLIER_ROWS : piece->number < 3 ? 1 : 107;
    piece->number++;
    piece->first += piece->rows;
    piece->rows = GL_MIN(most, earlier->rows - piece->first);
    return piece->rows > 0;
}

void *random_rows(trial *t, const layout *step, gl_dtype dtype, size_t width, float bound) {
    size_t row_bytes = width * gl_dtype_size(dtype);
    char *rows = trial_random(t, dtype, step->room * width, bound);
    for (size_t r = 0; r < step->room; r++)
        if (step->positions[r] < 0)
            memset(rows + r * row_bytes, POISON, row_bytes);
    return rows;
}
