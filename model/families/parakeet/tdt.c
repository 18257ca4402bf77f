#include "model/families/parakeet/tdt.h"

#include <math.h>

#include "base/memory.h"

/* A GPU takes this many decisions before the host looks whether the clips have ended. */
enum { GPU_BURST = 8 };

_Static_assert(1 << (GL_TDT_GRAPHS - 1) == GL_MAX_CLIPS, "each batch has its graph");

static const int32_t *load_tokens(gl_loader *loader, int32_t token) {
    int32_t tokens[GL_MAX_CLIPS];
    for (size_t i = 0; i < GL_MAX_CLIPS; i++)
        tokens[i] = token;
    return gl_load_constants(loader, tokens, GL_MAX_CLIPS);
}

static gl_affine load_gates(gl_loader *loader, uint32_t width, const char *kind, uint32_t layer) {
    return gl_load_unquantized_affine(
        loader,
        gl_linear_tensor(4 * (uint64_t)width, width, 1, "decoder.lstm.weight_%s_l%u", kind, layer));
}

gl_tdt gl_load_tdt(gl_loader *loader, const gl_parakeet_config *config) {
    uint32_t width = config->tdt.width, outputs = config->vocab + config->tdt.duration_count;
    gl_tdt tdt = {.embedding =
                      gl_load_embedding(loader, gl_linear_tensor(config->vocab, width, sqrt(width),
                                                                 "decoder.embedding.weight"))};
    for (uint32_t i = 0; i < config->tdt.lstm_layers; i++) {
        tdt.lstm_inputs[i] = load_gates(loader, width, "ih", i);
        tdt.lstm_states[i] = load_gates(loader, width, "hh", i);
    }
    tdt.predictor = gl_load_unquantized_affine(
        loader, gl_module_weight("decoder.decoder_projector", width, width, 0));
    tdt.joint =
        gl_load_unquantized_affine(loader, gl_module_weight("joint.head", outputs, width, 0));
    tdt.durations = gl_load_constants(loader, config->tdt.durations, config->tdt.duration_count);
    tdt.no_tokens = load_tokens(loader, -1);
    tdt.blanks = load_tokens(loader, config->speech.blank);
    return tdt;
}

/* Returns the exponent of the least power of two that holds `clips`. */
static uint32_t size_class(uint32_t clips) {
    uint32_t exponent = 0;
    while (1U << exponent < clips)
        exponent++;
    return exponent;
}

static gl_tdt_batch load_batch(gl_loader *loader, const gl_parakeet_config *config,
                               uint32_t clips) {
    gl_tdt_batch batch = {.clips = 1U << size_class(clips)};
    size_t rows = batch.clips, layers = config->tdt.lstm_layers;
    size_t act_bytes = config->tdt.width * gl_dtype_size(loader->act);
    size_t f32_bytes = config->tdt.width * sizeof(float);
    batch.hidden = gl_load_buffer(loader, layers * rows, act_bytes);
    batch.cells = gl_load_buffer(loader, layers * rows, f32_bytes);
    batch.predicted = gl_load_buffer(loader, rows, f32_bytes);
    batch.input = gl_load_buffer(loader, rows, act_bytes);
    batch.gates = gl_load_buffer(loader, rows, 4 * f32_bytes);
    batch.logits =
        gl_load_buffer(loader, rows, (config->vocab + config->tdt.duration_count) * sizeof(float));
    batch.tokens = gl_load_buffer(loader, rows, sizeof(int32_t));
    batch.cursors = gl_load_buffer(loader, rows, sizeof(gl_tdt_cursor));
    batch.pinned_cursors = gl_load_pinned(loader, rows, sizeof(gl_tdt_cursor));
    return batch;
}

gl_tdt_buffers gl_load_tdt_buffers(gl_loader *loader, const gl_parakeet_config *config,
                                   uint32_t frames, uint32_t clips) {
    size_t emission_bytes = config->tdt.max_symbols * sizeof(gl_emission);
    gl_tdt_buffers buffers = {.pinned_emissions = gl_load_pinned(loader, frames, emission_bytes)};
    buffers.encoded = gl_load_buffer(loader, frames, config->tdt.width * sizeof(float));
    buffers.emissions = gl_load_buffer(loader, frames, emission_bytes);
    buffers.batch = load_batch(loader, config, clips);
    return buffers;
}

typedef struct {
    gl_device *device;
    const gl_parakeet_config *config;
    const gl_tdt *tdt;
    gl_tdt_buffers *buffers;
    gl_tdt_batch *batch;
    uint32_t rows; /* the cursors after these have ended */
} search;

static void *hidden_of(const search *self, uint32_t layer) {
    return gl_row_of(self->batch->hidden, (size_t)layer * self->batch->clips,
                     self->config->tdt.width * gl_dtype_size(self->device->dtype));
}

static float *cells_of(const search *self, uint32_t layer) {
    return self->batch->cells + (size_t)layer * self->batch->clips * self->config->tdt.width;
}

static void embed(const search *self, const int32_t *tokens, void *out, gl_dtype dtype) {
    const gl_embedding *embedding = &self->tdt->embedding;
    self->device->gather(self->device, GL_STREAM_MAIN,
                         &(gl_gather_op){.out = out,
                                         .table = embedding->rows,
                                         .index = tokens,
                                         .out_dtype = dtype,
                                         .table_dtype = embedding->dtype,
                                         .rows = self->rows,
                                         .width = gl_cut_total(&embedding->columns),
                                         .scale = 1});
}

static void multiply(const search *self, const gl_affine *affine, const void *in,
                     gl_epilogue epilogue, float *out) {
    gl_run_affine(
        self->device, affine,
        (gl_matmul_op){
            .out = out, .in = in, .rows = self->rows, .epilogue = epilogue, .add_scale = 1});
}

/* Runs the prediction network. A row whose token is negative keeps its state, and so its
 * prediction. */
static void predict(const search *self, const int32_t *tokens) {
    const gl_tdt_batch *batch = self->batch;
    const void *in = batch->input;
    embed(self, tokens, batch->input, self->device->dtype);
    for (uint32_t i = 0; i < self->config->tdt.lstm_layers; in = hidden_of(self, i++)) {
        multiply(self, &self->tdt->lstm_inputs[i], in, GL_STORE_F32, batch->gates);
        multiply(self, &self->tdt->lstm_states[i], hidden_of(self, i), GL_ADD_F32, batch->gates);
        self->device->lstm(self->device, GL_STREAM_MAIN,
                           &(gl_lstm_op){hidden_of(self, i), cells_of(self, i), batch->gates,
                                         tokens, self->rows, self->config->tdt.width});
    }
    multiply(self, &self->tdt->predictor, in, GL_STORE_F32, batch->predicted);
}

static void start_clips(const search *self) {
    for (uint32_t i = 0; i < self->config->tdt.lstm_layers; i++) {
        embed(self, self->tdt->no_tokens, hidden_of(self, i), self->device->dtype);
        embed(self, self->tdt->no_tokens, cells_of(self, i), GL_F32);
    }
    predict(self, self->tdt->blanks);
}

static void decide(const search *self) {
    gl_device *device = self->device;
    const gl_parakeet_config *config = self->config;
    const gl_tdt_batch *batch = self->batch;
    device->tdt_join(device, GL_STREAM_MAIN,
                     &(gl_tdt_join_op){batch->input, self->buffers->encoded, batch->predicted,
                                       batch->cursors, self->rows, config->tdt.width});
    multiply(self, &self->tdt->joint, batch->input, GL_STORE_F32, batch->logits);
    device->tdt_advance(device, GL_STREAM_MAIN,
                        &(gl_tdt_advance_op){.cursors = batch->cursors,
                                             .emissions = self->buffers->emissions,
                                             .tokens = batch->tokens,
                                             .logits = batch->logits,
                                             .durations = self->tdt->durations,
                                             .rows = self->rows,
                                             .vocab = config->vocab,
                                             .duration_count = config->tdt.duration_count,
                                             .max_symbols = config->tdt.max_symbols,
                                             .blank = config->speech.blank});
}

static void queue_burst(const search *self) {
    for (int i = 0; i < GPU_BURST; i++) {
        decide(self);
        predict(self, self->batch->tokens);
    }
}

static void replay_burst(const search *self) {
    gl_graph **graph = &self->batch->graphs[size_class(self->rows)];
    if (!*graph) {
        self->device->begin_graph(self->device);
        queue_burst(self);
        *graph = self->device->end_graph(self->device);
    }
    self->device->replay(self->device, *graph);
}

static uint64_t count_emitted(const search *self) {
    uint64_t emitted = 0;
    for (uint32_t i = 0; i < self->rows; i++)
        emitted += self->batch->pinned_cursors[i].emitted;
    return emitted;
}

/* A GPU takes a power of two of rows, so that few graphs serve. */
static uint32_t rows_for(const gl_device *device, uint32_t clips) {
    return device->kind == GL_DEVICE_CUDA && clips ? 1U << size_class(clips) : clips;
}

static gl_status run_to_the_end(search *self, const gl_speech_pass *pass, gl_error *err) {
    gl_device *device = self->device;
    gl_tdt_cursor *cursors = self->batch->pinned_cursors;
    bool gpu = device->kind == GL_DEVICE_CUDA;
    while (self->rows > 0) {
        uint64_t emitted = count_emitted(self);
        (!gpu ? decide : pass->graphs ? replay_burst : queue_burst)(self);
        device->download(device, GL_STREAM_MAIN, cursors, self->batch->cursors,
                         self->rows * sizeof *cursors);
        GL_TRY(pass->links->finish(pass->links, GL_STREAM_MAIN, err));
        if (!gpu && count_emitted(self) > emitted)
            predict(self, self->batch->tokens);
        uint32_t open = self->rows;
        while (open > 0 && cursors[open - 1].frame >= cursors[open - 1].frames)
            open--;
        self->rows = rows_for(device, open);
    }
    return GL_OK;
}

/* Puts the longest clip first, so that the batch shrinks from its end. `parts` gets the part that
 * each cursor is for. */
static void place_cursors(const search *self, const gl_decoding *decoding, uint32_t *parts) {
    gl_tdt_cursor *cursors = self->batch->pinned_cursors;
    memset(cursors, 0, self->rows * sizeof *cursors);
    for (uint32_t i = 0, row = 0; i < decoding->pass->count; row += decoding->frames[i++].count) {
        uint32_t frames = decoding->frames[i].count, at = i;
        for (; at > 0 && cursors[at - 1].frames < frames; at--) {
            cursors[at] = cursors[at - 1];
            parts[at] = parts[at - 1];
        }
        cursors[at] = (gl_tdt_cursor){.first_row = row,
                                      .frames = frames,
                                      .first_emission = row * self->config->tdt.max_symbols};
        parts[at] = i;
    }
}

gl_status gl_run_tdt(const gl_tdt *tdt, const gl_parakeet_config *config, gl_tdt_buffers *buffers,
                     const gl_decoding *decoding, gl_clip_tokens *heard, gl_error *err) {
    const gl_speech_pass *pass = decoding->pass;
    gl_device *device = pass->device;
    search self = {device, config, tdt, buffers, &buffers->batch, rows_for(device, pass->count)};
    gl_tdt_cursor *cursors = buffers->batch.pinned_cursors;
    uint32_t parts[GL_MAX_CLIPS] = {0}, first_frame = decoding->frames[0].first;
    place_cursors(&self, decoding, parts);
    if (first_frame == 0)
        start_clips(&self);
    else
        cursors->frame = buffers->overshoot;
    device->upload(device, GL_STREAM_MAIN, buffers->batch.cursors, cursors,
                   self.rows * sizeof *cursors);
    GL_TRY(run_to_the_end(&self, pass, err));
    buffers->overshoot = cursors->frame - cursors->frames;

    for (uint32_t i = 0; i < pass->count; i++) {
        gl_emission *out = buffers->pinned_emissions + cursors[i].first_emission;
        heard[parts[i]] = (gl_clip_tokens){out, cursors[i].emitted};
        if (cursors[i].emitted > 0)
            device->download(device, GL_STREAM_MAIN, out,
                             buffers->emissions + cursors[i].first_emission,
                             cursors[i].emitted * sizeof *out);
    }
    GL_TRY(pass->links->finish(pass->links, GL_STREAM_MAIN, err));
    for (uint32_t i = 0; first_frame > 0 && i < cursors->emitted; i++)
        buffers->pinned_emissions[i].frame += first_frame;
    return GL_OK;
}
