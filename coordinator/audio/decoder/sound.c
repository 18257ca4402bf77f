/* Samples gather in a block, which is mixed to mono, trimmed, and then resampled.
 * A model's features are normalised over the whole recording. Digital silence lies so far below any
 * room's noise that a little of it flattens the speech, so it is trimmed from both ends. That comes
 * before resampling, which would make the result depend on the length of the silence. */
#include "coordinator/audio/decoder/sound.h"

#include <math.h>
#include <soxr.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/vector_clones.h"
#include "coordinator/audio/decoder/link.h"

enum { BLOCK = 4096, LANES = 16, MOST_HELD = 1 << 20 };

/* Floats on the scale of 32-bit integers pass. Far above this, a frame's power would overflow. */
static const float LOUDEST = 1e12F;
/* A sample is quiet if it is 48 dB below the recording's peak. A peak above USUAL_PEAK counts as
 * that, which gives 2^-12: about the floor of the features, and no less than dither, a lossy
 * codec's idea of zero and A-law's smallest value. */
static const float QUIET_OVER_PEAK = 0x1p-8F, USUAL_PEAK = 0x1p-4F;
/* A shorter run of quiet samples is part of the sound. */
static const double LEAST_QUIET_SECONDS = 0.02;
/* A channel is inverted from when its correlation with the others falls below this until it is
 * positive again. The correlation is over about the last second. */
static const double OPPOSED = -0.7;

typedef struct {
    double shared, own, others; /* fading sums of products */
    bool is_inverted;
} polarity;

struct gl_sound {
    double most_seconds;
    double earlier_seconds; /* before the latest change of rate or channels */
    uint64_t frames;        /* since then, without the block's */
    uint32_t rate, channels;
    size_t filled;
    float *block; /* [channels][BLOCK] */
    polarity *polarities;

    float peak, quiet; /* the peak so far, up to USUAL_PEAK, and the largest quiet sample */
    bool knows_peak;   /* if not, `quiet` assumes USUAL_PEAK */
    bool must_restart; /* samples were due while that was in doubt, so none are sent */

    bool has_begun; /* with a sample above `quiet` */
    double lead;
    /* The quiet samples since the last loud one wait until it is known whether the sound goes on.
     * They are those in `held`, and then zeros. Any beyond MOST_HELD count as zeros. */
    float *held;
    uint64_t held_count, zero_count;

    soxr_t resampler;
    size_t ready;
    float out[GL_DECODER_SAMPLES];
};

static const float ZEROS[BLOCK];

gl_sound *gl_sound_create(double most_seconds, float peak) {
    gl_sound *s = gl_alloc(1, sizeof *s);
    s->most_seconds = most_seconds;
    s->knows_peak = peak > 0;
    s->peak = peak;
    s->quiet = QUIET_OVER_PEAK * (s->knows_peak ? peak : USUAL_PEAK);
    s->held = gl_resize(NULL, MOST_HELD, sizeof *s->held);
    return s;
}

void gl_sound_destroy(gl_sound *s) {
    soxr_delete(s->resampler);
    free(s->block);
    free(s->polarities);
    free(s->held);
    free(s);
}

static double seconds_at(const gl_sound *s, uint64_t frame) {
    return s->earlier_seconds + (s->rate ? (double)(s->frames + frame) / s->rate : 0);
}

static void send_ready(gl_sound *s) {
    s->must_restart |= !s->knows_peak && s->peak > 0 && s->peak < USUAL_PEAK;
    if (!s->must_restart)
        gl_link_send((gl_decoder_message){GL_DECODER_HAS_SAMPLES, (uint32_t)s->ready, 0}, s->out,
                     s->ready * sizeof *s->out);
    s->ready = 0;
}

/* NULL marks the end, and brings out what the filter still holds. */
static void resample(gl_sound *s, const float *samples, size_t count) {
    for (size_t made = 1; samples ? count > 0 : s->resampler && made > 0;) {
        size_t room = GL_COUNT(s->out) - s->ready, taken = made = GL_MIN(count, room);
        if (!s->resampler)
            memcpy(s->out + s->ready, samples, made * sizeof *samples);
        else if (soxr_process(s->resampler, samples, count, &taken, s->out + s->ready, room, &made))
            abort(); /* only a misuse of it fails */
        samples = samples ? samples + taken : NULL;
        count -= taken;
        if ((s->ready += made) == GL_COUNT(s->out))
            send_ready(s);
    }
}

static bool is_silence(const gl_sound *s, uint64_t quiet_samples) {
    return (double)quiet_samples >= LEAST_QUIET_SECONDS * s->rate;
}

/* Keeps quiet samples back. Zeros before the first sound are only counted. */
static void hold(gl_sound *s, const float *samples, size_t count) {
    size_t end = count;
    while (end > 0 && samples[end - 1] == 0)
        end--;
    size_t first = 0;
    while (!s->has_begun && s->held_count == 0 && first < end && samples[first] == 0)
        first++;
    uint64_t zeros = s->has_begun || s->held_count > 0 ? s->zero_count : 0;
    if (end > 0 && s->held_count + zeros + end <= MOST_HELD) {
        memset(s->held + s->held_count, 0, zeros * sizeof *s->held);
        memcpy(s->held + s->held_count + zeros, samples + first, (end - first) * sizeof *samples);
        s->held_count += zeros + end - first;
        s->zero_count = count - end;
    } else {
        s->zero_count += count;
    }
}

/* Passes on the block's samples from `first` to before `end`, which start and end loud, after the
 * quiet ones that belong before them. */
static void pass(gl_sound *s, const float *mono, size_t first, size_t end) {
    if (!s->has_begun) {
        if (s->held_count == 0 || is_silence(s, s->held_count + s->zero_count))
            s->held_count = s->zero_count = 0;
        s->lead = fmax(seconds_at(s, first) - (double)(s->held_count + s->zero_count) / s->rate, 0);
        s->has_begun = true;
    }
    resample(s, s->held, s->held_count);
    for (size_t count; (count = GL_MIN(s->zero_count, BLOCK)); s->zero_count -= count)
        resample(s, ZEROS, count);
    s->held_count = 0;
    resample(s, mono + first, end - first);
}

GL_WIDEST_VECTORS static bool are_within(const float *samples, size_t count, float most) {
    int within = 1;
    for (size_t i = 0; i < count; i++)
        within &= fabsf(samples[i]) <= most;
    return within;
}

/* The bits of finite floats order as their sizes do, and a maximum of integers vectorises. */
GL_WIDEST_VECTORS static float peak_of(const float *samples, size_t count) {
    int32_t most = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, &samples[i], sizeof bits);
        most = GL_MAX(most, bits & INT32_MAX);
    }
    float peak;
    memcpy(&peak, &most, sizeof peak);
    return peak;
}

static size_t first_above(const float *samples, float most) {
    size_t i = 0;
    while (fabsf(samples[i]) <= most)
        i++;
    return i;
}

/* Passes on a block from its first loud sample to its last, and holds back the rest. */
static void trim(gl_sound *s, const float *mono, size_t count) {
    size_t end = 0;
    if (!are_within(mono, count, s->quiet)) {
        size_t first = first_above(mono, s->quiet);
        for (end = count; fabsf(mono[end - 1]) <= s->quiet;)
            end--;
        hold(s, mono, first);
        pass(s, mono, first, end);
    }
    hold(s, mono + end, count - end);
}

GL_WIDEST_VECTORS static double dot(const float *a, const float *b) {
    float sums[LANES] = {0};
    for (size_t i = 0; i < BLOCK; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++)
            sums[lane] += a[i + lane] * b[i + lane];
    double sum = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        sum += sums[lane];
    return sum;
}

GL_WIDEST_VECTORS static void add_channel(float *restrict sum, const float *restrict channel,
                                          float sign, float divisor) {
    for (size_t i = 0; i < BLOCK; i++)
        sum[i] = (sum[i] + sign * channel[i]) / divisor;
}

/* Leaves the average in the first channel. A channel that would cancel the others is inverted. */
static void mix(gl_sound *s) {
    double fade = exp(-(double)BLOCK / s->rate);
    for (uint32_t c = 1; c < s->channels; c++) {
        const float *channel = s->block + (size_t)c * BLOCK;
        polarity *p = &s->polarities[c];
        p->shared = fade * p->shared + dot(s->block, channel);
        p->own = fade * p->own + dot(channel, channel);
        p->others = fade * p->others + dot(s->block, s->block);
        p->is_inverted = p->shared < (p->is_inverted ? 0 : OPPOSED * sqrt(p->own * p->others));
        add_channel(s->block, channel, p->is_inverted ? -1 : 1,
                    c + 1 == s->channels ? (float)s->channels : 1);
    }
}

static gl_status take_block(gl_sound *s, gl_error *err) {
    if (s->filled == 0)
        return GL_OK;
    for (uint32_t c = 0; c < s->channels; c++) {
        float *channel = s->block + (size_t)c * BLOCK;
        memset(channel + s->filled, 0, (BLOCK - s->filled) * sizeof *channel);
        if (are_within(channel, s->filled, LOUDEST))
            continue;
        size_t i = first_above(channel, LOUDEST);
        return gl_fail(
            err, GL_INVALID_ARGUMENT,
            "the sample at %.3f s is %g, but samples must be finite and at most %g in size",
            seconds_at(s, i), channel[i], LOUDEST);
    }
    mix(s);
    if (s->peak < USUAL_PEAK)
        s->peak = fminf(fmaxf(s->peak, peak_of(s->block, s->filled)), USUAL_PEAK);
    if (!s->must_restart)
        trim(s, s->block, s->filled);
    else if (s->peak == USUAL_PEAK)
        return gl_fail(err, GL_CANCELLED, "the rest cannot change the peak");
    s->frames += s->filled;
    s->filled = 0;
    return GL_OK;
}

static gl_status change_rate(gl_sound *s, uint32_t rate, gl_error *err) {
    resample(s, NULL, 0);
    soxr_delete(s->resampler);
    s->resampler = NULL;
    if (s->rate)
        s->zero_count = (s->held_count + s->zero_count) * rate / s->rate;
    s->held_count = 0;
    s->rate = rate;
    if (rate == GL_SAMPLE_RATE)
        return GL_OK;
    soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
    quality.passband_end = 0.97; /* the default of 0.91 would dim the highest mel bins */
    soxr_runtime_spec_t one_thread = soxr_runtime_spec(1);
    soxr_error_t fault;
    s->resampler = soxr_create(rate, GL_SAMPLE_RATE, 1, &fault, NULL, &quality, &one_thread);
    return fault ? gl_fail(err, GL_INTERNAL, "cannot resample from %u Hz: %s", rate, fault) : GL_OK;
}

static gl_status change_form(gl_sound *s, uint32_t rate, uint32_t channels, gl_error *err) {
    if (rate < GL_LEAST_AUDIO_RATE || rate > GL_MOST_AUDIO_RATE)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the sample rate is %u Hz, but must be from %d to %d", rate,
                       GL_LEAST_AUDIO_RATE, GL_MOST_AUDIO_RATE);
    if (channels < 1 || channels > GL_MOST_CHANNELS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "there are %u channels, but must be from 1 to %d",
                       channels, GL_MOST_CHANNELS);
    GL_TRY(take_block(s, err));
    s->earlier_seconds = seconds_at(s, 0);
    s->frames = 0;
    s->channels = channels;
    s->block = gl_resize(s->block, (size_t)channels * BLOCK, sizeof *s->block);
    free(s->polarities);
    s->polarities = gl_alloc(channels, sizeof *s->polarities);
    return rate == s->rate ? GL_OK : change_rate(s, rate, err);
}

gl_status gl_sound_expect(const gl_sound *s, double seconds, gl_error *err) {
    seconds += seconds_at(s, s->filled);
    if (seconds > s->most_seconds)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the recording lasts %.2f s, but the limit is %.2f s (--max-context)",
                       seconds, s->most_seconds);
    return GL_OK;
}

gl_status gl_sound_add(gl_sound *s, uint32_t rate, uint32_t channels, size_t frames,
                       gl_channel_reader *read, const void *source, gl_error *err) {
    if (!s->block || rate != s->rate || channels != s->channels)
        GL_TRY(change_form(s, rate, channels, err));
    if (seconds_at(s, s->filled + frames) > s->most_seconds)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the recording lasts longer than the limit of %.2f s (--max-context)",
                       s->most_seconds);
    for (size_t first = 0, count; first < frames; first += count) {
        count = GL_MIN(frames - first, BLOCK - s->filled);
        for (uint32_t c = 0; c < channels; c++) {
            float *out = s->block + (size_t)c * BLOCK + s->filled;
            if (read)
                read(source, c, first, count, out);
            else
                memset(out, 0, count * sizeof *out);
        }
        if ((s->filled += count) == BLOCK)
            GL_TRY(take_block(s, err));
    }
    return GL_OK;
}

float gl_sound_restart_peak(const gl_sound *s) {
    return s->must_restart ? s->peak : 0;
}

gl_status gl_sound_finish(gl_sound *s, gl_audio_times *times, gl_error *err) {
    GL_TRY(take_block(s, err));
    if (s->has_begun && !is_silence(s, s->held_count))
        resample(s, s->held, s->held_count);
    resample(s, NULL, 0);
    send_ready(s);
    *times = (gl_audio_times){seconds_at(s, 0), s->lead};
    return GL_OK;
}
