/* stage.c: a Llama's tensors and its forward pass. */
#include <math.h>

#include "base/memory.h"
#include "model/blocks/head.h"
#include "model/families/llama/llama.h"

#define EMBEDDING "model.embed_tokens"
#define HEAD "lm_head.weight"

typedef struct {
    gl_norm attention_norm, ffn_norm;
    gl_gqa attention;
    gl_ffn ffn;
} layer_weights;

typedef struct {
    gl_stage_plan plan;
    gl_embedding embedding;
    gl_norm last_norm;
    gl_head head;
    gl_gqa_work attention;
    void *normed, *ffn_hidden;
    float *ffn_sums; /* only with biases */
    layer_weights layers[];
} llama_stage;

static gl_status inspect(void *opaque, gl_checkpoint *checkpoint, gl_model_info *info,
                         gl_error *err) {
    (void)info, (void)err;
    gl_llama_config *config = opaque;
    config->tied = gl_head_stays_tied(checkpoint, EMBEDDING, config->tied);
    return GL_OK;
}

static gl_tensor_name in_layer(uint32_t layer, const char *part) {
    return gl_name("model.layers.%u.%s", layer, part);
}

static layer_weights load_layer(const gl_llama_config *config, gl_loader *loader, uint32_t number,
                                float *ffn_sums) {
    layer_weights layer;
    layer.attention_norm =
        gl_load_norm(loader, in_layer(number, "input_layernorm").text, config->width, config->eps);
    layer.attention = gl_load_gqa(loader, in_layer(number, "self_attn").text, &config->attention);
    layer.ffn_norm = gl_load_norm(loader, in_layer(number, "post_attention_layernorm").text,
                                  config->width, config->eps);
    gl_tensor_name ffn = in_layer(number, "mlp");
    layer.ffn =
        config->ffn_biased
            ? gl_load_biased_ffn(loader, ffn.text, config->width, config->ffn_width, ffn_sums)
            : gl_load_split_ffn(loader, ffn.text, config->width, config->ffn_width);
    return layer;
}

static void *load_stage(const void *opaque, const gl_stage_plan *plan, gl_loader *loader) {
    const gl_llama_config *config = opaque;
    uint32_t width = config->width;
    llama_stage *stage =
        gl_alloc(1, sizeof *stage + (plan->end_layer - plan->first_layer) * sizeof *stage->layers);
    stage->plan = *plan;
    loader->tp = gl_plan_tp(plan);
    size_t act = gl_dtype_size(loader->act);
    stage->normed = gl_load_buffer(loader, plan->rows, width * act);
    stage->ffn_hidden = gl_load_ffn_work(loader, width, config->ffn_width, plan->rows);
    if (config->ffn_biased)
        stage->ffn_sums = gl_load_buffer(loader, plan->rows, 2 * sizeof(float) * config->ffn_width);
    stage->attention = gl_load_gqa_work(loader, &config->attention, plan->rows);
    gl_tensor embedding =
        gl_linear_tensor(config->vocab, width, config->tied ? 2 : sqrt(width), EMBEDDING ".weight");
    if (plan->embedding)
        stage->embedding = gl_load_embedding(loader, embedding);
    for (uint32_t i = plan->first_layer; i < plan->end_layer && gl_loader_ok(loader); i++)
        stage->layers[i - plan->first_layer] = load_layer(config, loader, i, stage->ffn_sums);
    if (plan->head) {
        stage->last_norm = gl_load_norm(loader, "model.norm", width, config->eps);
        stage->head = gl_load_head(
            loader, config->tied ? embedding : gl_linear_tensor(config->vocab, width, 2, HEAD),
            plan->rows);
    }
    return stage;
}

/* The first stage writes the embedding to x, the residual stream; later stages get x from the one
 * before. Each layer adds attention over the normalised x, and then the feed-forward network over x
 * normalised again. Both add straight into x from their last product, which saves a pass over it.
 * The last stage ends with the final norm, and leaves the head to `logits`, since most rows of a
 * prompt need none. */
static void forward(const void *opaque, const gl_pass *pass) {
    const llama_stage *stage = opaque;
    if (stage->plan.embedding)
        gl_run_embedding(&stage->embedding, pass, 1, pass->x);
    for (uint32_t i = 0; i < stage->plan.end_layer - stage->plan.first_layer; i++) {
        const layer_weights *layer = &stage->layers[i];
        gl_run_norm(&layer->attention_norm, pass, NULL, stage->normed);
        gl_run_gqa(&layer->attention, &stage->attention, pass, i, stage->normed, GL_ADD_F32,
                   pass->x);
        gl_run_norm(&layer->ffn_norm, pass, NULL, stage->normed);
        gl_run_ffn(&layer->ffn, pass, stage->normed, stage->ffn_hidden);
    }
    if (stage->plan.head)
        gl_run_norm(&stage->last_norm, pass, NULL, stage->normed);
}

static float *logits(const void *opaque, const gl_pass *pass, const int32_t *row_indexes,
                     uint32_t first, uint32_t count) {
    const llama_stage *stage = opaque;
    return gl_run_head(&stage->head, pass, stage->normed, row_indexes, first, count);
}

static gl_context_cost count_context(const void *opaque, uint32_t layer, gl_dtype act, gl_tp tp) {
    (void)layer;
    return gl_gqa_context_cost(&((const gl_llama_config *)opaque)->attention, act, tp);
}

static gl_layer_schedule schedule(const void *opaque, uint32_t layer) {
    (void)opaque, (void)layer;
    return (gl_layer_schedule){.products = 4, .attentions = 1, .small_kernels = 3};
}

const gl_family gl_llama_family = {
    .architectures = (const char *const[]){"LlamaForCausalLM", NULL},
    .model_types = (const char *const[]){"llama", NULL},
    .defaults = "{\"vocab_size\": 32000, \"hidden_size\": 4096, \"intermediate_size\": 11008,"
                " \"num_hidden_layers\": 32, \"num_attention_heads\": 32,"
                " \"max_position_embeddings\": 2048, \"rms_norm_eps\": 1e-6}",
    .extras = (const char *const[]){NULL},
    .fp8 = {(const char *const[]){"model.layers.*", NULL}, .f32_scales = true},
    .read_config = gl_llama_read_config,
    .inspect = inspect,
    .count_context = count_context,
    .schedule = schedule,
    .load_stage = load_stage,
    .forward = forward,
    .logits = logits,
};
