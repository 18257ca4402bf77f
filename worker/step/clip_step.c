#include "worker/step/clip_step.h"

#include <stdlib.h>

#include "base/memory.h"

void gl_clip_step_init(gl_clip_step *self, const gl_worker_context *ctx, void *weights,
                       gl_stage_io *stage_io) {
    *self = (gl_clip_step){.ctx = ctx,
                           .weights = weights,
                           .stage_io = stage_io,
                           .pass = {.device = ctx->device,
                                    .links = stage_io->links,
                                    .graphs = ctx->setup->graphs && ctx->device->begin_graph}};
}

gl_status gl_clip_step_allocate(gl_clip_step *self, const gl_start_message *sizes, gl_error *err) {
    const gl_worker_context *ctx = self->ctx;
    gl_loader loader = gl_model_loader(ctx->model, ctx->device->dtype);
    loader.device = ctx->device;
    self->long_frames = sizes->kv_pages * GL_PAGE_TOKENS;
    ctx->model->family->speech->load_long_clip_buffers(self->weights, self->long_frames, &loader);
    if (gl_loader_ok(&loader))
        return GL_OK;
    *err = loader.error;
    return gl_fail_within(err, "the room for a whole clip (--kv-tokens)");
}

void gl_clip_step_free(gl_clip_step *self) {
    free(self->result.emissions.data);
}

static bool part_is_valid(const gl_worker_context *ctx, gl_clip_part part) {
    uint32_t frames = gl_frames_of(part.mel_frames);
    return frames > 0 && frames <= ctx->setup->max_context && part.mask.kind <= GL_MASK_CHUNKED &&
           (part.mask.left | part.mask.right) <= INT32_MAX &&
           (part.piece_frames == 0 ||
            (gl_allows_pieces(part.mask) && part.piece_frames <= ctx->plan.rows));
}

static bool has_features(const gl_worker_context *ctx, const Gramline__Control__ClipStep *step,
                         size_t index, gl_clip_part part) {
    const gl_speech_info *speech = &ctx->model->info.speech;
    gl_frame_range mel = gl_mel_frames_for(part, gl_frames_after(speech, part, 0));
    return index < step->n_features &&
           step->features[index].len == sizeof(float) * mel.count * speech->mel_bins;
}

/* Fills the pass's parts and features. Fails unless they fit the buffers. */
static gl_status read_clips(gl_clip_step *self, const Gramline__Control__ClipStep *clips,
                            gl_error *err) {
    const gl_worker_context *ctx = self->ctx;
    if (!clips || clips->n_parts == 0 || clips->n_parts > GL_MAX_CLIPS)
        return gl_fail(err, GL_INTERNAL, "a step has no clips, or too many");
    gl_speech_pass *pass = &self->pass;
    pass->count = (uint32_t)clips->n_parts;
    uint32_t whole_frames = 0;
    for (uint32_t i = 0; i < pass->count; i++) {
        const Gramline__Control__ClipPart *sent = clips->parts[i];
        gl_clip_part part = pass->parts[i] =
            (gl_clip_part){sent->mel_frames,
                           {(gl_mask_kind)sent->mask, sent->left, sent->right},
                           sent->piece_start,
                           sent->piece_frames};
        if (!part_is_valid(ctx, part) || (part.piece_frames > 0 && pass->count > 1) ||
            (ctx->plan.embedding && !has_features(ctx, clips, i, part)))
            return gl_fail(err, GL_INTERNAL, "clip %u of a step is invalid", i);
        pass->features[i] = ctx->plan.embedding ? (const float *)clips->features[i].data : NULL;
        whole_frames += part.piece_frames ? 0 : gl_frames_of(part.mel_frames);
    }
    if (whole_frames > GL_MAX(ctx->plan.rows, pass->count == 1 ? self->long_frames : 0))
        return gl_fail(err, GL_INTERNAL, "a step is too large");
    return GL_OK;
}

static void collect_emissions(gl_clip_step *self, uint64_t id) {
    gl_step_result *result = &self->result;
    free(result->emissions.data);
    gramline__control__step_result__init(result);
    size_t total = 0;
    for (uint32_t i = 0; i < self->pass.count; i++)
        total += self->counts[i] = self->emitted[i].count;
    gl_emission *all = gl_alloc(total, sizeof *all), *next = all;
    for (uint32_t i = 0; i < self->pass.count; next += self->counts[i++])
        if (self->counts[i] > 0)
            memcpy(next, self->emitted[i].emissions, self->counts[i] * sizeof *next);
    result->id = id;
    result->n_emission_counts = self->pass.count;
    result->emission_counts = self->counts;
    result->emissions = (ProtobufCBinaryData){total * sizeof *all, (uint8_t *)all};
}

gl_status gl_clip_step_run(gl_clip_step *self, const gl_step_message *step, gl_step_result **result,
                           gl_error *err) {
    const gl_stage_plan *plan = &self->ctx->plan;
    const gl_speech_family *family = self->ctx->model->family->speech;
    const gl_speech_pass *pass = &self->pass;
    GL_TRY(read_clips(self, step->clips, err));
    gl_speech_rows in = family->rows(self->weights, pass, plan->first_layer);
    gl_stage_io_receive(self->stage_io, in.x, in.count);
    GL_TRY(family->encode(self->weights, pass, err));
    if (!plan->head) {
        gl_speech_rows out = family->rows(self->weights, pass, plan->end_layer);
        gl_stage_io_send(self->stage_io, out.x, out.count);
        return pass->links->finish(pass->links, GL_STREAM_MAIN, err);
    }
    GL_TRY(family->decode(self->weights, pass, self->emitted, err));
    collect_emissions(self, step->id);
    *result = &self->result;
    return GL_OK;
}
