/* chart_timeline.c: what the stages did, from left to right in time. */
#include <math.h>

#include "base/memory.h"
#include "launch/bench/report/charts.h"

enum { ABOVE_ROWS = 32, BELOW_ROWS = 54, LEFT = 84, RIGHT = GL_CHART_WIDTH - 84, ROW_GAP = 3 };
enum { NUMBER_WIDTH = 18 };
enum { OVERVIEW_PARTS = 198, MOST_WORKER_ROWS = 8, LEAST_STEPS = 20, MOST_STEPS = 64 };

static const char *const COLOURS[GL_ACTIVITIES] = {
    [GL_COMPUTING] = "#2563d9",      [GL_COMMUNICATING] = "#e07b16",
    [GL_AWAITING_TABLE] = "#c2378b", [GL_AWAITING_LANES] = "#f3d384",
    [GL_IDLE] = "#e9ecf1",
};
static const char *const DECODE_COLOUR = "#6b9bf0";

static double row_height(uint32_t rows) {
    return rows <= 4 ? 28 : rows <= 8 ? 22 : 14;
}

static double height_of(uint32_t rows) {
    return ABOVE_ROWS + rows * (row_height(rows) + ROW_GAP) + BELOW_ROWS;
}

static gl_box row_box(uint32_t row, uint32_t rows, double top) {
    return (gl_box){LEFT, top + ABOVE_ROWS + row * (row_height(rows) + ROW_GAP), RIGHT - LEFT,
                    row_height(rows)};
}

static double baseline(gl_box row) {
    return row.y + row.height / 2 + 4;
}

static void draw_time_axis(FILE *to, gl_interval time, double y) {
    bool brief = time.to < 2;
    double scale = brief ? 1e3 : 1, ticks[GL_MOST_TICKS];
    gl_axis axis = {scale * time.from, scale * time.to, LEFT, RIGHT, false};
    for (unsigned i = 0, count = gl_axis_ticks(axis, ticks); i < count; i++) {
        double x = gl_axis_place(axis, ticks[i]);
        gl_svg_line(to, x, y, x, y + 4, "#9aa2af");
        gl_svg_text(to, x, y + 17, GL_TEXT_CENTRED, "%.9g %s", ticks[i], brief ? "ms" : "s");
    }
}

static void draw_keys(FILE *to, double y, bool by_step) {
    double x = gl_svg_key(to, LEFT, y, COLOURS[GL_COMPUTING],
                          by_step ? "compute, with prompts" : "compute");
    if (by_step)
        x = gl_svg_key(to, x, y, DECODE_COLOUR, "decode only");
    for (gl_activity activity = GL_COMPUTING + 1; activity < GL_ACTIVITIES; activity++)
        x = gl_svg_key(to, x, y, COLOURS[activity], GL_ACTIVITY_NAMES[activity].title);
}

/* Each layer is painted down to the floor, and the next covers its lower part. */
static void draw_stack(FILE *to, const gl_time_shares *shares, gl_box row) {
    gl_svg_rect(to, row, COLOURS[GL_IDLE], NULL);
    for (int layer = GL_IDLE - 1; layer >= 0; layer--) {
        fprintf(to, "<path fill=\"%s\" d=\"M%.0f %.1f", COLOURS[layer], row.x, row.y + row.height);
        for (uint32_t part = 0; part < OVERVIEW_PARTS; part++) {
            double share = 0;
            for (int below = 0; below <= layer; below++)
                share += shares[part].of[below];
            fprintf(to, "V%.1fh%g", row.y + row.height * (1 - fmin(share, 1)),
                    row.width / OVERVIEW_PARTS);
        }
        fprintf(to, "V%.1fz\"/>\n", row.y + row.height);
    }
}

double gl_overview_height(const gl_case_result *result) {
    return height_of(result->recording.grid.stages);
}

void gl_draw_overview(FILE *to, const gl_case_result *result, double top) {
    const gl_recording *recording = &result->recording;
    const gl_window *whole = &result->warm.whole;
    gl_svg_text(to, 8, top + 20, GL_TEXT_HEADING, "%s",
                recording->steps_lost ? "The run's last steps" : "The whole run");
    if (!whole->stages)
        return;
    gl_interval time = gl_recorded_part(recording, whole->time);
    for (uint32_t stage = 0; stage < recording->grid.stages; stage++) {
        gl_box row = row_box(stage, recording->grid.stages, top);
        gl_time_shares shares[OVERVIEW_PARTS];
        gl_stage_shares(recording, stage, time, shares, OVERVIEW_PARTS);
        draw_stack(to, shares, row);
        gl_svg_text(to, LEFT - 8, baseline(row), GL_TEXT_RIGHT, "stage %u", stage);
        gl_svg_text(to, RIGHT + 8, baseline(row), GL_TEXT_LEFT, "%.0f%% busy",
                    100 * (1 - whole->stages[stage].of[GL_IDLE]));
    }
    double bottom = row_box(recording->grid.stages, recording->grid.stages, top).y;
    draw_time_axis(to, time, bottom);
    draw_keys(to, bottom + 40, false);
}

static double end_of(const gl_step_time *step) {
    return step->began + step->table + step->receive + step->compute + step->exchange + step->send;
}

static gl_interval choose_close_up(const gl_case_result *result) {
    const gl_recording *recording = &result->recording;
    const gl_worker_record *first = &recording->workers[0];
    const gl_worker_record *last = &recording->workers[gl_grid_workers(recording->grid) - 1];
    gl_interval telling = gl_telling_window(&result->warm)->time;
    size_t wanted = GL_MIN(GL_MAX(5 * recording->grid.stages, LEAST_STEPS), MOST_STEPS), middle = 0;
    while (middle < first->count && first->steps[middle].began < (telling.from + telling.to) / 2)
        middle++;
    size_t end = GL_MIN(GL_MAX(middle + wanted / 2, wanted), first->count);
    return (gl_interval){first->steps[end - GL_MIN(wanted, end)].began,
                         end < first->count ? first->steps[end].began
                                            : end_of(&last->steps[end - 1])};
}

static uint32_t busiest_worker(const gl_recording *recording, uint32_t first_rank, uint32_t count,
                               size_t step) {
    uint32_t busiest = first_rank;
    for (uint32_t rank = first_rank + 1; rank < first_rank + count; rank++)
        if (recording->workers[rank].steps[step].compute >
            recording->workers[busiest].steps[step].compute)
            busiest = rank;
    return busiest;
}

/* A step's times do not say which of its rows were drafts, so very short prompts pass for them. */
static bool only_decodes(const gl_recording *recording, const gl_step_time *step) {
    return step->tokens <= step->sequences * (recording->drafts.drafted ? 1 + GL_MAX_DRAFTS : 1);
}

/* The number lets the eye follow a step down the pipeline. */
static void draw_compute(FILE *to, gl_box box, bool decodes, uint64_t number, const char *tip) {
    double gap = fmin(0.8, box.width / 4);
    box.x += gap;
    box.width -= gap;
    gl_svg_rect(to, box, decodes ? DECODE_COLOUR : COLOURS[GL_COMPUTING], tip);
    if (box.width > NUMBER_WIDTH)
        gl_svg_text(to, box.x + box.width / 2, baseline(box), GL_TEXT_ON_COLOUR, "%u",
                    (unsigned)(number % 100));
}

/* The row stands for `workers` of one stage, and shows the busiest in each step. */
static void draw_steps(FILE *to, const gl_recording *recording, uint32_t first_rank,
                       uint32_t workers, gl_interval time, gl_box row) {
    gl_axis axis = {time.from, time.to, row.x, row.x + row.width, false};
    gl_svg_rect(to, row, COLOURS[GL_IDLE], NULL);
    for (size_t i = 0; i < recording->workers[first_rank].count; i++) {
        uint32_t rank = busiest_worker(recording, first_rank, workers, i);
        const gl_step_time *step = &recording->workers[rank].steps[i];
        if (end_of(step) < time.from || step->began > time.to)
            continue;
        gl_segment segments[GL_STEP_SEGMENTS];
        uint32_t count = gl_step_segments(recording, rank, i, segments);
        for (const gl_segment *segment = segments; segment < segments + count; segment++) {
            double left = gl_axis_place(axis, fmax(segment->time.from, time.from));
            double right = gl_axis_place(axis, fmin(segment->time.to, time.to));
            if (right - left < 0.1)
                continue;
            char tip[96];
            snprintf(tip, sizeof tip, "step %zu, %u tokens: %s, %.3f ms",
                     (size_t)recording->steps_lost + i, step->tokens,
                     GL_ACTIVITY_NAMES[segment->activity].title,
                     1e3 * (segment->time.to - segment->time.from));
            gl_box box = {left, row.y, right - left, row.height};
            if (segment->activity == GL_COMPUTING)
                draw_compute(to, box, only_decodes(recording, step), recording->steps_lost + i,
                             tip);
            else
                gl_svg_rect(to, box, COLOURS[segment->activity], tip);
        }
    }
}

/* A large grid has one row for each stage. */
static uint32_t lanes_shown(const gl_recording *recording) {
    return recording->grid.stages * recording->grid.lanes <= MOST_WORKER_ROWS
               ? recording->grid.lanes
               : 1;
}

double gl_close_up_height(const gl_case_result *result) {
    return height_of(result->recording.grid.stages * lanes_shown(&result->recording));
}

void gl_draw_close_up(FILE *to, const gl_case_result *result, double top) {
    const gl_recording *recording = &result->recording;
    uint32_t lanes = lanes_shown(recording), rows = recording->grid.stages * lanes;
    gl_svg_text(to, 8, top + 20, GL_TEXT_HEADING, "Step by step: %s, %s",
                gl_grid_label(recording->grid).text, gl_load_label(&result->shape).text);
    if (recording->workers[0].count == 0)
        return;
    gl_interval time = choose_close_up(result);
    if (time.to <= time.from)
        return;
    for (uint32_t i = 0; i < rows; i++) {
        gl_box row = row_box(i, rows, top);
        uint32_t workers = gl_stage_workers(recording->grid) / lanes;
        draw_steps(to, recording, i * workers, workers, time, row);
        if (i % lanes == 0)
            gl_svg_text(to, LEFT - 8, baseline(row), GL_TEXT_RIGHT, "stage %u", i / lanes);
        if (lanes > 1)
            gl_svg_text(to, RIGHT + 8, baseline(row), GL_TEXT_LEFT, "lane %u", i % lanes);
        else if (recording->grid.lanes > 1)
            gl_svg_text(to, RIGHT + 8, baseline(row), GL_TEXT_LEFT, "busiest lane");
    }
    double bottom = row_box(rows, rows, top).y;
    draw_time_axis(to, time, bottom);
    draw_keys(to, bottom + 40, true);
}
