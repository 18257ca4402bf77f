/* The choice has two steps. Fixed preferences, which need no knowledge of the hardware, give the
 * plain layout. Where speeds can be predicted, another then takes its place: the one with the most
 * throughput at the speed that each user is to get, or, if none is stated, one that is clearly
 * faster at full load and loses far less at lighter ones. */
#include "parallel/planner/choice.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "parallel/planner/grids.h"
#include "parallel/planner/rating.h"

/* A smaller gain is within the error of a prediction. */
static const double CLEAR_GAIN = 0.1;
/* Most clusters are seldom full, so a loss at a lighter load weighs this many times a gain. */
static const double LOSS_WEIGHT = 4;

typedef struct {
    gl_layout layout;
    uint64_t kv_tokens; /* that it has room for */
    bool spans_hosts;   /* one of its stages does */
    gl_layout_rating rating;
} candidate;

typedef struct {
    candidate *items;
    size_t count;
} candidate_list;

static bool has_group_across_hosts(const gl_layout_request *request, uint32_t group) {
    for (uint32_t rank = 0; rank < request->worker_count; rank++)
        if (request->workers[rank].host != request->workers[rank - rank % group].host)
            return true;
    return false;
}

/* A lane's workers exchange rows several times in each layer, so only the user may put them on
 * several hosts. */
static void add_candidates(const gl_layout_request *request, uint32_t tp_size,
                           candidate_list *list) {
    uint32_t workers = request->worker_count;
    if (!request->tp_size && has_group_across_hosts(request, tp_size))
        return;
    for (uint32_t stages = 1; stages <= GL_MIN(workers, request->model.layers); stages++) {
        gl_grid grid = {stages, workers / stages / tp_size, tp_size};
        if (!gl_allows_grid(request, grid))
            continue;
        candidate next = {.layout = gl_place_on_grid(request, grid),
                          .spans_hosts = !request->model.speech &&
                                         has_group_across_hosts(request, gl_stage_workers(grid))};
        next.kv_tokens = gl_layout_kv_tokens(&next.layout, 1, request->state_slots);
        list->items = gl_make_room(list->items, list->count, sizeof next);
        list->items[list->count++] = next;
    }
}

static void free_candidates(candidate_list *list) {
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i].layout.shares);
    free(list->items);
}

/* Returns why `a` is preferred to `b`, or NULL if it is not. */
static const char *prefer(const gl_layout_request *request, const candidate *a,
                          const candidate *b) {
    const gl_layout *x = &a->layout, *y = &b->layout;
    uint64_t ample = request->ample_kv_tokens;
    if (!x->fits || !y->fits)
        return x->lack < y->lack ? "no other grid fits" : NULL;
    if (x->tp_size != y->tp_size)
        return x->tp_size < y->tp_size ? "it fits with the least tensor parallelism" : NULL;
    if (x->tables != y->tables)
        return gl_table_place_order(x->tables) < gl_table_place_order(y->tables)
                   ? "it has room for the tables in a better place"
                   : NULL;
    if (a->spans_hosts != b->spans_hosts)
        return b->spans_hosts ? "it keeps each stage on one host" : NULL;
    if (GL_MIN(a->kv_tokens, ample) != GL_MIN(b->kv_tokens, ample))
        return a->kv_tokens > b->kv_tokens ? "it leaves the most room for the KV cache" : NULL;
    if (request->gpus)
        return x->stages < y->stages ? "GPUs take few stages, since all lanes work on every step"
                                     : NULL;
    return x->stages > y->stages ? "CPUs take many stages, since lanes repeat weights" : NULL;
}

static const candidate *most_preferred(const gl_layout_request *request, const candidate_list *list,
                                       const candidate *except) {
    const candidate *best = NULL;
    for (const candidate *next = list->items; next < list->items + list->count; next++)
        if (next != except && (!best || prefer(request, next, best)))
            best = next;
    return best;
}

/* Unless `all` are wanted, it stops at the least tensor parallelism that fits. */
static candidate_list list_candidates(const gl_layout_request *request, bool all) {
    candidate_list list = {0};
    for (uint32_t tp_size = 1; tp_size <= GL_MAX_TP_SIZE; tp_size++) {
        add_candidates(request, tp_size, &list);
        if (!all && list.count > 0 && most_preferred(request, &list, NULL)->layout.fits)
            break;
    }
    return list;
}

bool gl_layout_find_fit(const gl_layout_request *request, gl_layout *out) {
    candidate_list list = list_candidates(request, false);
    *out = list.count ? most_preferred(request, &list, NULL)->layout : (gl_layout){0};
    out->shares = NULL;
    free_candidates(&list);
    return out->fits;
}

/* Returns whether `a` has more throughput than `b`, or else comes nearer to the stated speed. */
static bool is_faster(const gl_layout_rating *a, const gl_layout_rating *b) {
    return a->users || b->users ? gl_rated_throughput(a) > gl_rated_throughput(b)
                                : a->lone_speed > b->lone_speed;
}

static bool may_replace(const gl_layout_request *request, const candidate *next,
                        const candidate *plain) {
    if (!next->layout.fits ||
        gl_table_place_order(next->layout.tables) > gl_table_place_order(plain->layout.tables))
        return false;
    if (request->speeds.user_speed > 0)
        return true;
    double gain = gl_rated_throughput(&next->rating) / gl_rated_throughput(&plain->rating) - 1;
    return next->kv_tokens >= GL_MIN(plain->kv_tokens, request->longest_tokens) &&
           gain >= CLEAR_GAIN &&
           gl_keeps_up(&request->speeds, &next->layout, &plain->layout, 1 + gain / LOSS_WEIGHT);
}

static const candidate *fastest(const gl_layout_request *request, const candidate_list *list,
                                const candidate *plain) {
    const candidate *best = plain;
    for (const candidate *next = list->items; next < list->items + list->count; next++)
        if (is_faster(&next->rating, &best->rating) && may_replace(request, next, plain))
            best = next;
    return best;
}

/* Lists the chosen layout's rating, and then the best of the others that fit. */
static void list_ratings(const candidate_list *list, const candidate *chosen, gl_layout *out) {
    out->ratings[out->rating_count++] = chosen->rating;
    for (const candidate *next = list->items; next < list->items + list->count; next++) {
        if (next == chosen || !next->layout.fits)
            continue;
        uint32_t at = out->rating_count;
        out->rating_count = GL_MIN(at + 1, GL_MOST_RATINGS);
        for (; at > 1 && is_faster(&next->rating, &out->ratings[at - 1]); at--)
            if (at < GL_MOST_RATINGS)
                out->ratings[at] = out->ratings[at - 1];
        if (at < GL_MOST_RATINGS)
            out->ratings[at] = next->rating;
    }
}

static void explain_speed(const gl_layout_request *request, gl_layout *out) {
    const gl_layout_rating *own = &out->ratings[0];
    if (own->users == 0)
        snprintf(out->why, sizeof out->why,
                 "no layout is predicted to reach %g tokens/s a user, and it comes nearest, with "
                 "%.1f for a lone user (%s)",
                 request->speeds.user_speed, own->lone_speed, request->speeds.basis);
    else
        snprintf(out->why, sizeof out->why,
                 "it has the most predicted throughput at %g tokens/s a user: %.0f tokens/s a "
                 "worker, with up to %u user%s at once (%s)",
                 request->speeds.user_speed, gl_rated_throughput(own), own->users,
                 own->users == 1 ? "" : "s", request->speeds.basis);
}

static void explain(const gl_layout_request *request, const candidate_list *list,
                    const candidate *plain, const candidate *chosen, gl_layout *out) {
    const candidate *second = most_preferred(request, list, plain);
    if (request->speeds.user_speed > 0)
        explain_speed(request, out);
    else if (chosen != plain)
        snprintf(out->why, sizeof out->why,
                 "it is predicted to decode %.0f tokens/s a worker, against %.0f on %u x %u x %u, "
                 "and to lose little or nothing at lighter loads (%s)",
                 gl_rated_throughput(&chosen->rating), gl_rated_throughput(&plain->rating),
                 plain->layout.stages, plain->layout.lanes, plain->layout.tp_size,
                 request->speeds.basis);
    else
        snprintf(out->why, sizeof out->why, "%s%s",
                 second ? prefer(request, plain, second) : "no other grid is possible as asked",
                 out->rating_count > 1 ? "; no other is predicted to gain clearly more at full "
                                         "load than it loses at lighter ones"
                                       : "");
}

gl_layout gl_layout_choose(const gl_layout_request *request) {
    bool predicts = request->speeds.model != NULL;
    candidate_list list = list_candidates(request, predicts);
    const candidate *plain = most_preferred(request, &list, NULL), *chosen = plain;
    predicts &= plain->layout.fits;
    for (size_t i = 0; predicts && i < list.count; i++)
        if (list.items[i].layout.fits)
            list.items[i].rating = gl_rate_layout(&request->speeds, &list.items[i].layout);
    if (predicts)
        chosen = fastest(request, &list, plain);
    gl_layout layout = chosen->layout;
    layout.shares = gl_duplicate(layout.shares, request->worker_count, sizeof *layout.shares);
    if (predicts)
        list_ratings(&list, chosen, &layout);
    if (layout.fits)
        explain(request, &list, plain, chosen, &layout);
    free_candidates(&list);
    return layout;
}
