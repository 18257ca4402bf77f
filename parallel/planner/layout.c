#include "parallel/planner/layout.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "parallel/planner/grids.h"

enum { MOST_SUGGESTED_WORKERS = 256, USUAL_GPUS_PER_HOST = 8 };
/* From this many on, GPUs are tried a host at a time, which keeps a hopeless search short. */
enum { MANY_GPUS = 32 };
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

/* Returns the flags that turn what was asked into this grid. A 0 leaves a number to the planner. */
static gl_grid_name grid_flags(const gl_layout_request *asked, uint32_t stages, uint32_t tp_size) {
    char stages_flag[24] = "", tp_flag[32] = "";
    if (stages)
        snprintf(stages_flag, sizeof stages_flag, " --stages %u", stages);
    if (tp_size > 1 || asked->tp_size > 1)
        snprintf(tp_flag, sizeof tp_flag, " --tensor-parallel %u", tp_size);
    gl_grid_name flags;
    snprintf(flags.text, sizeof flags.text, "%s%s%s", stages_flag, tp_flag,
             asked->split_count ? " and no --split" : "");
    return flags;
}

static gl_layout_request with_any_grid(gl_layout_request request) {
    request.stages = request.tp_size = request.split_count = 0;
    return request;
}

/* Tries more and more workers like the present ones: GPUs in usual hosts, or CPUs on new ones. */
static bool suggest_workers(const gl_layout_request *asked, gl_table_place tables,
                            gl_layout_verdict *verdict) {
    gl_layout_request request = with_any_grid(*asked);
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
    request.tables = tables;
    for (uint32_t count = fewest; count <= MOST_SUGGESTED_WORKERS;
         count += request.gpus && count >= MANY_GPUS ? USUAL_GPUS_PER_HOST : 1) {
        request.worker_count = count;
        gl_layout fit;
        if (!gl_layout_find_fit(&request, &fit))
            continue;
        snprintf(verdict->advice, sizeof verdict->advice,
                 "it would fit on %u such %s%s, with --workers %u%s%s", count,
                 request.gpus ? "GPU" : "host", count == 1 ? "" : "s", count,
                 tables == asked->tables ? "" : " --tables auto",
                 grid_flags(asked, fit.stages, fit.tp_size).text);
        return true;
    }
    return false;
}

static void suggest_other_workers(const gl_layout_request *request, gl_layout_verdict *verdict) {
    if (!suggest_workers(request, request->tables, verdict) &&
        (request->tables == GL_TABLES_AUTO || !suggest_workers(request, GL_TABLES_AUTO, verdict)))
        snprintf(verdict->advice, sizeof verdict->advice,
                 "it would not fit on %d such workers either, unless a smaller "
                 "--max-batch-tokens shrinks their buffers enough",
                 MOST_SUGGESTED_WORKERS);
}

static void suggest(const gl_layout_request *request, const gl_layout *miss,
                    gl_layout_verdict *verdict) {
    char *advice = verdict->advice;
    size_t size = sizeof verdict->advice;
    gl_layout_request any_place = *request, any_grid = with_any_grid(*request),
                      small_cache = *request;
    any_place.tables = GL_TABLES_AUTO;
    /* Free memory varies a little from one start to the next. */
    small_cache.kv_tokens = gl_layout_kv_tokens(miss, 1, request->state_slots) * 9 / 10 / 64 * 64;
    gl_layout fit;
    if (gl_layout_find_fit(&any_place, &fit))
        snprintf(advice, size, "it would fit with --tables %s", gl_table_place_name(fit.tables));
    else if (gl_layout_find_fit(&any_grid, &fit))
        snprintf(advice, size, "it would fit with%s",
                 grid_flags(request, fit.stages, fit.tp_size).text);
    else if (small_cache.kv_tokens > 0 && gl_layout_find_fit(&small_cache, &fit))
        snprintf(advice, size, "it would fit with --kv-tokens %" PRIu64, small_cache.kv_tokens);
    else
        suggest_other_workers(request, verdict);
}

gl_status gl_layout_check_grid(const gl_layout_request *request, gl_error *err) {
    gl_error fault;
    if (gl_find_grid_fault(request, &fault) == GL_OK)
        return GL_OK;
    gl_layout_request nearest = gl_nearest_possible(request), any_grid = with_any_grid(nearest);
    gl_layout fit;
    gl_layout_verdict verdict;
    bool suits = !request->workers || gl_layout_find_fit(&nearest, &fit);
    if (suits || gl_layout_find_fit(&any_grid, &fit))
        snprintf(verdict.advice, sizeof verdict.advice, "start it with --workers %u%s",
                 nearest.worker_count,
                 grid_flags(request, suits ? nearest.stages : fit.stages,
                            suits ? nearest.tp_size : fit.tp_size)
                     .text);
    else
        suggest_other_workers(request, &verdict);
    return gl_fail(err, fault.status, "%s; %s", fault.message, verdict.advice);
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
    GL_TRY(gl_layout_check_grid(request, err));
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
