/* test_reference.c: the reference back end against values worked out on paper. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/memory.h"
#include "kernels/device.h"

#define LN3 1.0986123F
#define QUARTER_TURN 1.5707963F

static gl_device *device;

static int open_device(void **state) {
    (void)state;
    gl_device_options options = {
        .kind = GL_DEVICE_REFERENCE, .dtype = GL_F32, .deterministic = true};
    gl_error err;
    return gl_device_open(&options, &device, &err) == GL_OK ? 0 : -1;
}

static int close_device(void **state) {
    (void)state;
    device->close(device);
    return 0;
}

static void expect_values(const float *got, const float *want, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!(fabsf(got[i] - want[i]) <= 1e-5F * (1 + fabsf(want[i]))))
            fail_msg("value %zu is %.8g, not %.8g", i, got[i], want[i]);
}

#define EXPECT(got, ...)                                                                           \
    expect_values(got, (float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

static void gather_scales_rows_and_zeroes_absent_ones(void **state) {
    (void)state;
    float out[4] = {9, 9, 9, 9};
    gl_bf16 table[] = {0, 0, 0x3F80, 0xC040}; /* 1 and -3 */
    device->gather(device, 0,
                   &(gl_gather_op){out, table, (int32_t[]){1, -1}, GL_F32, GL_BF16, 2, 2, 0.5F});
    EXPECT(out, 0.5F, -1.5F, 0, 0);
}

static void norm_adds_first_and_puts_eps_under_the_root(void **state) {
    (void)state;
    float out[2], x[] = {1, 2};
    device->norm(device, 0, &(gl_norm_op){out, x, (float[]){2, 2}, (float[]){2, -1}, 1, 2, 3.5F});
    EXPECT(x, 3, 4);
    EXPECT(out, 1.5F, -1); /* the root is sqrt(12.5 + 3.5) */
}

static void matmul_transposes_adds_and_gates(void **state) {
    (void)state;
    gl_matrix matrix = {1, 2, 2, GL_F32, false, .data = (float[]){1, 2, 3, -4}};
    float out[] = {1, 1};
    device->matmul(
        device, 0,
        &(gl_matmul_op){out, (float[]){5, 6}, &matrix, 1, GL_ADD_F32, .add_scale = 0.5F});
    EXPECT(out, 1 + 8.5F, 1 - 4.5F);
    /* sigmoid(ln 3) is 3/4. */
    gl_matrix gated = {1, 4, 1, GL_F32, true, .data = (float[]){LN3, -LN3, 2, 8}};
    device->matmul(device, 0, &(gl_matmul_op){out, (float[]){1}, &gated, .rows = 1});
    EXPECT(out, 1.5F * LN3, -2 * LN3);
}

enum { FP8_ONE = 0x38, FP8_COLS = GL_INPUT_GROUP + 2 };

/* Gives each row one weight of 1, in the column that `picks` names, so that a product shows what
 * became of that input. */
static gl_matrix fp8_picker(gl_matrix shape, const uint32_t *picks) {
    const uint32_t rows = shape.rows;
    shape.dtype = GL_FP8;
    gl_error err;
    assert_int_equal(
        device->allocate(device, device->matrix_bytes(device, &shape), &shape.data, &err), GL_OK);
    for (uint32_t row = 0; row < rows; row++) {
        uint8_t *staged = memset(device->staging(device), 0, shape.cols);
        staged[picks[row]] = FP8_ONE;
        memcpy(staged + gl_staged_row(GL_FP8, 1, shape.cols, 0).scales, (float[]){1, 1},
               2 * sizeof(float));
        device->write_rows(device, &shape, 0, row, 1, staged);
    }
    return shape;
}

/* The first group's scale is 4096. So 17 and 19 are ties between 16, 18 and 20, 101 lies between
 * 96 and 104, and under 2^-6 the spacing is 2^-9. The second group's scale is 1 / 64. */
static void inputs_are_rounded_to_fp8_group_by_group(void **state) {
    (void)state;
    float in[FP8_COLS] = {-448 * 4096.0F,       17 * 4096.0F, 19 * 4096.0F, 101 * 4096.0F, 21, 4,
                          [GL_INPUT_GROUP] = 7, -1.1F};
    const uint32_t picks[] = {0, 1, 2, 3, 4, 5, GL_INPUT_GROUP, GL_INPUT_GROUP + 1};
    float out[GL_COUNT(picks)];
    gl_matrix matrix = fp8_picker((gl_matrix){1, GL_COUNT(picks), .cols = FP8_COLS}, picks);
    gl_matmul_op op = {out, in, &matrix, 1, .epilogue = GL_STORE_F32};
    device->matmul(device, 0, &op);
    EXPECT(out + 4, 21, 4, 7, -1.1F);
    matrix.fp8_inputs = true;
    device->matmul(device, 0, &op);
    EXPECT(out, -448 * 4096.0F, 16 * 4096.0F, 20 * 4096.0F, 104 * 4096.0F, 24, 0, 7, -72 / 64.0F);

    in[GL_INPUT_GROUP] = in[GL_INPUT_GROUP + 1] = 0;
    device->matmul(device, 0, &op);
    EXPECT(out + 4, 24, 0, 0, 0);
    const float bad[] = {NAN, INFINITY};
    for (size_t i = 0; i < GL_COUNT(bad); i++) {
        in[GL_INPUT_GROUP] = bad[i];
        device->matmul(device, 0, &op);
        assert_true(isnan(out[0]));
    }
}

/* The input rounds to (448, 104), at which silu is the identity. So the hidden values are 448 * 448
 * and 104 * 104, whose scale is 448, and the second, 24.14 scales, rounds to 24. Without the first
 * rounding it would be 22.77, which rounds to 22. */
static void experts_round_their_inputs_and_hidden_values(void **state) {
    (void)state;
    gl_matrix gate_up = fp8_picker((gl_matrix){1, 4, 2, .gated = true, .fp8_inputs = true},
                                   (uint32_t[]){0, 1, 0, 1});
    gl_matrix down = fp8_picker((gl_matrix){1, 2, 2, .fp8_inputs = true}, (uint32_t[]){0, 1});
    double partials[2];
    device->experts(device, 0,
                    &(gl_experts_op){partials, (float[]){448, 101}, &(gl_choice){0, 0.5F}, &gate_up,
                                     &down, 1, .top_k = 1});
    EXPECT(((float[]){(float)partials[0], (float)partials[1]}), 448 * 224, 24 * 224);
}

static void store_finds_the_slot_and_turns_the_key(void **state) {
    (void)state;
    float slots[3][GL_PAGE_TOKENS][4] = {0}, q_latent[1];
    gl_mla_store_op op = {
        .q_latent = q_latent,
        .latents = (float[]){-5, 1, 7, 1, 2},
        .q_norm = (float[]){3},
        .kv_norm = (float[]){5, 10},
        .cache = {{1, 1, 2, 1, 2, 1}, slots, (float[]){QUARTER_TURN}},
        .batch = {1, (int32_t[]){33}, (int32_t[]){1}, (int32_t[]){0, 1, 2}, NULL, 0}};
    device->mla_store(device, 0, &op);
    EXPECT(q_latent, -3);
    EXPECT(slots[2][1], 1, 14, -2, 1);
}

/* Expanded, the keys are (1; 0, 1) and (2; 0, -1), and the values 10 and 100. The query turns to
 * (3; 0, 2), so the scores are 5 and 4 times ln 3, and the shares 3/4 and 1/4. */
static void attention_equals_the_expanded_form(void **state) {
    (void)state;
    float slots[GL_PAGE_TOKENS][4] = {{1, 0, 0, 1}, {0, 1, 0, -1}, {NAN, NAN, NAN, NAN}};
    float out[] = {9, 9, 9};
    gl_mla_attend_op op = {
        .out = out,
        .queries = (float[]){3, 2, 0, 3, 2, 0, 3, 2, 0},
        .key_up = &(gl_matrix){1, 2, 1, GL_F32, .data = (float[]){1, 2}},
        .value_up = &(gl_matrix){1, 1, 2, GL_F32, .data = (float[]){10, 100}},
        .scale = LN3,
        .cache = {{1, 1, 2, 1, 2, 1}, slots, (float[]){QUARTER_TURN}},
        .batch = {3, (int32_t[]){1, 0, -1}, (int32_t[]){0, 0, 0}, (int32_t[]){0}, NULL, 0}};
    device->mla_attend(device, 0, &op);
    EXPECT(out, 32.5F, 10, 0);
}

static void bias_changes_the_choice_but_not_its_weight(void **state) {
    (void)state;
    gl_choice choices[3];
    float logits[] = {0, logf(3), logf(3), logf(3)};
    device->route(device, 0,
                  &(gl_route_op){choices, logits, (float[]){0.3F, -0.1F, 0, 0}, (int32_t[]){0}, 1,
                                 4, 3, .scale = 2});
    const int32_t ids[] = {0, 2, 3};
    for (size_t k = 0; k < 3; k++) {
        assert_int_equal(choices[k].expert, ids[k]);
        EXPECT(&choices[k].weight, k ? 0.6F : 0.2F);
    }
}

/* Experts 4 and 5 are here, 3 is on another worker, and 6 and 7 are identities. */
static void experts_and_identities_add_up(void **state) {
    (void)state;
    gl_choice choices[] = {{5, 2}, {3, 100}, {7, 0.5F}, {4, 1}, {6, 0.25F}};
    gl_matrix gate_up = {2, 2, 1, GL_F32, true, .data = (float[]){LN3 / 2, 2, -LN3 / 2, 4}};
    gl_matrix down = {2, 1, 1, GL_F32, false, .data = (float[]){1, 10}};
    double partials[] = {NAN, 7};
    float in[] = {2}, out[1];
    device->experts(
        device, 0,
        &(gl_experts_op){partials, in, choices, &gate_up, &down, 1, 5, .first_expert = 4});
    device->combine(device, 0,
                    &(gl_combine_op){out, partials, in, choices, 1, 1, 5, 6,
                                     .places = (int32_t[]){0, 1, -1, -1, -1}});
    EXPECT(out, 3 * LN3 - 40 * LN3 + 7 + 1.5F);
}

/* The probabilities are 0.1, 0.4, 0.2 and 0.3. Token 1 was generated twice, and 3 only prompted. */
static gl_sample sample_with(gl_sampling rule, float shift) {
    float logits[] = {shift, logf(4) + shift, logf(2) + shift, logf(3) + shift};
    gl_seen_token seen[] = {{1, 2}, {3, 0}};
    gl_token_bias biases[] = {{1, -INFINITY}, {3, -0.3F}};
    gl_sample sample;
    device->sample(device, 0, &(gl_sample_op){&sample, logits, &rule, seen, 1, 4, biases, NULL});
    return sample;
}

static void each_filter_moves_the_draw(void **state) {
    (void)state;
    static const struct {
        float temperature, top_p, min_p;
        uint32_t top_k;
        double at;
        int32_t token;
    } draws[] = {
        {1, 1, 0, 0, 0.09, 0},     {1, 1, 0, 0, 0.11, 1},     {1, 1, 0, 0, 0.69, 2},
        {1, 1, 0, 0, 0.71, 3},     {0.5F, 1, 0, 0, 0.03, 0},  {0.5F, 1, 0, 0, 0.04, 1},
        {1, 1, 0, 2, 0.57, 1},     {1, 1, 0, 2, 0.58, 3},     {1, 1, 0.3F, 0, 0, 1},
        {1, 1, 0.3F, 0, 0.45, 2},  {1, 0.39F, 0, 0, 0.99, 1}, {1, 0.41F, 0, 0, 0.99, 3},
        {1, 0.55F, 0, 2, 0.99, 1}, {0, 1, 0, 0, 0.99, 1},
    };
    for (size_t i = 0; i < GL_COUNT(draws); i++) {
        gl_sampling rule = {.forced_token = -1,
                            .random = (uint32_t)(draws[i].at * 0x1p32),
                            .params = gl_neutral_sampling()};
        rule.params.temperature = draws[i].temperature;
        rule.params.top_p = draws[i].top_p;
        rule.params.min_p = draws[i].min_p;
        rule.params.top_k = draws[i].top_k;
        int32_t token = sample_with(rule, 0).token;
        if (token != draws[i].token)
            fail_msg("draw %zu picks %d, not %d", i, token, draws[i].token);
    }
}

/* Token 3 has 1.10 - 0.3 against token 2's 0.69. A penalty of 1.2 leaves it 0.67, and would leave
 * it 0.62 if it came first; one of 1.13 leaves 0.71, and would leave 0.67. */
static void biases_come_before_penalties_and_change_no_logprob(void **state) {
    (void)state;
    gl_sampling rule = {
        .forced_token = -1, .params.repetition_penalty = 1.13F, .seen_count = 2, .bias_count = 2};
    gl_sample sample = sample_with(rule, 0);
    assert_int_equal(sample.token, 3);
    EXPECT(&sample.logprob, logf(0.3F));
    rule.params.repetition_penalty = 1.2F;
    assert_int_equal(sample_with(rule, 0).token, 2);
}

/* Token 1 leads token 3 by 0.29, and token 3 leads token 2 by 0.41. */
static void penalties_change_the_token_but_not_the_logprobs(void **state) {
    (void)state;
    gl_sampling rule = {
        .forced_token = -1, .params.repetition_penalty = 1, .seen_count = 2, .top_logprobs = 2};
    rule.params.frequency_penalty = 0.1F;
    assert_int_equal(sample_with(rule, 0).token, 1);
    rule.params.presence_penalty = 0.1F;
    assert_int_equal(sample_with(rule, 0).token, 3);
    rule.params.presence_penalty = 5;
    assert_int_equal(sample_with(rule, 0).token, 3);
    rule.params.repetition_penalty = 2;
    assert_int_equal(sample_with(rule, -10).token, 2);
    gl_sample sample = sample_with(rule, 0);
    assert_int_equal(sample.token, 2);
    assert_memory_equal(sample.top_tokens, ((int32_t[]){1, 3}), 2 * sizeof(int32_t));
    EXPECT(sample.top_logprobs, logf(0.4F), logf(0.3F));
    EXPECT(&sample.logprob, logf(0.2F));
    rule.forced_token = 0;
    sample = sample_with(rule, 0);
    assert_int_equal(sample.token, 0);
    EXPECT(&sample.logprob, logf(0.1F));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gather_scales_rows_and_zeroes_absent_ones),
        cmocka_unit_test(norm_adds_first_and_puts_eps_under_the_root),
        cmocka_unit_test(matmul_transposes_adds_and_gates),
        cmocka_unit_test(inputs_are_rounded_to_fp8_group_by_group),
        cmocka_unit_test(experts_round_their_inputs_and_hidden_values),
        cmocka_unit_test(store_finds_the_slot_and_turns_the_key),
        cmocka_unit_test(attention_equals_the_expanded_form),
        cmocka_unit_test(bias_changes_the_choice_but_not_its_weight),
        cmocka_unit_test(experts_and_identities_add_up),
        cmocka_unit_test(each_filter_moves_the_draw),
        cmocka_unit_test(biases_come_before_penalties_and_change_no_logprob),
        cmocka_unit_test(penalties_change_the_token_but_not_the_logprobs),
    };
    return cmocka_run_group_tests(tests, open_device, close_device);
}
