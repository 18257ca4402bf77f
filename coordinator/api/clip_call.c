#include "coordinator/api/clip_call.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "coordinator/api/words.h"
#include "coordinator/audio/features.h"
#include "coordinator/cluster/cluster.h"

/* A call keeps enough audio in the engine to give each worker a clip and a GPU step's worth of
 * frames, with one more such share waiting. */
enum { FRAMES_PER_WORKER = 8192 };
/* These keep a piece well under the size of a response. */
enum { TOKENS_PER_PIECE = 16384, TEXT_PER_PIECE = 1 << 18 };

double gl_longest_recording(const gl_engine_info *engine) {
    const gl_speech_info *speech = &engine->model->speech;
    double samples = (double)engine->max_context * GL_SUBSAMPLING * speech->hop;
    return gl_is_speech_model(engine->model) ? samples / speech->sample_rate : 0;
}

bool gl_clip_flow_wants_more(const gl_clip_flow *flow) {
    return flow->count <= flow->workers || flow->frames < (flow->workers + 1) * FRAMES_PER_WORKER;
}

static size_t count_workers(gl_engine *engine) {
    gl_cluster *cluster = gl_engine_hold_cluster(engine);
    size_t workers = cluster->worker_count;
    gl_cluster_release(cluster);
    return workers;
}

typedef struct {
    const gl_clip_flow *flow;
    gl_claim *claim;
} decoding;

/* The decoder calls this as it goes, with the bytes that it holds. A recording that still waits for
 * a decoder has none, and claims none: if it became the one claim that may grow, those that hold
 * the decoders would wait for it. */
static gl_status go_on(void *context, size_t bytes, gl_error *err) {
    const decoding *d = context;
    do {
        if (*d->flow->interrupted)
            return gl_fail(err, GL_CANCELLED, "the request was cancelled");
        if (d->flow->deadline > 0 && gl_seconds() > d->flow->deadline)
            return gl_fail(err, GL_DEADLINE_EXCEEDED, "the deadline passed while decoding audio");
        GL_TRY(gl_engine_health(d->flow->engine, err));
    } while (bytes > 0 && !gl_claim_grow(d->claim, bytes));
    return GL_OK;
}

gl_status gl_clip_decode(gl_clip_flow *flow, const gl_api_request *request, gl_clip *clip,
                         gl_request *out, gl_error *err) {
    if (!request->audio_set_case)
        return GL_OK;
    const gl_engine_info *engine = gl_engine_describe(flow->engine);
    const gl_speech_info *speech = &engine->model->speech;
    gl_feature_options options = {.bins = speech->mel_bins,
                                  .preemphasis = speech->preemphasis,
                                  .most_seconds = gl_longest_recording(engine),
                                  .go_on = go_on,
                                  .context = &(decoding){flow, &clip->claim}};
    gl_text file = {(const char *)request->audio.data, request->audio.len};
    gl_features features;
    if (gl_features_compute(file, &options, &features, err) != GL_OK) {
        gl_claim_release(&clip->claim);
        gl_request_clear(out);
        return err->status == GL_INVALID_ARGUMENT ? gl_fail_within(err, "audio") : err->status;
    }
    gl_claim_complete(&clip->claim, (size_t)features.frames * options.bins * sizeof(float));
    out->clip.features = features.values;
    out->clip.mel_frames = features.frames;
    clip->flow = flow;
    clip->frames = gl_frames_of(features.frames);
    clip->times = features.times;
    clip->heard = (double)features.samples / GL_SAMPLE_RATE;
    flow->workers = count_workers(flow->engine);
    flow->count++;
    flow->frames += clip->frames;
    return GL_OK;
}

/* Moves the front of `rest` into the result: a piece of each list, and of the text. */
static gl_update cut_piece(gl_update *rest, gl_transcript *tokens, gl_transcript *piece_tokens) {
    *piece_tokens = *tokens;
    uint32_t count = piece_tokens->count = GL_MIN(tokens->count, TOKENS_PER_PIECE);
    if (count > 0) {
        tokens->count -= count;
        tokens->tokens += count;
        tokens->logprobs += count;
        tokens->frames += count;
        tokens->durations += count;
    }
    size_t size = GL_MIN(rest->text.size, TEXT_PER_PIECE), words = 0;
    while (size < rest->text.size && (rest->text.bytes[size] & 0xC0) == 0x80)
        size++;
    for (size_t bytes = 0; words < GL_MIN(rest->word_count, TOKENS_PER_PIECE); words++)
        if ((bytes += rest->words[words].text.size) > TEXT_PER_PIECE && words > 0)
            break;
    gl_update piece = {.text = gl_text_slice(rest->text, 0, size),
                       .transcript = piece_tokens,
                       .words = rest->words,
                       .word_count = words};
    rest->text = gl_text_slice(rest->text, size, rest->text.size);
    rest->words = words ? rest->words + words : rest->words;
    rest->word_count -= words;
    return piece;
}

static void pass_in_pieces(gl_update rest, gl_update_fn *on_update, void *context) {
    gl_transcript tokens = *rest.transcript, piece_tokens;
    rest.transcript = &tokens;
    while (tokens.count > TOKENS_PER_PIECE || rest.word_count > TOKENS_PER_PIECE ||
           rest.text.size > TEXT_PER_PIECE) {
        gl_update piece = cut_piece(&rest, &tokens, &piece_tokens);
        on_update(context, &piece);
    }
    on_update(context, &rest);
}

/* The model's times count from the end of the leading silence, so this adds that silence to the
 * words and frames. The caller frees the frames that it returns. */
static uint32_t *add_lead(const gl_clip *clip, const gl_speech_info *speech,
                          const gl_transcript *transcript, gl_timed_text *timed) {
    double lead = clip->times.lead, end = clip->times.seconds;
    for (gl_word *word = timed->words; word < timed->words + timed->count; word++) {
        word->start = (float)fmin(word->start + lead, end);
        word->end = (float)fmin(word->end + lead, end);
    }
    uint32_t *frames = gl_alloc(transcript->count, sizeof *frames);
    uint32_t skipped = (uint32_t)lround(lead / gl_frame_seconds(speech));
    for (uint32_t i = 0; i < transcript->count; i++)
        frames[i] = transcript->frames[i] + skipped;
    return frames;
}

void gl_clip_pass_update(gl_clip *clip, const gl_update *update, gl_update_fn *on_update,
                         void *context) {
    gl_clip_flow *flow = clip->flow;
    if (flow && update->finish != GL_UNFINISHED) { /* before the update wakes the reader */
        gl_claim_release(&clip->claim);
        flow->frames -= clip->frames;
        flow->count--;
        clip->flow = NULL;
    }
    if (!flow || !update->transcript) {
        on_update(context, update);
        return;
    }
    const gl_engine_info *engine = gl_engine_describe(flow->engine);
    const gl_speech_info *speech = &engine->model->speech;
    gl_transcript transcript = *update->transcript;
    gl_timed_text timed = gl_timed_text_of(&transcript, engine->tokenizer, speech, clip->heard);
    uint32_t *frames = add_lead(clip, speech, &transcript, &timed);
    transcript.frames = frames;
    gl_update whole = *update;
    whole.transcript = &transcript;
    whole.text = gl_text_of(&timed.text);
    whole.words = timed.words;
    whole.word_count = timed.count;
    whole.seconds = (float)clip->times.seconds;
    pass_in_pieces(whole, on_update, context);
    gl_timed_text_free(&timed);
    free(frames);
}
