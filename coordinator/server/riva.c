/* A Recognize call is a batch of one, so it meets the same checks and limits as any other. */
#include "coordinator/server/riva.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/api/call.h"
#include "coordinator/audio/audio.h"
#include "coordinator/audio/signatures.h"
#include "coordinator/audio/wav_header.h"
#include "proto/riva_asr.pb-c.h"

#define RIVA_INIT(type) NVIDIA__RIVA__ASR__##type##__INIT
#define ENCODING(name) NVIDIA__RIVA__AUDIO_ENCODING__##name

typedef Nvidia__Riva__Asr__RecognitionConfig recognition_config;
typedef Nvidia__Riva__Asr__SpeechRecognitionAlternative alternative;
typedef Nvidia__Riva__Asr__SpeechRecognitionResult recognition_result;
typedef Nvidia__Riva__Asr__WordInfo word_info;
typedef Nvidia__Riva__Asr__RecognizeResponse recognize_response;
typedef Nvidia__Riva__Asr__RecognizeRequest recognize_request;
typedef Nvidia__Riva__Asr__RivaSpeechRecognitionConfigResponse config_response;
typedef Nvidia__Riva__Asr__RivaSpeechRecognitionConfigResponse__Config model_config;
typedef Nvidia__Riva__Asr__RivaSpeechRecognitionConfigResponse__Config__ParametersEntry parameter;

enum { MOST_CHANNELS = 1024 };

/* Puts a WAV header before raw samples, so that the decoder can read them as a file. */
static gl_status make_file(const recognition_config *config, ProtobufCBinaryData *audio,
                           gl_error *err) {
    gl_wav_coding coding = config->encoding == ENCODING(LINEAR_PCM) ? GL_WAV_PCM16
                           : config->encoding == ENCODING(MULAW)    ? GL_WAV_MULAW
                           : config->encoding == ENCODING(ALAW)     ? GL_WAV_ALAW
                                                                    : 0;
    /* Clients say LINEAR_PCM of whole files too. */
    if (!coding || audio->len == 0 ||
        gl_has_audio_header((gl_text){(const char *)audio->data, audio->len}))
        return GL_OK;
    int32_t rate = config->sample_rate_hertz, channels = config->audio_channel_count;
    if (rate < GL_LEAST_AUDIO_RATE || rate > GL_MOST_AUDIO_RATE)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "sample_rate_hertz is %d, but audio with no header needs one from %d to %d",
                       rate, GL_LEAST_AUDIO_RATE, GL_MOST_AUDIO_RATE);
    if (channels < 0 || channels > MOST_CHANNELS)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "audio_channel_count is %d, but must be from 0 to %d", channels,
                       MOST_CHANNELS);
    gl_wav_header header =
        gl_wav_header_of(coding, (uint32_t)rate, (uint16_t)GL_MAX(channels, 1), audio->len);
    audio->data = gl_resize(audio->data, audio->len + sizeof header, 1);
    memmove(audio->data + sizeof header, audio->data, audio->len);
    memcpy(audio->data, &header, sizeof header);
    audio->len += sizeof header;
    return GL_OK;
}

/* `out` points into `config` and `audio`. */
static gl_status translate(const recognition_config *config, ProtobufCBinaryData *audio,
                           gl_api_request *out, gl_error *err) {
    if (config->diarization_config && config->diarization_config->enable_speaker_diarization)
        return gl_fail(err, GL_UNIMPLEMENTED, "speaker diarization is not supported");
    if (config->enable_separate_recognition_per_channel && config->audio_channel_count > 1)
        return gl_fail(err, GL_UNIMPLEMENTED,
                       "enable_separate_recognition_per_channel is not supported; send each "
                       "channel in a call of its own");
    GL_TRY(make_file(config, audio, err));
    gramline__v1__request__init(out);
    out->audio_set_case = GRAMLINE__V1__REQUEST__AUDIO_SET_AUDIO;
    out->audio = *audio;
    out->logprobs_set_case = GRAMLINE__V1__REQUEST__LOGPROBS_SET_LOGPROBS;
    for (size_t i = 0; i < config->n_custom_configuration; i++)
        if (strcmp(config->custom_configuration[i]->key, "attention") == 0)
            out->attention = config->custom_configuration[i]->value;
    return GL_OK;
}

static void interrupt(void *api_call) {
    gl_call_interrupt(api_call);
}

/* Gives all the request's updates as one response, for gl_message_free. */
static gl_status transcribe(gl_rpc_call *call, const gl_inference *service, gl_api_request *request,
                            gl_api_response **out, gl_error *err) {
    gl_api_batch batch = GRAMLINE__V1__GENERATE_REQUEST__INIT;
    batch.n_requests = 1;
    batch.requests = &request;
    gl_call *api_call =
        gl_call_create(service->engine, &service->rules, &batch, gl_rpc_call_deadline(call));
    gl_rpc_on_cancel(call, interrupt, api_call);
    gl_text_buffer all = {0};
    for (gl_text_buffer part; (part = gl_call_read_packed(api_call)).bytes;) {
        gl_text_append(&all, gl_text_of(&part));
        free(part.bytes);
    }
    gl_rpc_on_cancel(call, NULL, NULL);
    gl_status status = gl_call_finish(api_call, err);
    if (status == GL_OK)
        *out = gramline__v1__generate_response__unpack(NULL, all.size, (const uint8_t *)all.bytes);
    free(all.bytes);
    GL_TRY(status);
    const Gramline__V1__Error *error = (*out)->updates[(*out)->n_updates - 1]->error;
    return error ? gl_fail(err, gl_status_named(error->code), "%s", error->message) : GL_OK;
}

/* Fills `best`, which then owns its transcript and its words, but not their text. */
static void describe(const gl_api_response *response, bool with_words, alternative *best) {
    gl_text_buffer text = {0};
    double logprob = 0, tokens = 0;
    for (size_t u = 0; u < response->n_updates; u++) {
        const gl_api_update *update = response->updates[u];
        gl_text_append(&text, (gl_text){(const char *)update->text.data, update->text.len});
        for (size_t i = 0; i < update->n_logprobs; i++)
            logprob += update->logprobs[i];
        tokens += (double)update->n_logprobs;
        for (size_t i = 0; with_words && i < update->n_words; i++) {
            word_info word = RIVA_INIT(WORD_INFO);
            word.word = update->words[i]->word;
            word.start_time = (int32_t)lround(1000.0 * update->words[i]->start);
            word.end_time = (int32_t)lround(1000.0 * update->words[i]->end);
            best->words = gl_make_room(best->words, best->n_words, sizeof *best->words);
            best->words[best->n_words++] = gl_duplicate(&word, 1, sizeof word);
        }
    }
    best->transcript = text.bytes;
    best->confidence = (float)(logprob / fmax(tokens, 1));
}

static gl_status answer(gl_rpc_call *call, const gl_api_response *response, bool with_words,
                        Nvidia__Riva__RequestId *id, gl_error *err) {
    alternative best = RIVA_INIT(SPEECH_RECOGNITION_ALTERNATIVE);
    describe(response, with_words, &best);
    recognition_result result = RIVA_INIT(SPEECH_RECOGNITION_RESULT);
    result.n_alternatives = 1;
    result.alternatives = &(alternative *){&best};
    result.channel_tag = 1;
    result.audio_processed = response->updates[response->n_updates - 1]->duration;
    recognize_response reply = RIVA_INIT(RECOGNIZE_RESPONSE);
    reply.n_results = 1;
    reply.results = &(recognition_result *){&result};
    reply.id = id;
    gl_status status = gl_rpc_write(call, &reply.base, err);
    for (size_t i = 0; i < best.n_words; i++)
        free(best.words[i]);
    free(best.words);
    free(best.transcript);
    return status;
}

static gl_status recognize(gl_rpc_call *call, const gl_inference *service, gl_error *err) {
    void *message;
    GL_TRY(gl_rpc_read_one(call, &nvidia__riva__asr__recognize_request__descriptor, &message, err));
    recognize_request *asked = message;
    const recognition_config unset = RIVA_INIT(RECOGNITION_CONFIG);
    const recognition_config *config = asked->config ? asked->config : &unset;
    gl_api_request request;
    gl_api_response *response = NULL;
    gl_status status = translate(config, &asked->audio, &request, err);
    if (status == GL_OK)
        status = transcribe(call, service, &request, &response, err);
    else
        gl_engine_count_failures(service->engine, status, 1);
    if (status == GL_OK)
        status = answer(call, response, config->enable_word_time_offsets, asked->id, err);
    gl_message_free(response);
    gl_message_free(asked);
    return status;
}

/* A checkpoint does not name its languages, and every Parakeet has English. */
static gl_status get_config(gl_rpc_call *call, const gl_inference *service, gl_error *err) {
    static char *const settings[][2] = {{"type", "offline"},
                                        {"offline", "True"},
                                        {"streaming", "False"},
                                        {"language_code", "en-US"},
                                        {"sample_rate", "16000"}};
    GL_TRY(gl_rpc_skip_one(
        call, &nvidia__riva__asr__riva_speech_recognition_config_request__descriptor, err));

    parameter parameters[GL_COUNT(settings)], *rows[GL_COUNT(settings)];
    for (size_t i = 0; i < GL_COUNT(settings); i++) {
        parameters[i] =
            (parameter)RIVA_INIT(RIVA_SPEECH_RECOGNITION_CONFIG_RESPONSE__CONFIG__PARAMETERS_ENTRY);
        parameters[i].key = settings[i][0];
        parameters[i].value = settings[i][1];
        rows[i] = &parameters[i];
    }
    const gl_model_info *model = service->rules.engine->model;
    model_config config = RIVA_INIT(RIVA_SPEECH_RECOGNITION_CONFIG_RESPONSE__CONFIG);
    config.model_name = (char *)model->architecture;
    config.n_parameters = GL_COUNT(rows);
    config.parameters = rows;
    config_response reply = RIVA_INIT(RIVA_SPEECH_RECOGNITION_CONFIG_RESPONSE);
    reply.n_model_config = gl_is_speech_model(model);
    reply.model_config = &(model_config *){&config};
    return gl_rpc_write(call, &reply.base, err);
}

static const gl_method methods[] = {
    {"Recognize", .handle = recognize},
    {"GetRivaSpeechRecognitionConfig", .handle = get_config},
    {0},
};

const gl_service gl_riva_service = {"nvidia.riva.asr.RivaSpeechRecognition", methods};
