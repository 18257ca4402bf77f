/* How a lane's workers cut heads, and what the real models then cost each of them. */
#include "tests/model/scratch.h"

#include <stdlib.h>

#include "model/blocks/split.h"
#include "model/family.h"

#define QWEN GL_SOURCE_DIR "/model/qwen4/configs/qwen3.8-flash-next.json"
#define SMOL GL_SOURCE_DIR "/model/llama/configs/smollm2-135m.json"

static void expect_sound_cut(uint32_t workers, uint32_t shared, uint32_t group) {
    gl_head_cut first = gl_cut_heads((gl_tp){0, workers}, shared * group, shared);
    uint32_t next = 0;
    for (uint32_t rank = 0; rank < workers; rank++) {
        gl_head_cut cut = gl_cut_heads((gl_tp){rank, workers}, shared * group, shared);
        gl_range own = gl_own_part(&cut.heads);
        assert_int_equal(own.first, next);
        assert_in_range(own.count, 0, gl_own_part(&first.heads).count);
        assert_in_range(cut.shared.count, own.count > 0, GL_MIN(own.count, first.shared.count));
        /* The kernels find a head's partner from the worker's own two counts. */
        for (uint32_t head = 0; head < own.count; head++, next++)
            assert_int_equal(cut.shared.first + head / (own.count / cut.shared.count),
                             next / group);
    }
    assert_int_equal(next, shared * group);
}

static void every_head_has_one_worker_and_keeps_its_partner(void **state) {
    (void)state;
    for (uint32_t workers = 1; workers <= GL_MAX_TP_SIZE; workers++)
        for (uint32_t shared = 1; shared <= 20; shared++)
            for (uint32_t group = 1; group <= 12; group++)
                expect_sound_cut(workers, shared, group);
}

static void expect_share(double part, double whole, double least, double most) {
    expect_near(part / whole, (least + most) / 2, (most - least) / 2);
}

/* `most` bounds the share of the layer's weights, some of which are repeated. */
static void expect_layer(const char *config, uint32_t tp_size, uint32_t layer, uint32_t gathers,
                         uint32_t gathered_bytes, double most, double cache_share) {
    gl_model *model = open_model(config, true);
    gl_model_costs *whole = gl_model_count_costs(model, GL_BF16);
    gl_model_costs *part = gl_model_count_share(model, (gl_device_traits){GL_BF16}, tp_size);
    const gl_layer_cost *all = &whole->layers[layer], *own = &part->layers[layer];
    double even = 1.0 / tp_size;
    expect_near(all->dense.gathers, 0, 0);
    expect_near(own->dense.gathers, gathers, 0);
    expect_near(own->dense.gathered_bytes, gathered_bytes, 0);
    expect_share((double)own->dense.bytes, (double)all->dense.bytes, even, most);
    expect_share((double)part->lookup_bytes, (double)whole->lookup_bytes, even - 1e-9, even + 1e-9);
    expect_share((double)part->head.bytes, (double)whole->head.bytes, even, even + 0.01);
    expect_near((double)(own->context.kv_bytes + own->context.state_bytes) /
                    (double)(all->context.kv_bytes + all->context.state_bytes),
                cache_share, 1e-9);
    free(whole);
    free(part);
    gl_model_close(model);
}

static void a_worker_holds_its_share_of_the_real_models(void **state) {
    (void)state;
    expect_layer(SMOL, 3, 0, 4, 2 * (576 + 1536) + 2 * 4 * 576, 0.34, 1.0 / 3);
    expect_layer(CHAT, 8, 0, 8, 2 * (2 * (8192 + 12288) + 2 * 4 * 6144), 0.18, 1);
    expect_layer(QWEN, 4, 0, 2, 2 * 6144 + 4 * 2560, 0.45, 0.25);
}

/* A GPU reduces where it can. Quantized heads of 64 would be cut inside a group of scales. */
static void expect_reduces(const char *config, gl_quantize quantize, gl_device_traits device,
                           uint32_t tp_size, uint32_t gathers, uint32_t reduces) {
    gl_model *model = open_model(config, true);
    model->source.quantize = quantize;
    gl_model_costs *part = gl_model_count_share(model, device, tp_size);
    expect_near(part->layers[0].dense.gathers, gathers, 0);
    expect_near(part->layers[0].dense.reduces, reduces, 0);
    gl_stage_plan plan = {.end_layer = 1, .lanes = 1, .tp_size = tp_size, .rows = 512};
    uint64_t buffers[2];
    for (int exact = 0; exact < 2; exact++) {
        gl_loader loader = gl_planning_loader(model, (gl_device_traits){GL_BF16, true, exact});
        free(gl_load_stage(model, &plan, &loader));
        buffers[exact] = loader.buffer_bytes;
    }
    assert_in_range(buffers[0], 1, buffers[1]);
    free(part);
    gl_model_close(model);
}

static void only_a_fast_gpu_cuts_inputs(void **state) {
    (void)state;
    gl_device_traits fast = {GL_BF16, true, false};
    expect_reduces(CHAT, GL_QUANTIZE_FP8, fast, 8, 0, 4);
    expect_reduces(CHAT, GL_QUANTIZE_FP8, (gl_device_traits){GL_BF16, true, true}, 8, 8, 0);
    expect_reduces(CHAT, GL_QUANTIZE_NONE, fast, 1, 0, 0);
    expect_reduces(QWEN, GL_QUANTIZE_NONE, fast, 4, 0, 1);
    expect_reduces(SMOL, GL_QUANTIZE_NONE, fast, 3, 0, 2);
    expect_reduces(SMOL, GL_QUANTIZE_INT8, fast, 3, 2, 1);
    expect_reduces(SMOL, GL_QUANTIZE_NONE, fast, 12, 2, 1); /* three workers have no heads */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_head_has_one_worker_and_keeps_its_partner),
        cmocka_unit_test(a_worker_holds_its_share_of_the_real_models),
        cmocka_unit_test(only_a_fast_gpu_cuts_inputs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
