#include "coordinator/scheduler/clip.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

gl_sequence *gl_clip_create(const gl_submission *submitted) {
    gl_sequence *clip = gl_alloc(1, sizeof *clip);
    clip->submitted = *submitted;
    gl_request *request = &clip->submitted.request;
    /* The features of a single mel frame have no deviation to be divided by. */
    clip->length = request->clip.mel_frames < 2 ? 0 : gl_frames_of(request->clip.mel_frames);
    request->prompt_length = clip->length;
    request->max_tokens = 0;
    if (!request->clip.has_mask)
        request->clip.mask = gl_default_mask(clip->length);
    clip->text = gl_detokenizer_create(NULL, NULL, 0);
    return clip;
}

bool gl_clip_needs_pieces(const gl_sequence *clip, const gl_scheduler_config *config) {
    return clip->length > config->max_batch_tokens &&
           gl_allows_pieces(clip->submitted.request.clip.mask);
}

gl_status gl_clip_check_room(const gl_sequence *clip, const gl_scheduler_config *config,
                             gl_error *err) {
    uint32_t room = GL_MAX(config->pages * GL_PAGE_TOKENS, config->max_batch_tokens);
    if (clip->length <= room || gl_clip_needs_pieces(clip, config))
        return GL_OK;
    return gl_fail(err, GL_FAILED_PRECONDITION,
                   "this attention needs all %u frames of the clip at once, but a lane has room "
                   "for %u; ask for local:128,128, or raise --kv-tokens",
                   clip->length, room);
}

gl_clip_part gl_clip_next_part(gl_sequence *clip, const gl_scheduler_config *config,
                               gl_span_request *span_request) {
    const gl_clip_request *request = &clip->submitted.request.clip;
    const gl_model_info *model = config->speech_model;
    gl_clip_part part = {request->mel_frames, request->mask, .piece_start = clip->scheduled};
    if (gl_clip_needs_pieces(clip, config))
        part.piece_frames = config->max_batch_tokens;
    clip->scheduled += part.piece_frames ? part.piece_frames : clip->length;
    clip->spans_in_flight++;
    gl_frame_range last = gl_frames_after(&model->speech, part, model->layers);
    *span_request = (gl_span_request){.sequence = clip,
                                      .first = part.piece_start,
                                      .end = clip->scheduled,
                                      .completes = last.first + last.count == clip->length};
    return part;
}

/* With CTC, the same token in the next frame continues one emission, even if that frame is in
 * another piece. */
static void append(gl_sequence *clip, const gl_speech_info *speech, gl_emission next) {
    gl_emission *last = clip->emission_count ? &clip->emissions[clip->emission_count - 1] : NULL;
    if (last && !speech->predicts_durations && last->token == next.token &&
        last->frame + last->duration == next.frame) {
        last->duration += next.duration;
        return;
    }
    clip->emissions = gl_make_room(clip->emissions, clip->emission_count, sizeof *clip->emissions);
    clip->emissions[clip->emission_count++] = next;
}

void gl_clip_take_results(const gl_span_request *span_request, const gl_speech_info *speech,
                          const gl_emission *emissions, size_t count) {
    gl_sequence *clip = span_request->sequence;
    if (span_request->first == 0) { /* it may have begun before, on workers that then failed */
        free(clip->emissions);
        clip->emissions = NULL;
        clip->emission_count = 0;
    }
    for (size_t i = 0; i < count; i++) {
        if (isnan(emissions[i].logprob)) {
            gl_sequence_end(clip, GL_FINISH_ERROR, &gl_nan_error);
            return;
        }
        append(clip, speech, emissions[i]);
    }
    if (span_request->completes)
        gl_clip_finish(clip);
}

void gl_clip_finish(gl_sequence *clip) {
    uint32_t count = clip->emission_count;
    int32_t *tokens = gl_alloc(count, sizeof *tokens);
    float *logprobs = gl_alloc(count, sizeof *logprobs);
    uint32_t *frames = gl_alloc(2 * (size_t)count, sizeof *frames), *durations = frames + count;
    for (uint32_t i = 0; i < count; i++) {
        tokens[i] = clip->emissions[i].token;
        logprobs[i] = clip->emissions[i].logprob;
        frames[i] = clip->emissions[i].frame;
        durations[i] = clip->emissions[i].duration;
    }
    gl_transcript transcript = {.count = count,
                                .tokens = tokens,
                                .logprobs = logprobs,
                                .frames = frames,
                                .durations = durations,
                                .clip_frames = clip->length,
                                .mask = clip->submitted.request.clip.mask};
    clip->ended = true;
    clip->submitted.on_update(clip->submitted.context, &(gl_update){.text = {"", 0},
                                                                    .finish = GL_FINISH_STOP,
                                                                    .prompt_tokens = clip->length,
                                                                    .completion_tokens = count,
                                                                    .admitted = clip->admitted,
                                                                    .transcript = &transcript});
    free(tokens);
    free(logprobs);
    free(frames);
}
