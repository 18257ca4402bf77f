/* stage.c: a Parakeet's part of the pipeline: its buffers, and the order of a step's work. */
#include "base/memory.h"
#include "model/families/parakeet/decoder.h"
#include "model/families/parakeet/piece.h"
#include "model/families/parakeet/positions.h"
#include "model/families/parakeet/subsampling.h"

_Static_assert((int)GL_MOST_PIECE_WINDOW <= GL_KEPT_REACH, "a piece's positions are kept");

/* These buffers grow with a step. Each kind of step has its own, and a host's memory is not
 * resident until a step of that kind has used it. */
typedef struct {
    float *x;
    void *qkv, *mixed; /* act, of three widths and of one; the first is used for scratch too */
    void *positions;   /* NULL if all that its clips can need are kept */
    gl_decoder_buffers decoder;
} step_buffers;

typedef struct {
    const gl_parakeet_config *config;
    gl_stage_plan plan;
    uint32_t layers;
    gl_subsampling subsampling;
    gl_decoder decoder;
    gl_conformer_work work;
    gl_position_cache positions;
    step_buffers for_clips, for_pieces, for_long_clip;
    void *kept; /* for each layer, between pieces */
    gl_conformer blocks[];
} parakeet_stage;

typedef struct {
    uint32_t frames, clips;
    uint32_t extra_x_rows, extra_rows;
} buffer_sizes;

static step_buffers load_step_buffers(const parakeet_stage *stage, gl_loader *loader,
                                      buffer_sizes size) {
    size_t width = stage->config->width, row = width * gl_dtype_size(loader->act);
    size_t frames = size.frames;
    step_buffers made = {
        .x = gl_load_buffer(loader, frames + size.extra_x_rows, width * sizeof(float))};
    made.qkv = gl_load_buffer(loader, frames + size.extra_rows, 3 * row);
    made.mixed = gl_load_buffer(loader, frames + size.extra_rows, row);
    if (size.extra_rows == 0 && frames > GL_KEPT_REACH)
        made.positions = gl_load_buffer(loader, 2 * frames, row);
    if (stage->plan.head)
        made.decoder = gl_load_decoder_buffers(loader, stage->config, size.frames, size.clips);
    return made;
}

static void load_buffers(parakeet_stage *stage, gl_loader *loader) {
    const gl_parakeet_config *config = stage->config;
    uint32_t rows = stage->plan.rows;
    uint32_t most_lag = stage->layers * (GL_MOST_PIECE_WINDOW + config->speech.filter_reach);
    stage->work = gl_load_conformer_work(loader, config, rows);
    stage->positions = gl_load_position_cache(loader, config->width, stage->layers);
    stage->for_clips = load_step_buffers(
        stage, loader, (buffer_sizes){.frames = rows, .clips = GL_MIN(rows, GL_MAX_CLIPS)});
    stage->for_pieces = load_step_buffers(
        stage, loader, (buffer_sizes){rows, 1, most_lag, gl_piece_extra_rows(config)});
    stage->kept = gl_load_buffer(loader, stage->layers, gl_piece_kept_bytes(config, loader->act));
}

static void *load_stage(const void *config, const gl_stage_plan *plan, gl_loader *loader) {
    uint32_t layers = plan->end_layer - plan->first_layer;
    parakeet_stage *stage = gl_alloc(1, sizeof *stage + layers * sizeof *stage->blocks);
    stage->config = config;
    stage->plan = *plan;
    stage->layers = layers;
    if (plan->embedding)
        gl_load_subsampling(&stage->subsampling, loader, config, plan->rows);
    for (uint32_t i = 0; i < layers && gl_loader_ok(loader); i++)
        stage->blocks[i] = gl_load_conformer(loader, config, plan->first_layer + i);
    if (plan->head)
        stage->decoder = gl_load_decoder(loader, config, plan->rows);
    load_buffers(stage, loader);
    return stage;
}

static void load_long_clip_buffers(void *opaque, uint32_t frames, gl_loader *loader) {
    parakeet_stage *stage = opaque;
    stage->for_long_clip =
        load_step_buffers(stage, loader, (buffer_sizes){.frames = frames, .clips = 1});
}

static step_buffers *buffers_for(parakeet_stage *stage, const gl_speech_pass *pass) {
    if (pass->parts->piece_frames > 0)
        return &stage->for_pieces;
    bool is_long = gl_frames_of(pass->parts->mel_frames) > stage->plan.rows;
    return is_long ? &stage->for_long_clip : &stage->for_clips;
}

/* Row 0 is for the first frame that leaves the stage. */
static float *piece_row(const parakeet_stage *stage, gl_clip_part part, int64_t frame) {
    int64_t leaving = gl_piece_start(&stage->config->speech, part, stage->plan.end_layer);
    return stage->for_pieces.x + (frame - leaving) * stage->config->width;
}

static gl_speech_rows find_rows(void *opaque, const gl_speech_pass *pass, uint32_t layers) {
    parakeet_stage *stage = opaque;
    gl_speech_rows rows = {.x = buffers_for(stage, pass)->x};
    for (uint32_t i = 0; i < pass->count; i++) {
        gl_frame_range frames = gl_frames_after(&stage->config->speech, pass->parts[i], layers);
        rows.count += frames.count;
        if (pass->parts[i].piece_frames > 0 && frames.count > 0)
            rows.x = piece_row(stage, pass->parts[i], frames.first);
    }
    return rows;
}

static gl_reach widest_reach(const gl_speech_pass *pass) {
    gl_reach widest = {0};
    for (const gl_clip_part *part = pass->parts; part < pass->parts + pass->count; part++) {
        gl_reach reach = gl_mask_reach(part->mask, gl_frames_of(part->mel_frames));
        widest = (gl_reach){GL_MAX(widest.past, reach.past), GL_MAX(widest.future, reach.future)};
    }
    return widest;
}

static void encode_clips(parakeet_stage *stage, const gl_speech_pass *pass, gl_reach reach) {
    const step_buffers *in = buffers_for(stage, pass);
    const gl_conformer_work *work = &stage->work;
    gl_clip_span clips[GL_MAX_CLIPS];
    uint32_t rows = 0;
    for (uint32_t i = 0; i < pass->count; rows += clips[i++].rows)
        clips[i] = (gl_clip_span){.first_row = rows,
                                  .rows = gl_frames_of(pass->parts[i].mel_frames),
                                  .mask = pass->parts[i].mask};
    for (uint32_t i = 0; i < stage->layers; i++) {
        const gl_conformer *block = &stage->blocks[i];
        gl_positions positions =
            gl_reach_is_kept(reach)
                ? gl_kept_positions(&stage->positions, i)
                : gl_make_positions(&stage->positions, block, reach, in->qkv, in->positions);
        gl_conformer_open(block, work, in->x, in->qkv, rows);
        gl_conformer_attend(block, work, in->mixed, in->qkv, positions, clips, pass->count);
        gl_conformer_gate(block, work, in->x, in->mixed, in->qkv, rows);
        gl_conformer_convolve(block, work, in->mixed, in->qkv, clips, pass->count);
        gl_conformer_close(block, work, in->x, in->mixed, rows);
    }
}

static void encode_piece(const parakeet_stage *stage, const gl_speech_pass *pass) {
    gl_piece piece = {
        .part = pass->parts[0], .qkv = stage->for_pieces.qkv, .mixed = stage->for_pieces.mixed};
    size_t kept_bytes = gl_piece_kept_bytes(stage->config, pass->device->dtype);
    for (uint32_t i = 0; i < stage->layers; i++) {
        piece.start =
            gl_piece_start(&stage->config->speech, piece.part, stage->plan.first_layer + i);
        piece.x = piece_row(stage, piece.part, piece.start);
        piece.kept = gl_row_of(stage->kept, i, kept_bytes);
        piece.positions = gl_kept_positions(&stage->positions, i);
        gl_run_piece(&stage->blocks[i], &stage->work, &piece);
    }
}

/* The first stage subsamples the features into frames; later stages get frames from the one before.
 * Then the layers' projected positions are extended to the step's longest reach, once, since they
 * depend on no audio. Whole clips pass through each block together, so that its weights are read
 * once for all. A piece of a long clip goes alone, and each block keeps the frames that the next
 * piece needs. The last stage then calls `decode`. */
static gl_status encode(void *opaque, const gl_speech_pass *pass, gl_error *err) {
    parakeet_stage *stage = opaque;
    if (stage->plan.embedding)
        GL_TRY(gl_run_subsampling(&stage->subsampling, pass, &stage->config->speech,
                                  find_rows(stage, pass, 0).x, err));
    gl_reach reach = widest_reach(pass);
    if (gl_reach_is_kept(reach))
        gl_extend_positions(&stage->positions, stage->blocks, stage->layers, reach,
                            buffers_for(stage, pass)->qkv);
    if (pass->parts->piece_frames > 0)
        encode_piece(stage, pass);
    else
        encode_clips(stage, pass, reach);
    return GL_OK;
}

static gl_status decode(void *opaque, const gl_speech_pass *pass, gl_clip_tokens *heard,
                        gl_error *err) {
    parakeet_stage *stage = opaque;
    gl_speech_rows rows = find_rows(stage, pass, stage->plan.end_layer);
    if (rows.count == 0) { /* a clip's first pieces do not reach the last layer */
        *heard = (gl_clip_tokens){0};
        return pass->links->finish(pass->links, GL_STREAM_MAIN, err);
    }
    gl_decoding decoding = {.pass = pass};
    for (uint32_t i = 0; i < pass->count; i++)
        decoding.frames[i] =
            gl_frames_after(&stage->config->speech, pass->parts[i], stage->plan.end_layer);
    return gl_run_decoder(&stage->decoder, &buffers_for(stage, pass)->decoder, &decoding, rows,
                          heard, err);
}

/* A score has a term for the key and one for its offset, and then the value is added. */
static gl_context_cost count_context(const void *config, uint32_t layer, gl_dtype act, gl_tp tp) {
    (void)layer, (void)act, (void)tp;
    return (gl_context_cost){.key_flops = 3 * 2.0 * ((const gl_parakeet_config *)config)->width};
}

const gl_family gl_parakeet_family = {
    .architectures = (const char *const[]){"ParakeetForCTC", "ParakeetForTDT", NULL},
    .model_types = (const char *const[]){"parakeet_ctc", "parakeet_tdt", NULL},
    .extras = (const char *const[]){"encoder.layers.*.conv.norm.num_batches_tracked", NULL},
    .fp8 = {(const char *const[]){"encoder.layers.*", NULL}, .f32_scales = true},
    .read_config = gl_parakeet_read_config,
    .count_context = count_context,
    .load_stage = load_stage,
    .speech = &(const gl_speech_family){load_long_clip_buffers, find_rows, encode, decode},
};
