/* A lane here is one element of a vector. Every lane does the same scalar arithmetic on its own
 * frame, so only the loads and the stores shuffle. The real transform of 512 points is a complex
 * one of 256, in four passes of radix 4. */
#include "coordinator/audio/spectrum.h"

#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "base/memory.h"
#include "base/vector_clones.h"
#include "coordinator/audio/samples.h"

enum { LANES = GL_SPECTRUM_FRAMES, POINTS = 512, HALF = POINTS / 2, FREQUENCIES = HALF + 1 };

typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t lane_bits __attribute__((vector_size(sizeof(lanes))));
typedef float unaligned __attribute__((vector_size(sizeof(lanes)), aligned(4), may_alias));
typedef struct {
    lanes re, im;
} complex_lanes;

/* The helpers take pointers, since each clone would pass a vector in its own way. */
#define IN_CLONES static inline __attribute__((always_inline))

typedef struct {
    uint16_t first, count; /* frequencies */
} filter;

struct gl_spectrum {
    uint32_t bins;
    float weights[2 * FREQUENCIES]; /* filter after filter; a frequency is under two at most */
    filter filters[];
};

static struct {
    float window[GL_WINDOW];
    float cos[POINTS], sin[POINTS]; /* of -2 pi k / POINTS */
    uint8_t place[HALF];            /* where the passes leave each frequency */
} tables;

static void make_tables(void) {
    for (int n = 0; n < GL_WINDOW; n++)
        tables.window[n] = (float)(0.5 - 0.5 * cos(2 * M_PI * n / (GL_WINDOW - 1)));
    for (int k = 0; k < POINTS; k++) {
        tables.cos[k] = (float)cos(2 * M_PI * k / POINTS);
        tables.sin[k] = (float)-sin(2 * M_PI * k / POINTS);
    }
    for (int k = 0; k < HALF; k++)
        tables.place[k] = (uint8_t)((k & 3) << 6 | (k & 12) << 2 | (k & 48) >> 2 | k >> 6);
}

/* Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic from there. */
static double filter_edge(uint32_t index, uint32_t bins) {
    double top = 15 + 27 * log(GL_SAMPLE_RATE / 2000.0) / log(6.4), mel = index * top / (bins + 1);
    return mel < 15 ? 200 * mel / 3 : 1000 * pow(6.4, (mel - 15) / 27);
}

gl_spectrum *gl_spectrum_create(uint32_t bins) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_tables);
    assert(bins % LANES == 0);
    gl_spectrum *spectrum = gl_alloc(1, sizeof *spectrum + bins * sizeof(filter));
    spectrum->bins = bins;
    const double step = (double)GL_SAMPLE_RATE / POINTS;
    float *weight = spectrum->weights;
    double low = 0, peak = filter_edge(1, bins);
    for (uint32_t bin = 0; bin < bins; bin++) {
        double high = filter_edge(bin + 2, bins);
        filter *f = &spectrum->filters[bin];
        f->first = (uint16_t)(low / step + 1);
        for (int k = f->first; k < FREQUENCIES && k * step < high; k++, f->count++) {
            double height =
                fmin((k * step - low) / (peak - low), (high - k * step) / (high - peak));
            *weight++ = (float)(height * 2 / (high - low));
        }
        low = peak;
        peak = high;
    }
    return spectrum;
}

IN_CLONES void transpose(lanes rows[LANES]) {
    lanes pairs[LANES], quads[LANES];
#pragma GCC unroll 4
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
#pragma GCC unroll 4
    for (int i = 0; i < LANES; i += 2) {
        int from = (i & 4) + (i & 2) / 2;
        lanes a = pairs[from], b = pairs[from + 2];
        quads[i] = __builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
        quads[i + 1] = __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
    }
#pragma GCC unroll 4
    for (int i = 0; i < LANES / 2; i++) {
        rows[i] = __builtin_shufflevector(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        rows[i + 4] = __builtin_shufflevector(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

/* Even samples become the real parts, and odd ones the imaginary. */
IN_CLONES void load_frames(const float *samples, complex_lanes z[HALF]) {
    for (int n = 0; n < GL_WINDOW; n += LANES) {
        lanes tile[LANES], window = *(const unaligned *)&tables.window[n];
#pragma GCC unroll 8
        for (int frame = 0; frame < LANES; frame++)
            tile[frame] = *(const unaligned *)&samples[frame * GL_HOP + n] * window;
        transpose(tile);
#pragma GCC unroll 4
        for (int i = 0; i < LANES; i += 2) {
            z[(n + i) / 2].re = tile[i];
            z[(n + i) / 2].im = tile[i + 1];
        }
    }
    memset(&z[GL_WINDOW / 2], 0, (HALF - GL_WINDOW / 2) * sizeof *z);
}

IN_CLONES void rotate(complex_lanes *value, int turn, complex_lanes *out) {
    lanes re = value->re, im = value->im;
    out->re = turn ? re * tables.cos[turn] - im * tables.sin[turn] : re;
    out->im = turn ? re * tables.sin[turn] + im * tables.cos[turn] : im;
}

IN_CLONES void butterfly(complex_lanes *z, int stride, int turn) {
    complex_lanes *a = z, *b = a + stride, *c = b + stride, *d = c + stride;
    complex_lanes even = {a->re + c->re, a->im + c->im}, even_less = {a->re - c->re, a->im - c->im};
    complex_lanes odd = {b->re + d->re, b->im + d->im}, odd_less = {b->re - d->re, b->im - d->im};
    a->re = even.re + odd.re;
    a->im = even.im + odd.im;
    rotate(&(complex_lanes){even_less.re + odd_less.im, even_less.im - odd_less.re}, turn, b);
    rotate(&(complex_lanes){even.re - odd.re, even.im - odd.im}, 2 * turn, c);
    rotate(&(complex_lanes){even_less.re - odd_less.im, even_less.im + odd_less.re}, 3 * turn, d);
}

IN_CLONES void transform(complex_lanes z[HALF]) {
#pragma GCC unroll 4
    for (int stride = HALF / 4; stride >= 1; stride /= 4)
        for (int start = 0; start < HALF; start += 4 * stride) {
            butterfly(&z[start], stride, 0);
            for (int i = 1; i < stride; i++)
                butterfly(&z[start + i], stride, i * (POINTS / 4 / stride));
        }
}

/* Separates the transforms of the even and the odd samples, and combines them into the power
 * spectrum of the whole frame. */
IN_CLONES void find_power(const complex_lanes z[HALF], lanes power[FREQUENCIES]) {
    for (int k = 0; k <= HALF / 2; k++) {
        const complex_lanes *a = &z[tables.place[k]], *b = &z[tables.place[(HALF - k) % HALF]];
        complex_lanes even = {a->re + b->re, a->im - b->im}, odd;
        rotate(&(complex_lanes){a->im + b->im, b->re - a->re}, k, &odd);
        lanes re = even.re + odd.re, im = even.im + odd.im;
        power[k] = (re * re + im * im) * 0.25F;
        re = even.re - odd.re;
        im = even.im - odd.im;
        power[HALF - k] = (re * re + im * im) * 0.25F;
    }
}

/* Takes the logarithm of positive, normal numbers. It writes x as m 2^e with m near 1, and uses
 * ln m = 2 atanh((m - 1) / (m + 1)). */
IN_CLONES void take_log(lanes *x) {
    const int32_t root_half = 0x3F3504F3, one = 1 << 23;
    lane_bits exponent = ((lane_bits)*x - root_half) >> 23;
    lanes m = (lanes)((lane_bits)*x - exponent * one), s = (m - 1) / (m + 1), t = s * s;
    lanes series = 2 + t * (2.F / 3 + t * (2.F / 5 + t * (2.F / 7 + t * (2.F / 9))));
    *x = __builtin_convertvector(exponent, lanes) * (float)M_LN2 + s * series;
}

GL_WIDEST_VECTORS static void compute(const gl_spectrum *spectrum, const float *samples,
                                      float *out) {
    _Alignas(sizeof(lanes)) complex_lanes z[HALF];
    _Alignas(sizeof(lanes)) lanes power[FREQUENCIES];
    load_frames(samples, z);
    transform(z);
    find_power(z, power);
    const float *weight = spectrum->weights;
    for (uint32_t first = 0; first < spectrum->bins; first += LANES) {
        lanes tile[LANES];
        for (int i = 0; i < LANES; i++) {
            filter f = spectrum->filters[first + i];
            lanes sum = {0};
            for (int k = f.first; k < f.first + f.count; k++)
                sum += power[k] * *weight++;
            tile[i] = sum + 0x1p-24F;
        }
#pragma GCC unroll 8
        for (int i = 0; i < LANES; i++)
            take_log(&tile[i]);
        transpose(tile);
#pragma GCC unroll 8
        for (int frame = 0; frame < LANES; frame++)
            *(unaligned *)&out[frame * spectrum->bins + first] = tile[frame];
    }
}

void gl_spectrum_compute(const gl_spectrum *spectrum, const float *samples, float *out) {
    compute(spectrum, samples, out);
}
