/* Qwen4-Exp's config, hash, tensors and sizes, against figures of the real releases. */
#include "tests/model/scratch.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "model/families/qwen4/qwen4.h"

#define RELEASE GL_SOURCE_DIR "/model/qwen4/configs/qwen3.8-flash-next.json"
#define SLICE GL_SOURCE_DIR "/model/qwen4/configs/qwen-slice.json"
#define FP8 "{'quantization_config': {'quant_method': 'fp8', 'weight_block_size': [128, 128]}}"

enum { POSITIONS = 4, HEADS = 16, EOS = 248044, IM_END = 248046 };

static const gl_qwen4_config *config_of(const gl_model *model) {
    return model->config;
}

/* Writes config.json: the release's text_config at the top, as a text-only save has it. */
static void write_text_config(const char *changes) {
    json_t *release = json_load_file(RELEASE, 0, NULL);
    assert_int_equal(json_dump_file(json_object_get(release, "text_config"), "text.json", 0), 0);
    json_decref(release);
    write_config("text.json", changes);
}

/* Wherever the sequence is cut, its last `history` ids are all that the hash needs. */
static void expect_hash_vector(const gl_model *model) {
    static const int32_t tokens[POSITIONS] = {9707, 11, EOS, 1879};
    static const int heads[] = {0, 7, 8, 15};
    static const uint64_t wanted[POSITIONS][4] = {{16410909, 152932897, 169641436, 300984276},
                                                  {18158303, 159566246, 175132467, 307699687},
                                                  {4679147, 141408284, 179487506, 304757900},
                                                  {4534223, 149402401, 160426620, 309845962}};
    assert_int_equal(model->info.tables, HEADS);
    for (size_t cut = 0; cut < POSITIONS; cut++) {
        uint64_t rows[POSITIONS][HEADS];
        size_t history = GL_MIN(cut, model->info.history);
        model->family->hash(model->config, tokens + cut - history, history, tokens + cut,
                            POSITIONS - cut, rows[cut]);
        for (size_t position = cut; position < POSITIONS; position++)
            for (size_t i = 0; i < GL_COUNT(heads); i++)
                assert_int_equal(rows[position][heads[i]], wanted[position][i]);
    }
}

static void the_hash_at_real_sizes(void **state) {
    (void)state;
    gl_model *model = open_model(RELEASE, true);
    const gl_qwen4_hash *hash = &config_of(model)->tables[0].hash;
    const int64_t multipliers[] = {23703573157769, 20109073645365, 8052911324071};
    assert_memory_equal(hash->multipliers, multipliers, sizeof multipliers);
    assert_int_equal(hash->sizes[0], 20000003);
    assert_int_equal(hash->sizes[1], 20000023);
    assert_int_equal(hash->sizes[15], 20000171);
    assert_int_equal(hash->offsets[15] + hash->sizes[15], 320001446);
    assert_int_equal(model->info.table_rows, 128 * 2500012);
    assert_int_equal(model->info.table_layers[0], 1); /* ple_layer_ids counts from 1 */
    expect_hash_vector(model);
    gl_model_close(model);
}

static bool restarts_after(const gl_model *model, int32_t token) {
    uint64_t first[HEADS], later[HEADS];
    const int32_t word = 1879;
    model->family->hash(model->config, NULL, 0, &word, 1, first);
    model->family->hash(model->config, (const int32_t[]){11, token}, 2, &word, 1, later);
    return memcmp(first, later, sizeof first) == 0;
}

static void only_the_first_eos_id_restarts_the_hash(void **state) {
    (void)state;
    write_config(RELEASE, "{}");
    write_text("generation_config.json", "{\"eos_token_id\": [248046, 248044]}");
    for (int listed = 0; listed < 2; listed++) {
        gl_model *model = open_model(".", true);
        assert_int_equal(model->info.eos_count, 2);
        assert_true(restarts_after(model, EOS));
        assert_false(restarts_after(model, IM_END));
        assert_false(restarts_after(model, 0));
        gl_model_close(model);
        write_text_config("{'eos_token_id': [248044, 248046]}");
    }
}

enum { FUSED = 1, SEPARATE = 2, SCALED = 4, ANY = 7 };
#define LAYER "PREFIX.layers.*."
#define HYPER LAYER "*_hyper_connection."
#define TABLE "PREFIX.layers.1.ple.ple_embedding."

/* The text tensors of the releases. */
static const struct {
    const char *pattern;
    uint32_t count;
    uint64_t shape[GL_MAX_TENSOR_DIMS];
    unsigned layouts;
} TENSORS[] = {
    {"PREFIX.embed_tokens.weight", 1, {248320, 2560}, ANY},
    {"lm_head.weight", 1, {248320, 2560}, ANY},
    {"PREFIX.hyper_connection_mixer.hc_norm.weight", 1, {10240}, ANY},
    {"PREFIX.hyper_connection_mixer.input_mix_weight_down.weight", 1, {320, 10240}, ANY},
    {"PREFIX.hyper_connection_mixer.input_mix_weight_up.weight", 1, {10240, 320}, ANY},
    {HYPER "hc_norm.weight", 96, {10240}, ANY},
    {HYPER "input_mix_weight_down.weight", 96, {320, 10240}, ANY},
    {HYPER "input_mix_weight_up.weight", 96, {10240, 320}, ANY},
    {HYPER "block_inject_weight.weight", 96, {4, 10240}, ANY},
    {LAYER "linear_attn.in_proj_qkv.weight", 36, {10240, 2560}, ANY},
    {LAYER "linear_attn.in_proj_z.weight", 36, {6144, 2560}, ANY},
    {LAYER "linear_attn.in_proj_[ab].weight", 72, {48, 2560}, ANY},
    {LAYER "linear_attn.conv1d.weight", 36, {10240, 1, 4}, ANY},
    {LAYER "linear_attn.A_log", 36, {48}, ANY},
    {LAYER "linear_attn.dt_bias", 36, {48}, ANY},
    {LAYER "linear_attn.norm.weight", 36, {128}, ANY},
    {LAYER "linear_attn.out_proj.weight", 36, {2560, 6144}, ANY},
    {LAYER "self_attn.q_proj.weight", 12, {12288, 2560}, ANY},
    {LAYER "self_attn.[kv]_proj.weight", 24, {512, 2560}, ANY},
    {LAYER "self_attn.o_proj.weight", 12, {2560, 6144}, ANY},
    {LAYER "self_attn.[qk]_norm.weight", 24, {256}, ANY},
    {LAYER "self_attn.indexer.index_qk_proj.weight", 12, {640, 2560}, ANY},
    {LAYER "self_attn.indexer.[qk]_layernorm.weight", 24, {128}, ANY},
    {LAYER "mlp.gate.weight", 48, {512, 2560}, ANY},
    {LAYER "mlp.experts.gate_up_proj", 48, {512, 1280, 2560}, FUSED},
    {LAYER "mlp.experts.down_proj", 48, {512, 2560, 640}, FUSED},
    {LAYER "mlp.experts.*.gate_proj.weight", 48 * 512, {640, 2560}, SEPARATE | SCALED},
    {LAYER "mlp.experts.*.up_proj.weight", 48 * 512, {640, 2560}, SEPARATE | SCALED},
    {LAYER "mlp.experts.*.down_proj.weight", 48 * 512, {2560, 640}, SEPARATE | SCALED},
    {LAYER "mlp.experts.*.gate_proj.weight_scale_inv", 48 * 512, {5, 20}, SCALED},
    {LAYER "mlp.experts.*.up_proj.weight_scale_inv", 48 * 512, {5, 20}, SCALED},
    {LAYER "mlp.experts.*.down_proj.weight_scale_inv", 48 * 512, {20, 5}, SCALED},
    {LAYER "mlp.shared_expert.gate_proj.weight", 48, {640, 2560}, ANY},
    {LAYER "mlp.shared_expert.up_proj.weight", 48, {640, 2560}, ANY},
    {LAYER "mlp.shared_expert.down_proj.weight", 48, {2560, 640}, ANY},
    {LAYER "mlp.shared_expert_gate.weight", 48, {1, 2560}, ANY},
    {"PREFIX.layers.1.ple.key_proj.weight", 1, {10240, 2560}, ANY},
    {"PREFIX.layers.1.ple.value_proj.weight", 1, {2560, 2560}, ANY},
    {"PREFIX.layers.1.ple.norm_key.weight", 1, {10240}, ANY},
    {"PREFIX.layers.1.ple.norm_query.weight", 1, {10240}, ANY},
    {"PREFIX.layers.1.ple.norm_conv.weight", 1, {10240}, ANY},
    {"PREFIX.layers.1.ple.conv1d.weight", 1, {10240, 1, 4}, ANY},
    {TABLE "layer_multipliers", 1, {3}, ANY},
    {TABLE "ngram_heads_vocab_sizes", 1, {16}, ANY},
    {TABLE "ngram_heads_offsets", 1, {16}, ANY},
    {TABLE "ngram_embedding.shard_*.weight", 128, {2500012, 160}, ANY},
    {TABLE "ngram_embedding.weight_scale", 1, {1}, SCALED},
};

typedef struct {
    const char *prefix;
    json_t *names;
    size_t last_row;
    uint32_t counts[GL_COUNT(TENSORS)];
    uint64_t experts, table, others; /* stored bytes */
} census;

static size_t row_of(const census *seen, const char *name) {
    size_t length = strlen(seen->prefix);
    gl_tensor_name plain = strncmp(name, seen->prefix, length) == 0
                               ? gl_name("PREFIX%s", name + length)
                               : gl_name("%s", name);
    /* Neighbours tend to be near each other, and no name matches two rows. */
    for (size_t i = 0; i < GL_COUNT(TENSORS); i++) {
        size_t row = (seen->last_row + GL_COUNT(TENSORS) - 4 + i) % GL_COUNT(TENSORS);
        if (fnmatch(TENSORS[row].pattern, plain.text, 0) == 0)
            return row;
    }
    fail_msg("no release has %s", name);
    return 0;
}

static gl_status count_tensor(void *context, const gl_tensor *tensor, gl_error *err) {
    (void)err;
    census *seen = context;
    assert_null(json_object_get(seen->names, tensor->name));
    json_object_set_new(seen->names, tensor->name, json_true());
    seen->last_row = row_of(seen, tensor->name);
    seen->counts[seen->last_row]++;
    uint64_t shape[GL_MAX_TENSOR_DIMS] = {0};
    uint64_t bytes = tensor->integers ? 8 : tensor->fp8 ? 1 : tensor->f32 ? 4 : 2;
    for (uint32_t i = 0, dims = gl_tensor_shape(tensor, shape); i < dims; i++)
        bytes *= shape[i];
    assert_memory_equal(shape, TENSORS[seen->last_row].shape, sizeof shape);
    *(strstr(tensor->name, ".experts.")           ? &seen->experts
      : strstr(tensor->name, ".ngram_embedding.") ? &seen->table
                                                  : &seen->others) += bytes;
    return GL_OK;
}

static census take_census(const char *prefix, unsigned layout) {
    gl_model *model = open_model(".", true);
    census seen = {.prefix = prefix, .names = json_object()};
    gl_error err;
    assert_int_equal(gl_model_list_tensors(model, count_tensor, &seen, &err), GL_OK);
    for (size_t i = 0; i < GL_COUNT(TENSORS); i++)
        if (seen.counts[i] != (TENSORS[i].layouts & layout ? TENSORS[i].count : 0))
            fail_msg("%u tensors match %s", seen.counts[i], TENSORS[i].pattern);
    json_decref(seen.names);
    gl_model_close(model);
    return seen;
}

static void each_layout_has_exactly_its_tensors(void **state) {
    (void)state;
    write_config(RELEASE, "{}");
    census bf16 = take_census("model.language_model", FUSED);
    expect_near((double)bf16.experts, 241.6e9, 0.05e9);
    expect_near((double)bf16.table, 102.4e9, 0.05e9);
    expect_near((double)bf16.others, 9.9e9, 0.05e9);

    write_config(RELEASE, FP8);
    census fp8 = take_census("model.language_model", SCALED);
    assert_int_equal(fp8.others, bf16.others);
    /* The published totals, in which the draft layer has a 49th set of experts. */
    assert_int_equal((bf16.experts - fp8.experts) / 48 * 49 + bf16.table - fp8.table,
                     359999963128 - 185502232570);

    write_text_config("{}");
    assert_int_equal(take_census("model", SEPARATE).experts, bf16.experts);
}

/* The pages have no room for raw indexer keys, so no step can pool old blocks again. */
static void a_sequence_keeps_its_state_and_one_key_for_each_block(void **state) {
    (void)state;
    gl_model *model = open_model(RELEASE, true);
    gl_cache_cost cost = gl_model_cache_cost(model, GL_BF16, 0, 48);
    assert_int_equal(cost.kv_bytes, 24 * 1024 + 12 * 128 * sizeof(gl_bf16) / 4);
    /* Drafts need 8 more rows of each history, a log for each head, and 11 raw keys. */
    size_t for_drafts = 37 * 8 * 10240 + 36 * 48 * (4 + 7 * 260) + 12 * 11 * 128;
    assert_int_equal(cost.state_bytes,
                     (36 * (48 * 128 * 128 + 3 * 10240) + 9 * 10240 + for_drafts) * 4);
    assert_int_equal(gl_model_cache_cost(model, GL_BF16, 0, 3).kv_bytes, 0);
    assert_int_equal(gl_model_cache_cost(model, GL_BF16, 3, 4).state_bytes, 11 * 128 * 4);
    assert_int_equal(model->info.stream_width, 10240);
    gl_model_close(model);
}

static void expect_attention_in(const char *changes, uint32_t layers) {
    write_config(SLICE, changes);
    gl_model *model = open_model(".", true);
    for (uint32_t i = 0; i < 4; i++)
        assert_int_equal(config_of(model)->attends[i], layers >> i & 1U);
    gl_model_close(model);
}

static void the_spellings_of_layer_types(void **state) {
    (void)state;
    expect_attention_in("{}", 0x8);
    expect_attention_in("{'layer_types': ['indexed_attention', 'linear_attention',"
                        " 'qwen_sparse_attention', 'full_attention']}",
                        0xD);
    expect_attention_in("{'layer_types': null, 'full_attention_interval': 3}", 0x4);
    expect_attention_in("{'layer_types': null, 'full_attention_interval': null}", 0x8);
}

static void bad_configs_are_refused_by_name(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'hidden_size': null}", "config.json: hidden_size is missing"},
        {"{'hc_count': 1}", "hc_count is 1"},
        {"{'num_experts_per_tok': 129}", "num_experts_per_tok is 129"},
        {"{'linear_num_value_heads': 40}", "not a multiple of linear_num_key_heads"},
        {"{'num_key_value_heads': 5}", "not a multiple of num_key_value_heads"},
        {"{'layer_types': ['linear_attention']}", "layer_types must list"},
        {"{'layer_types': [1, 2, 3, 4]}", "layer_types[0]"},
        {"{'layer_types': null, 'full_attention_interval': 0}", "full_attention_interval is 0"},
        {"{'hidden_act': 'gelu'}", "hidden_act"},
        {"{'output_gate_type': 'tanh'}", "output_gate_type"},
        {"{'attention_bias': true}", "attention_bias"},
        {"{'norm_topk_prob': 'no'}", "norm_topk_prob"},
        {"{'rope_parameters': {'rope_theta': 1e7, 'partial_rotary_factor': 0.02}}", "in pairs"},
        {"{'rope_parameters': {'rope_theta': 1e7, 'rope_type': 'longrope'}}", "longrope"},
        {"{'rope_parameters': 4}", "rope_parameters: it must be an object"},
        {"{'indexer_kv_heads': 2}", "indexer_kv_heads is 2"},
        {"{'indexer_head_dim': 32}", "indexer_head_dim is 32, but must be from 64"},
        {"{'indexer_budget': 2047}", "not a multiple of indexer_compress_ratio"},
        {"{'indexer_compress_ratio': 3}", "indexer_compress_ratio is 3"},
        {"{'ple_layer_ids': [0]}", "ple_layer_ids[0]"},
        {"{'ple_layer_ids': [2, 4]}", "ple_layer_ids[1] must be a linear_attention layer"},
        {"{'ple_layer_ids': [5]}", "ple_layer_ids[0]"},
        {"{'ple_layer_ids': 2}", "ple_layer_ids must be a list"},
        {"{'ple_embed_dim': 2561}", "does not divide among the 16 n-gram heads"},
        {"{'ngram_size': 1}", "ngram_size is 1"},
        {"{'heads_per_ngram': 33}", "heads_per_ngram is 33"},
        {"{'ngram_vocab_size_base': 0}", "ngram_vocab_size_base is 0"},
        {"{'split_ngram_parts': 0}", "split_ngram_parts is 0"},
        {"{'seed': 1.5}", "seed must be a whole number"},
        {"{'eos_token_id': []}", "eos_token_id"},
        {"{'eos_token_id': 32768}", "eos_token_id"},
        {"{'text_config': {}}", "text_config: indexer_n_heads is missing"},
    };
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        write_config(SLICE, cases[i][0]);
        expect_refusal(".", true, cases[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_hash_at_real_sizes),
        SCRATCH_TEST(only_the_first_eos_id_restarts_the_hash),
        SCRATCH_TEST(each_layout_has_exactly_its_tensors),
        cmocka_unit_test(a_sequence_keeps_its_state_and_one_key_for_each_block),
        SCRATCH_TEST(the_spellings_of_layer_types),
        SCRATCH_TEST(bad_configs_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
