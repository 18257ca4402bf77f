/* The draft layers' tensors and costs at the real sizes, against figures of the releases. */
#include "tests/model/scratch.h"

#include <stdlib.h>

#define QWEN GL_SOURCE_DIR "/model/qwen4/configs/qwen3.8-flash-next.json"

/* `unread` is the bytes of LongCat's one tensor that is not loaded, its own embedding. */
static void expect_layer(const char *config, uint64_t tensors, double published_gb, double unread,
                         uint64_t attentions) {
    gl_model *model;
    gl_error err;
    gl_model_options options = {.random_weights = true, .draft_layer = true};
    assert_int_equal(gl_model_open(config, &options, &model, &err), GL_OK);
    const gl_model *trunk = gl_model_without_draft_layer(model);
    gl_release_size with = gl_model_release_size(model), without = gl_model_release_size(trunk);
    double bytes = (double)(with.bytes - without.bytes);
    assert_int_equal(with.tensors - without.tensors, tensors);
    expect_near((bytes + unread) / 1e9, published_gb, 0.006);

    const gl_model_info *info = gl_model_describe(model);
    gl_model_costs *costs = gl_model_count_costs(model, GL_BF16);
    expect_near(
        (double)(costs->draft.dense.bytes + info->draft_experts * costs->draft.expert.bytes), bytes,
        1e6); /* norms are held in f32 */
    assert_int_equal(costs->draft.expert.bytes,
                     info->draft_experts ? costs->layers[0].expert.bytes : 0);
    assert_true(costs->draft_fill.flops > 0 && costs->draft_fill.flops < costs->draft.dense.flops);
    assert_int_equal(gl_model_cache_cost(model, GL_BF16, 0, info->layers).kv_bytes * attentions,
                     gl_model_cache_cost(trunk, GL_BF16, 0, info->layers).kv_bytes *
                         (attentions + 1));
    free(costs);
    gl_model_close(model);
}

static void each_layer_has_the_size_of_its_release(void **state) {
    (void)state;
    expect_layer(LITE, 16, 1.02, 131072 * 3072 * 2.0, 28);
    expect_layer(CHAT, 16, 2.40, 131072 * 6144 * 2.0, 56);
    expect_layer(QWEN, 31, 5.21, 0, 12);
}

static void expect_head_copy(gl_quantize quantize, uint32_t tp_size, uint64_t bytes) {
    gl_model *model;
    gl_error err;
    gl_model_options options = {.random_weights = true, .draft_layer = true, .quantize = quantize};
    assert_int_equal(gl_model_open(LITE, &options, &model, &err), GL_OK);
    gl_model_costs *costs =
        gl_model_count_share(model, (gl_device_traits){.dtype = GL_BF16}, tp_size);
    assert_int_equal(costs->head_copy_bytes, bytes);
    free(costs);
    gl_model_close(model);
}

static void only_a_quantized_model_with_an_exact_head_copies_it(void **state) {
    (void)state;
    uint64_t whole = 131072ULL * (3072 + 3072 / 128 * sizeof(float));
    expect_head_copy(GL_QUANTIZE_FP8, 1, whole);
    expect_head_copy(GL_QUANTIZE_FP8, 4, whole / 4);
    expect_head_copy(GL_QUANTIZE_NONE, 1, 0);
    expect_head_copy(GL_QUANTIZE_INT8, 1, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_layer_has_the_size_of_its_release),
        cmocka_unit_test(only_a_quantized_model_with_an_exact_head_copies_it)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
