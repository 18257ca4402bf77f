#include "parallel/planner/layout.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

enum { MOST_SUGGESTED_WORKERS = 256, USUAL_GPUS_PER_HOST = 8 };
static const double GIB = 1 << 30;

gl_grid_name gl_name_grid(gl_grid grid) {
    gl_grid_name name;
    if (grid.tp_size > 1)
        snprintf(name.text, sizeof name.text, "%u x %u x %u (stages x lanes x tensor parallel)",
                 grid.stages, grid.lanes, grid.tp_size);
    else
        snprintf(name.text, sizeof name.text, "%u x %u (stages x lanes)", grid.stages, grid.lanes);
    return name;
}

/* Returns the layout that a request would get, without its shares. */
static gl_layout outcome(const gl_layout_request *request) {
    gl_layout layout = gl_layout_choose(request);
    free(layout.shares);
    layout.shares = NULL;
    return layout;
}

/* Tries more and more workers like the present ones: GPUs in usual hosts, or CPUs on new ones. */
static bool suggest_workers(gl_layout_request request, const char *flags,
                            gl_layout_verdict *verdict) {
    assert(request.worker_count > 0);
    uint32_t per_host = 0;
    for (uint32_t rank = 0; rank < request.worker_count; rank++)
        per_host += request.workers[rank].host == request.workers[0].host;
    per_host = request.gpus ? GL_MAX(per_host, USUAL_GPUS_PER_HOST) : 1;
    gl_layout_worker more[MOST_SUGGESTED_WORKERS];
    for (uint32_t rank = 0; rank < MOST_SUGGESTED_WORKERS; rank++) {
        more[rank] = request.workers[rank % request.worker_count];
        more[rank].host = rank / per_host;
    }
    uint32_t fewest = request.gpus ? 1 : 2; /* fewer GPUs may divide into a better grid */
    request.workers = more;
    request.stages = 0;
    request.split = NULL;
    for (uint32_t count = fewest; count <= MOST_SUGGESTED_WORKERS; count++) {
        if (count % GL_MAX(request.tp_size, 1))
            continue;
        request.worker_count = count;
        gl_layout layout = outcome(&request);
        if (!layout.fits)
            continue;
        snprintf(verdict->advice, sizeof verdict->advice,
                 "it would fit on %u such %s%s, with --workers %u --stages %u%s", count,
                 request.gpus ? "GPU" : "host", count == 1 ? "" : "s", count, layout.stages, flags);
        return true;
    }
    return false;
}

static void suggest(const gl_layout_request *request, const gl_layout *miss,
                    gl_layout_verdict *verdict) {
    char *advice = verdict->advice;
    size_t size = sizeof verdict->advice;
    gl_layout_request any_place = *request, any_grid = *request, small_cache = *request;
    any_place.tables = GL_TABLES_AUTO;
    any_grid.stages = 0;
    any_grid.split = NULL;
    /* Free memory varies a little from one start to the next. */
    small_cache.kv_tokens = gl_layout_kv_tokens(miss, 1, request->state_slots) * 9 / 10 / 64 * 64;
    gl_layout moved = outcome(&any_place), reshaped = outcome(&any_grid);
    if (moved.fits)
        snprintf(advice, size, "it would fit with --tables %s", gl_table_place_name(moved.tables));
    else if (reshaped.fits)
        snprintf(advice, size, "it would fit with --stages %u%s", reshaped.stages,
                 request->split ? " and no --split" : "");
    else if (small_cache.kv_tokens > 0 && outcome(&small_cache).fits)
        snprintf(advice, size, "it would fit with --kv-tokens %" PRIu64, small_cache.kv_tokens);
    else if (!suggest_workers(*request, "", verdict) &&
             (request->tables == GL_TABLES_AUTO ||
              !suggest_workers(any_place, " --tables auto", verdict)))
        snprintf(advice, size,
                 "it would not fit on %d such workers either, unless a smaller "
                 "--max-batch-tokens shrinks their buffers enough",
                 MOST_SUGGESTED_WORKERS);
}

gl_layout_verdict gl_layout_explain(const gl_layout_request *request, const gl_layout *miss) {
    gl_layout_verdict verdict;
    gl_tightest tightest = gl_find_tightest(request, miss);
    snprintf(verdict.lack, sizeof verdict.lack,
             "with %s of %" PRIu64
             " %s, the %s of worker %u needs %.2f GiB of memory and has %.2f GiB free",
             request->model.speech ? "a whole clip" : "a KV cache", request->kv_tokens,
             request->model.speech ? "frames" : "tokens", tightest.is_host ? "host" : "GPU",
             tightest.rank, tightest.needed / GIB, tightest.available / GIB);
    suggest(request, miss, &verdict);
    return verdict;
}

gl_status gl_layout_plan(const gl_layout_request *request, gl_layout *out, gl_error *err) {
    *out = (gl_layout){0};
    GL_TRY(gl_layout_check_grid(request->worker_count, request->stages, request->tp_size,
                                request->model.layers, err));
    gl_layout best = gl_layout_choose(request);
    if (best.fits) {
        *out = best;
        return GL_OK;
    }
    gl_layout_verdict verdict = gl_layout_explain(request, &best);
    free(best.shares);
    return gl_fail(err, GL_RESOURCE_EXHAUSTED, "the model does not fit: %s; %s", verdict.lack,
                   verdict.advice);
}
