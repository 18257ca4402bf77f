/* rates.h: how fast a kind of worker and its links are taken to be. Nothing is timed here. */
#ifndef GL_MODEL_COST_RATES_H
#define GL_MODEL_COST_RATES_H
#include "model/cost/costs.h"
#include "parallel/planner/hardware.h"
#include "parallel/transport/links.h"

enum { GL_CURVE_POINTS = 16 };

/* The seconds that an operation takes for each byte that it reads, by its flops for each byte.
 * Beyond the last point, time grows as the flops do. With no points it takes no time. */
typedef struct {
    uint32_t count;
    double intensity[GL_CURVE_POINTS], seconds_per_byte[GL_CURVE_POINTS];
} gl_rate_curve;

double gl_curve_seconds(const gl_rate_curve *curve, double bytes, double flops);

/* A link's speed in one direction, for one worker. */
typedef struct {
    double bytes_per_second, latency_seconds;
} gl_link_rate;

/* A product's kernel depends on its weights and its inputs. */
typedef enum { GL_UNQUANTIZED, GL_QUANTIZED, GL_FP8_INPUTS, GL_PRODUCT_KINDS } gl_product_kind;

typedef enum {
    GL_FROM_MEASURED_RATES, /* the kernels that were timed, and NCCL's send and receive */
    GL_FOR_THE_DESIGN,      /* also those not yet timed, at a share of others' published rates */
    GL_PREDICTIONS
} gl_prediction;

typedef struct {
    char name[96];
    gl_device_traits device;
    gl_effort peaks; /* the maker's, of one GPU; zeros for a CPU */

    gl_rate_curve dense[GL_PRODUCT_KINDS], experts[GL_PRODUCT_KINDS], head[GL_PRODUCT_KINDS];
    gl_rate_curve latent, gqa, prompt, state; /* the first two are attention in decode */
    uint32_t expanded_rows; /* from which a span's latent attention is not absorbed; 0 on a CPU */
    bool shares_pages;      /* the rows of a short span read their latent pages once */
    bool fuses;

    /* These are the times that kernels take however little they do. */
    double launch_seconds, latent_seconds, experts_seconds, route_seconds;
    double small_rate;       /* bytes/s of norms and stores; 0 if the dense curve has their time */
    double sequence_seconds; /* what a sequence adds to one layer */
    double logit_seconds;    /* sampling, for each logit of a row */
    uint32_t sampled_at_once;
    double shared_sample_rate; /* bytes/s where blocks share a row's logits; 0 if they never do */

    gl_link_rate peer, network; /* send and receive, within a host and between hosts */
    /* These are for kernels that send by themselves. The first is that of a gather in any case. */
    gl_link_rate peer_store, network_store;
    gl_store_reach store_reach;
    double table_row_seconds; /* fetching a table row from the host's memory */
} gl_rates;

/* Other GPUs than the H100 get its rates, scaled by the makers' peaks. NULL stands for a GPU that
 * is not in the table, and is taken to be an H100. */
gl_rates gl_gpu_rates(const gl_gpu *gpu, gl_device_traits device, gl_prediction prediction);
/* Returns nominal rates for a worker with so many threads, `per_host` of which share a host. */
gl_rates gl_cpu_rates(gl_dtype dtype, uint32_t threads, uint32_t per_host);

#endif
