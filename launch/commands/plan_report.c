#include "launch/commands/plan_report.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>

#include "base/memory.h"
#include "kernels/ops.h"
#include "parallel/planner/rating.h"

/* These are the sizes of one copy of the model, as workers hold it. */
typedef struct {
    uint64_t tables, experts, other, all;
} model_bytes;

static model_bytes count_model(const gl_model_costs *costs) {
    model_bytes bytes = {.tables = costs->info->table_rows * costs->table_row_bytes,
                         .other = costs->embedding.bytes + costs->head.bytes};
    for (uint32_t i = 0; i < costs->info->layers; i++) {
        bytes.experts += costs->info->experts * costs->layers[i].expert.bytes;
        bytes.other += costs->layers[i].dense.bytes;
    }
    bytes.experts += costs->info->experts * costs->draft.expert.bytes;
    bytes.other += costs->draft.dense.bytes + costs->head_copy_bytes;
    bytes.all = bytes.tables + bytes.experts + bytes.other;
    return bytes;
}

static uint32_t worker_count(const gl_plan *plan) {
    return gl_grid_workers(gl_layout_grid(&plan->layout));
}

static gl_cache_size caches_of(const gl_plan *plan) {
    return plan->layout.fits ? gl_sizing_caches(plan->sizing, &plan->layout) : (gl_cache_size){0};
}

static uint64_t cache_bytes(const gl_layout_share *share, gl_cache_size caches) {
    return caches.kv_tokens * share->kv_bytes + caches.state_slots * share->state_bytes;
}

/* The tokens that this worker has room for. With no KV cache of its own, it takes the lane's. */
static uint64_t kv_capacity(const gl_layout_share *share, gl_cache_size caches) {
    gl_layout alone = {.stages = 1, .lanes = 1, .tp_size = 1, .shares = (gl_layout_share *)share};
    uint64_t tokens = gl_layout_kv_tokens(&alone, 1, caches.state_slots);
    return tokens == GL_ANY_NUMBER ? caches.kv_tokens : tokens / GL_PAGE_TOKENS * GL_PAGE_TOKENS;
}

static uint64_t experts_of(const gl_layout_share *share) {
    return (uint64_t)share->experts * (share->end_layer - share->first_layer);
}

static uint64_t fullest_host_bytes(const gl_plan *plan) {
    gl_cache_size caches = caches_of(plan);
    uint64_t most = 0, sum = 0;
    for (uint32_t rank = 0; rank < worker_count(plan); rank++) {
        const gl_layout_share *share = &plan->layout.shares[rank];
        sum = (rank % plan->machine->per_host ? sum : 0) + share->host_bytes;
        if (!plan->machine->gpus)
            sum += share->bytes + share->working_bytes + cache_bytes(share, caches);
        most = GL_MAX(most, sum);
    }
    return most;
}

static json_t *worker_json(const gl_plan *plan, uint32_t rank, gl_cache_size caches) {
    const gl_layout_share *share = &plan->layout.shares[rank];
    gl_grid_place place = gl_grid_place_of(gl_layout_grid(&plan->layout), rank);
    return json_pack("{sI sI sI sI s[II] sI sI sI sI sI sI sI sI sf}", "rank", (json_int_t)rank,
                     "stage", (json_int_t)place.stage, "lane", (json_int_t)place.lane, "tp_rank",
                     (json_int_t)place.tp_rank, "layers", (json_int_t)share->first_layer,
                     (json_int_t)share->end_layer, "experts", (json_int_t)experts_of(share),
                     "table_rows", (json_int_t)(share->end_table_row - share->first_table_row),
                     "bytes", (json_int_t)share->bytes, "working_bytes",
                     (json_int_t)share->working_bytes, "kv_bytes",
                     (json_int_t)(caches.kv_tokens * share->kv_bytes), "state_bytes",
                     (json_int_t)(caches.state_slots * share->state_bytes), "host_bytes",
                     (json_int_t)share->host_bytes, "kv_capacity",
                     (json_int_t)kv_capacity(share, caches), "time", share->time);
}

static json_t *rating_json(const gl_layout_rating *rating) {
    return json_pack("{sI sI sI sI sf sf sf sf}", "stages", (json_int_t)rating->grid.stages,
                     "lanes", (json_int_t)rating->grid.lanes, "tensor_parallel",
                     (json_int_t)rating->grid.tp_size, "users", (json_int_t)rating->users,
                     "user_speed", rating->user_speed, "throughput", gl_rated_throughput(rating),
                     "lone_speed", rating->lone_speed, "prefill", rating->prefill);
}

static json_t *prediction_json(const gl_plan *plan) {
    if (plan->layout.rating_count == 0)
        return json_null();
    json_t *layouts = json_array();
    for (uint32_t i = 0; i < plan->layout.rating_count; i++)
        json_array_append_new(layouts, rating_json(&plan->layout.ratings[i]));
    return json_pack("{ss sI sb so}", "basis", plan->speeds->basis, "context",
                     (json_int_t)plan->sizing->typical_context, "reached",
                     plan->layout.ratings[0].users > 0, "layouts", layouts);
}

void gl_plan_print_json(const gl_plan *plan) {
    const gl_layout *layout = &plan->layout;
    const gl_model_info *info = plan->sizing->costs->info;
    gl_cache_size caches = caches_of(plan);
    model_bytes bytes = count_model(plan->sizing->costs);
    json_t *workers = json_array();
    for (uint32_t rank = 0; rank < worker_count(plan); rank++)
        json_array_append_new(workers, worker_json(plan, rank, caches));
    json_t *model =
        json_pack("{ss sI sI sI sI}", "architecture", info->architecture, "bytes",
                  (json_int_t)bytes.all, "table_bytes", (json_int_t)bytes.tables, "expert_bytes",
                  (json_int_t)bytes.experts, "other_bytes", (json_int_t)bytes.other);
    gl_release_size release = gl_model_release_size(plan->sizing->model);
    json_object_set_new(model, "checkpoint",
                        json_pack("{sI sI sI sI}", "tensors", (json_int_t)release.tensors, "bytes",
                                  (json_int_t)release.bytes, "table_bytes",
                                  (json_int_t)release.table_bytes, "expert_bytes",
                                  (json_int_t)release.expert_bytes));
    json_t *all = json_pack(
        "{sb so ss sI sI sI ss? sI sI sI so}", "fits", layout->fits, "model", model, "device",
        plan->machine->gpus ? "cuda" : "cpu", "stages", (json_int_t)layout->stages, "lanes",
        (json_int_t)layout->lanes, "tensor_parallel", (json_int_t)layout->tp_size, "tables",
        info->table_rows ? gl_table_place_name(layout->tables) : NULL, "kv_tokens",
        (json_int_t)caches.kv_tokens, "state_slots", (json_int_t)caches.state_slots, "host_bytes",
        (json_int_t)fullest_host_bytes(plan), "workers", workers);
    if (layout->fits)
        json_object_update_new(
            all, json_pack("{ss so}", "why", layout->why, "prediction", prediction_json(plan)));
    else
        json_object_update_new(all, json_pack("{ss ss sb}", "reason", plan->verdict.lack, "advice",
                                              plan->verdict.advice, "fits_quantized",
                                              plan->fits_quantized));
    json_dumpf(all, stdout, JSON_REAL_PRECISION(4));
    putchar('\n');
    json_decref(all);
}

typedef struct {
    char text[24];
} size_text;

/* Writes a size in the units that --memory takes. */
static size_text size_of(uint64_t bytes) {
    size_text size = {"0"};
    int unit = bytes >> 30 ? 2 : bytes >> 20 ? 1 : 0;
    if (bytes)
        snprintf(size.text, sizeof size.text, "%.1f %ciB",
                 (double)bytes / (double)(1024 << (10 * unit)), "KMG"[unit]);
    return size;
}

static void print_setting(const gl_plan *plan) {
    const gl_machine *machine = plan->machine;
    const gl_model_info *info = plan->sizing->costs->info;
    model_bytes bytes = count_model(plan->sizing->costs);
    printf("model    %s, %s", info->architecture, size_of(bytes.all).text);
    if (bytes.tables)
        printf(", of which tables %s", size_of(bytes.tables).text);
    if (bytes.experts)
        printf("%s experts %s", bytes.tables ? " and" : ", of which", size_of(bytes.experts).text);
    printf("\nworkers  %u x ", worker_count(plan));
    if (machine->gpus)
        printf("%s with %s (%s usable)", machine->gpu ? machine->gpu->title : "GPU",
               size_of(machine->device_bytes).text, size_of(machine->workers->device_bytes).text);
    else
        printf("CPU");
    printf(", %u on a host", machine->per_host);
    if (machine->host_bytes)
        printf(" with %s free", size_of(machine->host_bytes).text);
    printf("\nlayout   %s", gl_name_grid(gl_layout_grid(&plan->layout)).text);
    if (bytes.tables)
        printf(", tables %s", gl_table_place_phrase(plan->layout.tables));
    printf("\n\n");
}

static void print_workers(const gl_plan *plan, gl_cache_size caches) {
    bool split = plan->layout.tp_size > 1;
    printf("rank  stage  lane%s  layers  experts  table rows     weights     working      caches  "
           "KV capacity        host  time\n",
           split ? "  tp" : "");
    for (uint32_t rank = 0; rank < worker_count(plan); rank++) {
        const gl_layout_share *share = &plan->layout.shares[rank];
        gl_grid_place place = gl_grid_place_of(gl_layout_grid(&plan->layout), rank);
        char layers[24];
        snprintf(layers, sizeof layers, "%u-%u", share->first_layer, share->end_layer - 1);
        printf("%4u  %5u  %4u", rank, place.stage, place.lane);
        if (split)
            printf("  %2u", place.tp_rank);
        printf("  %6s  %7" PRIu64 "  %10" PRIu64 "  %10s  %10s  %10s  %11" PRIu64
               "  %10s  %3.0f%%\n",
               layers, experts_of(share), share->end_table_row - share->first_table_row,
               size_of(share->bytes).text, size_of(share->working_bytes).text,
               size_of(cache_bytes(share, caches)).text, kv_capacity(share, caches),
               size_of(share->host_bytes).text, 100 * share->time);
    }
}

static void print_choice(const gl_plan *plan) {
    const gl_layout *layout = &plan->layout;
    if (worker_count(plan) > 1 || layout->rating_count)
        printf("\nThis grid was chosen because %s.\n", layout->why);
    if (layout->rating_count == 0)
        return;
    printf("\nPredicted tokens/s, %s:\n"
           "stages  lanes  tp   users  each user  a worker  lone user  prefill a worker\n",
           plan->speeds->basis);
    for (uint32_t i = 0; i < layout->rating_count; i++) {
        const gl_layout_rating *r = &layout->ratings[i];
        printf("%6u  %5u  %2u  %6u  %9.1f  %8.0f  %9.1f  %16.0f%s\n", r->grid.stages, r->grid.lanes,
               r->grid.tp_size, r->users, r->user_speed, gl_rated_throughput(r), r->lone_speed,
               r->prefill, i == 0 ? "  chosen" : "");
    }
}

static uint64_t most_working_bytes(const gl_plan *plan) {
    uint64_t most = 0;
    for (uint32_t rank = 0; rank < worker_count(plan); rank++)
        most = GL_MAX(most, plan->layout.shares[rank].working_bytes);
    return most;
}

void gl_plan_print_text(const gl_plan *plan) {
    gl_cache_size caches = caches_of(plan);
    print_setting(plan);
    print_workers(plan, caches);
    if (!plan->layout.fits) {
        printf("\nIt does not fit: %s.\nI%s.\n", plan->verdict.lack, plan->verdict.advice + 1);
        if (plan->fits_quantized)
            printf("It would fit as it is with --quantize int8.\n");
        return;
    }
    if (gl_is_speech_model(plan->sizing->costs->info))
        printf("\nIt fits, with room for a whole clip of %u frames", caches.kv_tokens);
    else
        printf("\nIt fits, with a KV cache of %u tokens", caches.kv_tokens);
    if (caches.state_slots)
        printf(" and %u slots of recurrent state", caches.state_slots);
    printf(" a lane.\nThe fullest host needs %s of memory.\n",
           size_of(fullest_host_bytes(plan)).text);
    printf("A worker needs up to %s of scratch memory and buffers.\n",
           size_of(most_working_bytes(plan)).text);
    print_choice(plan);
}
