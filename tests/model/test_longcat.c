/* LongCat's config, hash, rotary frequencies and sizes, against figures of the real releases. */
#include "tests/model/scratch.h"

#include <math.h>
#include <stdlib.h>

#include "model/families/longcat/longcat.h"

enum { POSITIONS = 8, TABLES = 12 };
static const int32_t TOKENS[POSITIONS] = {47, 131071, 0, 99999, 2, 2, 70000, 12345};
#define FOUR(row) row, row, row, row
#define ALL(row) FOUR(row), FOUR(row), FOUR(row)
static const uint64_t ROWS[POSITIONS][TABLES] = {
    {ALL(47)},
    {ALL(6291455)},
    {4061552, 4058192, 4054832, 4051472, 6220885, 6059567, 5898249, 5736931, 5575613, 5414295,
     5252977, 5091659},
    {FOUR(99999), 8545813, 7656058, 6766475, 5877064, 1113029, 9397984, 7467578, 5545444},
    {391936, 389372, 386808, 384244, 381680, 379116, 376552, 373988, 3762584, 836598, 53314,
     1412720},
    {ALL(2)},
    {ALL(70000)},
    {4467896, 4466102, 4464308, 4462514, 4460720, 4458926, 4457132, 4455338, 4453544, 4451750,
     4449956, 4448162},
};

/* Wherever the sequence is cut, its last `history` ids are all that the hash needs. */
static void expect_hash_vector(const gl_model *model) {
    for (size_t cut = 0; cut < POSITIONS; cut++) {
        uint64_t rows[POSITIONS][TABLES];
        size_t history = GL_MIN(cut, model->info.history);
        model->family->hash(model->config, TOKENS + cut - history, history, TOKENS + cut,
                            POSITIONS - cut, rows[cut]);
        for (size_t position = cut; position < POSITIONS; position++)
            for (uint64_t i = 0, first = 0; i < TABLES; first += 10223617 + 2 * i++)
                assert_int_equal(rows[position][i], first + ROWS[position][i]);
    }
}

static void expect_yarn(const gl_model *model, double theta, double factor, int low, int high,
                        double scale) {
    const gl_mla_config *mla = &((const gl_longcat_config *)model->config)->mla;
    float frequencies[32];
    gl_rope_frequencies(&mla->rope, 64, frequencies);
    for (int pair = 0; pair < 32; pair++) {
        double ramp = pair <= low ? 0 : pair >= high ? 1 : (double)(pair - low) / (high - low);
        expect_near(frequencies[pair] / pow(theta, -pair / 32.0), 1 - ramp + ramp / factor, 1e-6);
    }
    gl_loader counting = {.tp.size = 1};
    expect_near(gl_load_mla_work(&counting, mla, 1).score_scale, scale, 1e-7);
}

static void expect_lite(const char *name) {
    gl_model *model = open_model(name, true);
    assert_int_equal(model->info.layers, 14);
    assert_int_equal(model->info.table_rows, 12 * 10223617 + 132);
    expect_hash_vector(model);
    expect_yarn(model, 5e6, 10, 10, 18, 0.10923005);
    gl_model_close(model);
}

static void lite_as_released(void **state) {
    (void)state;
    expect_lite(LITE);
}

static void lite_in_its_other_spellings(void **state) {
    (void)state;
    write_config(LITE, "{'model_type': 'longcat_flash_ngram', 'head_dim': 64,"
                       " 'num_hidden_layers': 28, 'rope_theta': null, 'rope_scaling': null,"
                       " 'rope_parameters': {'rope_type': 'yarn', 'rope_theta': 5e6,"
                       " 'factor': 10.0, 'original_max_position_embeddings': 32768,"
                       " 'mscale': 1, 'mscale_all_dim': 1}}");
    expect_lite(".");
    write_config(LITE, "{'emb_neighbor_num': null, 'oe_neighbor_num': 4, 'emb_split_num': null,"
                       " 'oe_split_num': 4, 'ngram_vocab_size_ratio': null,"
                       " 'oe_vocab_size_ratio': 78, 'oe_ignore_tokens': [],"
                       " 'ngram_exclude_sp_token': false}");
    expect_lite("config.json");
}

static void another_yarn_and_a_fractional_ratio(void **state) {
    (void)state;
    write_config(LITE, "{'ngram_vocab_size_ratio': 0.3, 'rope_theta': 1e6, 'rope_scaling':"
                       " {'type': 'deepseek_yarn', 'factor': 120, 'mscale': 1,"
                       " 'mscale_all_dim': 1, 'original_max_position_embeddings': 8192}}");
    gl_model *model = open_model(".", true);
    expect_yarn(model, 1e6, 120, 8, 17, 0.15781142);
    assert_int_equal(model->family->table(model->config, 1).rows, 39321 + 3);
    gl_model_close(model);
}

typedef struct {
    uint64_t tensors, bytes;
} tally;

static gl_status count_tensor(void *context, const gl_tensor *tensor, gl_error *err) {
    (void)err;
    tally *sum = context;
    sum->tensors++;
    sum->bytes += tensor->rows * tensor->cols * (tensor->f32 ? 4 : 2);
    return GL_OK;
}

/* The releases' figures, less the draft head that is skipped. */
static void expect_sizes(const gl_model *model, uint64_t tensors, double total_gb,
                         double experts_gb, uint64_t kv_bytes) {
    tally sum = {0};
    gl_error err;
    assert_int_equal(gl_model_list_tensors(model, count_tensor, &sum, &err), GL_OK);
    assert_int_equal(sum.tensors, tensors);
    expect_near((double)sum.bytes / 1e9, total_gb, 0.011);

    const gl_model_info *info = &model->info;
    gl_model_costs *costs = gl_model_count_costs(model, GL_BF16);
    uint64_t experts = costs->layers[0].expert.bytes * info->experts * info->layers;
    uint64_t held = costs->embedding.bytes + costs->layers[0].dense.bytes * info->layers + experts +
                    costs->head.bytes + costs->table_row_bytes * info->table_rows;
    free(costs);
    expect_near((double)experts / 1e9, experts_gb, 0.006);
    assert_in_range(held, sum.bytes, sum.bytes + 2000000); /* norms are held in f32 */
    assert_int_equal(gl_model_cache_cost(model, GL_BF16, 0, info->layers).kv_bytes, kv_bytes);
    assert_int_equal(gl_model_cache_cost(model, GL_F32, 0, info->layers).kv_bytes, 2 * kv_bytes);
}

/* Returns what the whole model reads and computes for one token after `cached` earlier ones. */
static gl_step_cost decode_cost(const gl_model *model, uint32_t cached) {
    gl_model_costs *costs = gl_model_count_costs(model, GL_BF16);
    gl_step_share whole = {.end_layer = costs->info->layers,
                           .experts = costs->info->experts,
                           .spans = &(gl_span_shape){1, 1, cached, 1},
                           .span_count = 1};
    gl_step_cost cost = gl_share_cost(costs, &whole);
    free(costs);
    return cost;
}

static void lite_has_the_tensors_of_the_release(void **state) {
    (void)state;
    gl_model *model = open_model(LITE, true);
    expect_sizes(model, 11160 - 17, 138.18 - 1.02, 67.65, 32256);
    /* One token reads the dense layers, attention, routers, the head, the tables' projection, and
     * 8 experts a layer. It multiplies by each weight once, and only the routers are 4 bytes. */
    double gigabytes = 3.171 + 1.833 + 0.066 + 0.805 + 0.019 + 14 * 8 * 0.018874;
    gl_step_cost step = decode_cost(model, 0);
    expect_near(step.bytes / 1e9, gigabytes, 0.01);
    expect_near(step.flops / 1e9, gigabytes - 0.033, 0.01);
    expect_near(decode_cost(model, 1000).bytes - step.bytes, 32256e3, 1);
    gl_model_close(model);
}

static void chat_has_no_tables(void **state) {
    (void)state;
    gl_model *model = open_model(CHAT, true);
    assert_int_equal(model->info.tables, 0);
    assert_int_equal(model->info.table_rows, 0);
    assert_int_equal(model->info.history, 0);
    expect_sizes(model, 3 + 28 * (26 + 3 * 512), 1123.99 - 2.40, 1082.33, 64512);
    expect_yarn(model, 1e7, 1, 0, 1, 1 / sqrt(192));
    gl_model_close(model);
}

static void unsupported_and_bad_configs_are_refused_by_name(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'architectures': ['LongcatCausalLM']}", "LongCat-Flash-Lite-Sparse"},
        {"{'index_topk': 2048}", "LongCat-Flash-Lite-Sparse"},
        {"{'architectures': ['GPT2LMHeadModel']}", "GPT2LMHeadModel is not supported"},
        {"{'architectures': []}", "architectures is missing"},
        {"{'quantization_config': {'quant_method': 'awq'}}", "quant_method is awq"},
        {"{'oe_ignore_tokens': [3]}", "oe_ignore_tokens"},
        {"{'ngram_exclude_sp_token': true}", "ngram_exclude_sp_token"},
        {"{'ngram_fix_normalize_factor': 2.0}", "ngram_fix_normalize_factor"},
        {"{'attention_bias': true}", "attention_bias"},
        {"{'zero_expert_type': 'copy'}", "zero_expert_type"},
        {"{'hidden_act': 'gelu'}", "hidden_act"},
        {"{'hidden_size': null}", "config.json: hidden_size is missing"},
        {"{'hidden_size': '3072'}", "hidden_size must be a number"},
        {"{'hidden_size': 3070}", "does not divide among the 12 n-gram tables"},
        {"{'num_layers': 0}", "num_layers is 0"},
        {"{'num_layers': 1.5}", "must be whole"},
        {"{'vocab_size': -1}", "vocab_size is -1"},
        {"{'n_routed_experts': 4294967297}", "n_routed_experts is 4294967297"},
        {"{'moe_topk': 385}", "moe_topk is 385, but must be from 1 to 384"},
        {"{'qk_rope_head_dim': 63}", "must be even"},
        {"{'rms_norm_eps': 0}", "rms_norm_eps"},
        {"{'mla_scale_q_lora': 'yes'}", "mla_scale_q_lora must be true or false"},
        {"{'emb_neighbor_num': 1}", "emb_neighbor_num is 1"},
        {"{'emb_split_num': 64}", "emb_split_num is 64"},
        {"{'ngram_vocab_size_ratio': 1e12}", "ngram_vocab_size_ratio"},
        {"{'eos_token_id': 131072}", "eos_token_id"},
        {"{'eos_token_id': [2, 47]}", "list any others in generation_config.json"},
        {"{'rope_theta': 0}", "rope_theta is 0"},
        {"{'rope_scaling': 4}", "rope_scaling"},
        {"{'rope_scaling': {'rope_type': 'longrope'}}", "longrope"},
        {"{'rope_scaling': {'rope_type': 'yarn'}}", "rope_scaling: factor is missing"},
        {"{'rope_scaling': {'rope_type': 'yarn', 'factor': 2, 'attention_factor': 0}}",
         "attention_factor is 0"},
    };
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        write_config(LITE, cases[i][0]);
        expect_refusal(".", true, cases[i][1]);
    }
    write_text("config.json", "{\"architectures\":");
    expect_refusal(".", true, "config.json is not JSON");
    write_text("config.json", "[]");
    expect_refusal(".", true, "does not hold a JSON object");
}

static void generation_config_adds_eos_ids_but_leaves_the_hash_alone(void **state) {
    (void)state;
    write_config(LITE, "{}");
    write_text("generation_config.json", "{\"eos_token_id\": [47, 2]}");
    gl_model *model = open_model(".", true);
    assert_int_equal(model->info.eos_count, 2);
    assert_memory_equal(model->info.eos_ids, ((int32_t[]){2, 47}), 2 * sizeof(int32_t));
    expect_hash_vector(model);
    gl_model_close(model);
    write_text("generation_config.json", "{\"eos_token_id\": [-1]}");
    expect_refusal(".", true, "generation_config.json: eos_token_id");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lite_as_released),
        SCRATCH_TEST(lite_in_its_other_spellings),
        SCRATCH_TEST(another_yarn_and_a_fractional_ratio),
        cmocka_unit_test(lite_has_the_tensors_of_the_release),
        cmocka_unit_test(chat_has_no_tables),
        SCRATCH_TEST(unsupported_and_bad_configs_are_refused_by_name),
        SCRATCH_TEST(generation_config_adds_eos_ids_but_leaves_the_hash_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
