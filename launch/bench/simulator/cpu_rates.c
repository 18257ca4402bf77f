#include "launch/bench/simulator/cpu_rates.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "launch/bench/simulator/calibration.h"

enum { MOST_CALLS = 32, BATCH = 16, LONG_CONTEXT = GL_CALIBRATION_TOKENS / BATCH, CHUNK = 64 };
static const uint32_t ROWS[] = {1, 2, 4, 8, 16, 32, 64, GL_CALIBRATION_ROWS};
enum { FEW_ROWS = 4 }; /* of ROWS: they are quick, so they get more turns */
static const double POINT_SECONDS = 0.08;

typedef struct {
    gl_calibration *calibration;
    gl_rate_curve curves[GL_COST_KINDS];
    double sequence_seconds, sample_seconds;
} probe;

/* The means over some calls. */
typedef struct {
    double seconds;
    gl_effort operations[GL_COST_KINDS];
} timing;

static void add_call(timing *mean, uint32_t count, probe *self, gl_calibrate_fn *call,
                     gl_span_shape shape) {
    double began = gl_seconds();
    gl_step_cost cost = call(self->calibration, shape);
    mean->seconds += (gl_seconds() - began - mean->seconds) / count;
    for (gl_cost_kind kind = 0; kind < GL_COST_KINDS; kind++) {
        gl_effort *effort = &mean->operations[kind];
        effort->bytes += (cost.operations[kind].bytes - effort->bytes) / count;
        effort->flops += (cost.operations[kind].flops - effort->flops) / count;
    }
}

/* The shapes take turns, so that a drift in the host's speed leaves their differences alone. */
static void time_shapes(probe *self, gl_calibrate_fn *call, const gl_span_shape *shapes,
                        timing *timings, uint32_t count) {
    memset(timings, 0, count * sizeof *timings);
    double until = gl_seconds() + count * POINT_SECONDS;
    for (uint32_t round = 1; round == 1 || (round <= MOST_CALLS && gl_seconds() < until); round++)
        for (uint32_t i = 0; i < count; i++)
            add_call(&timings[i], round, self, call, shapes[i]);
}

static void add_point(gl_rate_curve *curve, gl_effort effort, double seconds) {
    double intensity = effort.flops / effort.bytes;
    if (effort.bytes > 0 && (curve->count == 0 || intensity > curve->intensity[curve->count - 1])) {
        curve->intensity[curve->count] = intensity;
        curve->seconds_per_byte[curve->count++] = fmax(seconds, 0) / effort.bytes;
    }
}

static double attention_seconds(const probe *self, const timing *mean) {
    gl_effort effort = mean->operations[GL_COST_ATTENTION];
    return gl_curve_seconds(&self->curves[GL_COST_ATTENTION], effort.bytes, effort.flops);
}

/* Attention takes what a long context adds: to decoding sequences, and to a prompt's chunk. A
 * sequence takes what it adds to as many tokens of one prompt, which covers its recurrent state. */
static void time_contexts(probe *self) {
    enum { DECODE, LONG_DECODE, PROMPT, SHAPES };
    timing decode[SHAPES], chunk[2];
    time_shapes(
        self, gl_calibrate_layers,
        (gl_span_shape[]){{BATCH, 1, 1, 0}, {BATCH, 1, LONG_CONTEXT - 1, 0}, {1, BATCH, 0, 0}},
        decode, SHAPES);
    time_shapes(self, gl_calibrate_layers,
                (gl_span_shape[]){{1, CHUNK, 0, 0}, {1, CHUNK, 2 * LONG_CONTEXT - CHUNK, 0}}, chunk,
                2);
    const timing *pairs[] = {&decode[DECODE], chunk};
    for (size_t i = 0; i < GL_COUNT(pairs); i++) {
        gl_effort brief = pairs[i][0].operations[GL_COST_ATTENTION];
        gl_effort lengthy = pairs[i][1].operations[GL_COST_ATTENTION];
        add_point(&self->curves[GL_COST_ATTENTION],
                  (gl_effort){lengthy.bytes - brief.bytes, .flops = lengthy.flops - brief.flops},
                  pairs[i][1].seconds - pairs[i][0].seconds);
    }
    self->sequence_seconds = fmax(decode[DECODE].seconds - decode[PROMPT].seconds, 0) /
                             (BATCH - 1) / gl_calibration_layers(self->calibration);
}

static void time_curve(probe *self, gl_calibrate_fn *call, gl_cost_kind kind, uint32_t most_rows) {
    gl_span_shape shapes[GL_COUNT(ROWS)];
    timing means[GL_COUNT(ROWS)];
    uint32_t count = 0;
    for (; count < GL_COUNT(ROWS) && ROWS[count] <= most_rows; count++)
        shapes[count] = (gl_span_shape){1, ROWS[count], 0, 0};
    time_shapes(self, call, shapes + FEW_ROWS, means + FEW_ROWS, count - FEW_ROWS);
    time_shapes(self, call, shapes, means, FEW_ROWS);
    for (uint32_t i = 0; i < count; i++) {
        double others = attention_seconds(self, &means[i]);
        if (kind == GL_COST_DENSE)
            others += self->sequence_seconds * gl_calibration_layers(self->calibration);
        add_point(&self->curves[kind], means[i].operations[kind], means[i].seconds - others);
    }
}

/* The dense curve has all else that a layer does for each token. */
static void *time_device(void *context) {
    probe *self = context;
    gl_calibrate_layers(self->calibration,
                        (gl_span_shape){1, CHUNK, 0, 0}); /* touches its buffers */
    time_contexts(self);
    time_curve(self, gl_calibrate_experts, GL_COST_EXPERTS, GL_CALIBRATION_ROWS);
    time_curve(self, gl_calibrate_head, GL_COST_HEAD, GL_CALIBRATION_SEQUENCES);
    time_curve(self, gl_calibrate_layers, GL_COST_DENSE, GL_CALIBRATION_ROWS);
    timing picks;
    time_shapes(self, gl_calibrate_sampling, &(gl_span_shape){1, BATCH, 0, 0}, &picks, 1);
    self->sample_seconds = picks.seconds / BATCH;
    return NULL;
}

static gl_status time_together(probe *probes, uint32_t count, gl_error *err) {
    pthread_t *threads = gl_alloc(count, sizeof *threads);
    uint32_t started = 0;
    while (started < count &&
           pthread_create(&threads[started], NULL, time_device, &probes[started]) == 0)
        started++;
    for (uint32_t i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    free(threads);
    return started == count ? GL_OK
                            : gl_fail(err, GL_RESOURCE_EXHAUSTED, "no thread is left to time with");
}

static gl_rate_curve mean_curve(const probe *probes, uint32_t count, gl_cost_kind kind) {
    gl_rate_curve curve = probes[0].curves[kind];
    for (uint32_t point = 0; point < curve.count; point++) {
        double sum = 0;
        for (uint32_t i = 0; i < count; i++)
            sum += gl_curve_seconds(&probes[i].curves[kind], 1, curve.intensity[point]);
        curve.seconds_per_byte[point] = sum / count;
    }
    return curve;
}

/* The curves were timed on whole layers, so they have the launches, the small kernels and the
 * recurrent state in them. */
static gl_rates mean_rates(const probe *probes, uint32_t count, gl_rates nominal, uint32_t vocab) {
    gl_rates mean = nominal;
    for (gl_product_kind kind = 0; kind < GL_PRODUCT_KINDS; kind++) {
        mean.dense[kind] = mean_curve(probes, count, GL_COST_DENSE);
        mean.experts[kind] = mean_curve(probes, count, GL_COST_EXPERTS);
        mean.head[kind] = mean_curve(probes, count, GL_COST_HEAD);
    }
    mean.latent = mean.gqa = mean.prompt = mean_curve(probes, count, GL_COST_ATTENTION);
    mean.state.count = 0;
    mean.launch_seconds = mean.small_rate = mean.logit_seconds = 0;
    mean.sampled_at_once = 1;
    for (uint32_t i = 0; i < count; i++) {
        mean.sequence_seconds += probes[i].sequence_seconds / count;
        mean.logit_seconds += probes[i].sample_seconds / count / vocab;
    }
    snprintf(mean.name, sizeof mean.name, "%s", gl_calibration_device(probes[0].calibration));
    return mean;
}

gl_status gl_time_cpu_rates(const gl_sizing *sizing, const gl_device_options *device,
                            uint32_t at_once, gl_rates *rates, gl_error *err) {
    probe *probes = gl_alloc(at_once, sizeof *probes);
    gl_status status = GL_OK;
    for (uint32_t i = 0; i < at_once && status == GL_OK; i++)
        status = gl_calibration_open(sizing->model, sizing->costs, device, at_once,
                                     &probes[i].calibration, err);
    if (status == GL_OK)
        status = time_together(probes, at_once, err);
    if (status == GL_OK)
        *rates = mean_rates(probes, at_once, gl_cpu_rates(device->dtype, device->threads, at_once),
                            sizing->costs->info->vocab);
    for (uint32_t i = 0; i < at_once; i++)
        gl_calibration_close(probes[i].calibration);
    free(probes);
    return status;
}
