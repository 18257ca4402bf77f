/* The planner, on the real models' costs and made-up machines. */
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/cluster/sizing.h"
#include "tests/support/testing.h"

#define GIB (UINT64_C(1) << 30)
#define CONFIGS GL_SOURCE_DIR "/model/longcat/configs/"

static gl_model *lite, *flash;
static gl_layout_worker workers[64];
static gl_sizing sizing;
static gl_error err;

static int open_models(void **state) {
    (void)state;
    return gl_model_open(CONFIGS "longcat-flash-lite.json",
                         &(gl_model_options){.random_weights = true}, &lite, &err) != GL_OK ||
           gl_model_open(CONFIGS "longcat-flash-chat.json",
                         &(gl_model_options){.random_weights = true}, &flash, &err) != GL_OK;
}

static int close_models(void **state) {
    (void)state;
    gl_sizing_free(&sizing);
    gl_model_close(lite);
    gl_model_close(flash);
    return 0;
}

/* `device_gib` is 0 for CPUs. */
static gl_layout_request request_for(const gl_model *model, uint32_t count, uint32_t per_host,
                                     uint64_t device_gib, uint64_t host_gib) {
    gl_sizing_free(&sizing);
    for (uint32_t rank = 0; rank < count; rank++)
        workers[rank] = (gl_layout_worker){rank / per_host, host_gib * GIB, device_gib * GIB, 0};
    sizing = gl_choose_sizing(model, device_gib > 0, &(gl_deploy_options){.dtype = GL_BF16});
    gl_layout_request request = gl_sizing_request(&sizing);
    request.workers = workers;
    request.worker_count = count;
    return request;
}

static uint64_t caches_of(const gl_layout_share *share, gl_cache_size caches) {
    return caches.kv_tokens * share->kv_bytes + caches.state_slots * share->state_bytes;
}

static uint64_t rows_of(const gl_layout_share *share) {
    return share->end_table_row - share->first_table_row;
}

/* Plans, and checks that each layer, expert and row has one owner, who has room for it. */
static gl_layout plan(gl_layout_request request) {
    gl_layout layout;
    if (gl_layout_plan(&request, &layout, &err) != GL_OK)
        fail_msg("%s", err.message);
    const gl_layout_model *model = &request.model;
    uint32_t lanes = GL_MAX(layout.lanes, 1);
    assert_int_equal(layout.stages * lanes, request.worker_count);
    gl_cache_size caches = gl_sizing_caches(&sizing, &layout);
    assert_true(caches.kv_tokens >= request.kv_tokens);
    uint64_t rows = 0, bytes = 0;
    for (uint32_t rank = 0; rank < request.worker_count; rank++) {
        const gl_layout_share *share = &layout.shares[rank];
        uint32_t layers = share->end_layer - share->first_layer;
        assert_true(layers > 0);
        assert_int_equal(share->first_layer, rank < lanes ? 0 : (share - lanes)->end_layer);
        assert_in_range(share->experts, model->experts / lanes, GL_CEIL_DIV(model->experts, lanes));
        assert_int_equal(share->first_table_row, rows);
        assert_true(!request.gpus ||
                    share->bytes + share->working_bytes + caches_of(share, caches) <=
                        workers[rank].device_bytes);
        rows += rows_of(share);
        bytes += share->bytes;
    }
    assert_int_equal(rows, model->table_rows);
    const gl_model_costs *costs = sizing.costs;
    uint64_t expected = lanes * (costs->embedding.bytes + costs->head.bytes);
    uint32_t router_rows = model->experts * 3 / 2; /* a GPU holds their F32 in 6 bytes */
    expected +=
        (uint64_t)request.gpus * lanes * model->layers * router_rows * costs->info->width * 2;
    for (uint32_t i = 0; i < model->layers; i++)
        expected +=
            lanes * costs->layers[i].dense.bytes + model->experts * costs->layers[i].expert.bytes;
    assert_int_equal(bytes, expected + (layout.tables == GL_TABLES_DEVICE) * rows *
                                           model->table_row_bytes);
    return layout;
}

static void assert_refused(gl_layout_request request, const char *lack, const char *advice) {
    gl_layout layout;
    assert_int_not_equal(gl_layout_plan(&request, &layout, &err), GL_OK);
    assert_contains(err.message, lack);
    assert_contains(err.message, advice);
}

static void lite_fits_one_h100_with_tables_in_host_memory(void **state) {
    (void)state;
    gl_layout_request request = request_for(lite, 1, 1, 78, 120);
    gl_layout layout = plan(request);
    assert_int_equal(layout.tables, GL_TABLES_HOST);
    assert_in_range(layout.shares[0].bytes, 69 * GIB, 71 * GIB);
    free(layout.shares);
    request.tables = GL_TABLES_DEVICE;
    assert_refused(request, "the GPU of worker 0", "would fit with --tables host");
}

static void every_grid_gives_each_part_one_owner(void **state) {
    (void)state;
    for (uint32_t stages = 1; stages <= 14; stages++)
        for (uint32_t lanes = 1; lanes <= 3; lanes++)
            for (gl_table_place place = GL_TABLES_DEVICE; place <= GL_TABLES_DISK; place++) {
                gl_layout_request request = request_for(lite, stages * lanes, 8, 140, 512);
                request.stages = stages;
                request.tables = place;
                free(plan(request).shares);
            }
}

static void auto_prefers_host_then_device_then_disk(void **state) {
    (void)state;
    static const struct {
        uint64_t device_gib, host_gib;
        gl_table_place place;
    } cases[] = {{140, 120, GL_TABLES_HOST},
                 {140, 16, GL_TABLES_DEVICE},
                 {78, 16, GL_TABLES_DISK},
                 {0, 140, GL_TABLES_HOST},
                 {0, 80, GL_TABLES_DISK}};
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        gl_layout layout = plan(request_for(lite, 1, 1, cases[i].device_gib, cases[i].host_gib));
        assert_int_equal(layout.tables, cases[i].place);
        free(layout.shares);
    }
    gl_layout_request request = request_for(lite, 1, 1, 78, 16);
    request.no_disk = true;
    assert_refused(request, "GiB", "--workers 2");
}

static void the_head_counts_as_time_and_the_embedding_does_not(void **state) {
    (void)state;
    gl_layout_request request = request_for(lite, 2, 2, 0, 2048);
    gl_model_costs *costs = sizing.costs;
    for (uint32_t i = 0; i < request.model.layers; i++)
        costs->layers[i] = (gl_layer_cost){.dense.bytes = costs->head.bytes / 4};
    costs->head.flops = costs->embedding.flops = 0;
    gl_layout layout;
    assert_int_equal(gl_layout_plan(&request, &layout, &err), GL_OK);
    assert_int_equal(layout.stages, 2);
    assert_int_equal(layout.shares[0].end_layer, 9);
    free(layout.shares);
}

static void stages_are_balanced_when_layers_differ(void **state) {
    (void)state;
    gl_layout_request request = request_for(lite, 4, 4, 0, 2048);
    static const uint64_t sizes[14] = {9, 1, 1, 1, 1, 1, 4, 2, 2, 2, 3, 1, 7, 1};
    gl_model_costs *costs = sizing.costs;
    for (uint32_t i = 0; i < 14; i++)
        costs->layers[i] = (gl_layer_cost){.dense.bytes = sizes[i] * 1024 * GIB};
    gl_layout layout;
    assert_int_equal(gl_layout_plan(&request, &layout, &err), GL_OK);
    static const uint32_t ends[] = {1, 7, 11, 14};
    for (size_t i = 0; i < GL_COUNT(ends); i++) {
        assert_int_equal(layout.shares[i].end_layer, ends[i]);
        assert_true(layout.shares[i].time > 0.99);
    }
    free(layout.shares);
}

static void a_host_holds_the_rows_that_wait_to_be_sent(void **state) {
    (void)state;
    gl_layout layout = plan(request_for(lite, 8, 8, 78, 512));
    uint64_t one_lane = UINT64_C(8192) * 12 * 512, sum = 0;
    for (uint32_t rank = 0; rank < 8; rank++)
        sum += layout.shares[rank].host_bytes - rows_of(&layout.shares[rank]) * 512;
    gl_layout_model model = gl_sizing_request(&sizing).model;
    assert_int_equal(layout.lanes, 8);
    sum -= 8 * model
                   .count_stage(model.context,
                                (gl_stage_part){gl_layout_grid(&layout), .end_layer = model.layers})
                   .host_bytes;
    assert_in_range(sum, 8 * one_lane - 8, 8 * one_lane);
    free(layout.shares);
}

static void a_small_gpu_gets_fewer_layers(void **state) {
    (void)state;
    gl_layout_request request = request_for(lite, 2, 2, 78, 256);
    request.stages = 2;
    workers[0].device_bytes = 24 * GIB;
    gl_layout layout = plan(request);
    assert_in_range(layout.shares[0].end_layer, 3, 4);
    free(layout.shares);
}

static void rows_on_the_device_go_where_they_cost_least_cache(void **state) {
    (void)state;
    gl_layout_request request = request_for(lite, 4, 4, 48, 32);
    request.stages = 4;
    gl_layout layout = plan(request);
    assert_int_equal(layout.tables, GL_TABLES_DEVICE);
    uint64_t tokens = gl_layout_kv_tokens(&layout, 1, 0);
    /* At the optimum no GPU has room for more tokens than the fullest. */
    for (uint32_t rank = 0; rank < 4; rank++) {
        const gl_layout_share *share = &layout.shares[rank];
        uint64_t left = 48 * GIB - share->bytes - share->working_bytes;
        assert_in_range(left, tokens * share->kv_bytes, (tokens + 8) * share->kv_bytes);
    }
    free(layout.shares);
}

static void lanes_give_way_to_stages_when_the_cache_would_be_cramped(void **state) {
    (void)state;
    gl_layout_request request = request_for(lite, 4, 4, 26, 256);
    gl_layout chosen = plan(request);
    request.stages = 1;
    gl_layout cramped = plan(request);
    assert_true(gl_sizing_caches(&sizing, &cramped).kv_tokens < 65536);
    assert_int_equal(chosen.stages, 2);
    free(chosen.shares);
    free(cramped.shares);
}

static void lanes_stay_within_a_host(void **state) {
    (void)state;
    gl_layout layout = plan(request_for(flash, 32, 8, 78, 512));
    assert_int_equal(layout.stages, 4);
    free(layout.shares);
}

static void cpu_workers_share_their_hosts_memory(void **state) {
    (void)state;
    assert_refused(request_for(lite, 4, 4, 0, 60), "the host of worker 0", "2 such hosts");
    free(plan(request_for(lite, 4, 2, 0, 60)).shares);
}

static void the_advice_is_the_fewest_gpus_that_fit(void **state) {
    (void)state;
    assert_refused(request_for(lite, 1, 1, 24, 120), "has 24.00 GiB free", "--workers 4 --stages");
    free(plan(request_for(lite, 4, 4, 24, 120)).shares);
    assert_refused(request_for(lite, 3, 3, 24, 120), "GiB", "--workers 4 --stages");
    gl_layout_request request = request_for(lite, 1, 1, 78, 120);
    request.kv_tokens = 1 << 20;
    assert_refused(request, "1048576 tokens", "would fit with --kv-tokens");
}

static void impossible_grids_are_refused(void **state) {
    (void)state;
    gl_layout_request request = request_for(lite, 30, 8, 78, 512);
    request.stages = 4;
    assert_refused(request, "--stages is 4", "does not divide");
    request.stages = 15;
    assert_refused(request, "--stages is 15", "only 14 layers");
}

/* Made-up speeds: one grid has those in `model`, and every other has PLAIN. */
typedef struct {
    gl_grid grid;
    double lone_seconds, user_seconds; /* of a step, and what each further user adds to it */
    double prefill;
} made_up;

static const made_up PLAIN = {{0}, 0.01, 0.001, 10000};

static const made_up *speeds_of(const made_up *rival, const gl_layout *layout) {
    bool same = layout->stages == rival->grid.stages && layout->tp_size == rival->grid.tp_size;
    return same ? rival : &PLAIN;
}

static uint32_t hundred_users(const void *model, const gl_layout *layout) {
    (void)model, (void)layout;
    return 100;
}

static double made_up_decode(const void *model, const gl_layout *layout, uint32_t users) {
    const made_up *speeds = speeds_of(model, layout);
    return 1 / (speeds->lone_seconds + (users - 1) * speeds->user_seconds);
}

static double made_up_prefill(const void *model, const gl_layout *layout) {
    return speeds_of(model, layout)->prefill;
}

static void a_rival_replaces_the_plain_layout_only_if_it_serves_better(void **state) {
    (void)state;
    static const struct {
        made_up rival;
        double user_speed;
        bool wins;
    } cases[] = {
        {{{2, 1, 2}, 0.01, 0.0008, 10000}, 0, true},
        {{{2, 1, 2}, 0.01, 0.00095, 10000}, 0, false}, /* by too little */
        {{{2, 1, 2}, 0.011, 0.0005, 10000}, 0, true},  /* it gains 80%, and a lone user loses 10% */
        {{{2, 1, 2}, 0.011, 0.0008, 10000}, 0, false}, /* which 21% does not make up for */
        {{{2, 1, 2}, 0.01, 0.0008, 5000}, 0, false},   /* prompts would be */
        {{{1, 1, 4}, 0.001, 0.0001, 10000}, 0, false}, /* its lane would span hosts */
        {{{4, 1, 1}, 0.02, 0.0005, 10000}, 20, true},
        {{{4, 1, 1}, 0.02, 0.0005, 10000}, 40, false},
        {{{2, 1, 2}, 0.008, 0.01, 10000}, 120, true},
        {{{2, 1, 2}, 0.008, 0.01, 10000}, 500, true}, /* it only comes nearest */
    };
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        gl_layout_request request = request_for(lite, 4, 2, 140, 512);
        request.speeds = (gl_layout_speeds){&cases[i].rival, hundred_users, made_up_decode,
                                            made_up_prefill, .user_speed = cases[i].user_speed};
        gl_layout layout = gl_layout_choose(&request);
        gl_grid chosen = gl_layout_grid(&layout), plain = {2, 2, 1};
        assert_memory_equal(&chosen, cases[i].wins ? &cases[i].rival.grid : &plain, sizeof chosen);
        assert_int_equal(layout.ratings[0].users == 0, cases[i].user_speed == 500);
        assert_int_equal(layout.rating_count, 5);
        free(layout.shares);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lite_fits_one_h100_with_tables_in_host_memory),
        cmocka_unit_test(every_grid_gives_each_part_one_owner),
        cmocka_unit_test(the_head_counts_as_time_and_the_embedding_does_not),
        cmocka_unit_test(auto_prefers_host_then_device_then_disk),
        cmocka_unit_test(stages_are_balanced_when_layers_differ),
        cmocka_unit_test(a_host_holds_the_rows_that_wait_to_be_sent),
        cmocka_unit_test(a_small_gpu_gets_fewer_layers),
        cmocka_unit_test(rows_on_the_device_go_where_they_cost_least_cache),
        cmocka_unit_test(lanes_give_way_to_stages_when_the_cache_would_be_cramped),
        cmocka_unit_test(lanes_stay_within_a_host),
        cmocka_unit_test(cpu_workers_share_their_hosts_memory),
        cmocka_unit_test(the_advice_is_the_fewest_gpus_that_fit),
        cmocka_unit_test(impossible_grids_are_refused),
        cmocka_unit_test(a_rival_replaces_the_plain_layout_only_if_it_serves_better),
    };
    return cmocka_run_group_tests(tests, open_models, close_models);
}
