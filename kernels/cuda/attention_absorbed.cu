// attention_absorbed.cu: paged latent attention with mma.sync.
// A block takes 32 heads of one row through the cache, page by page.
#include "kernels/cuda/attention_plan.cuh"

namespace {

constexpr uint32_t threads = 256, block_heads = GL_MLA_BLOCK_HEADS, page_keys = GL_PAGE_TOKENS;
static_assert(page_keys == 32 && round_rows == threads, "see the roles of threads below");

using page_rows = padded_row<slot_width>[page_keys];

// This is the start of shared memory. The stages of pages follow it.
struct workspace : absorbed_plan {
    alignas(16) float scores[4][block_heads][page_keys + 8]; // from each quarter of the columns
    padded_row<page_keys> weights[block_heads];
    float factors[block_heads]; // by which each head's sums are to be multiplied
};

// Eight threads copy each key. Slots past the row's position may hold NaN, so they become zeros.
__device__ void fetch_page(page_rows &to, const gl_absorbed_attention &op, size_t page,
                           int32_t keys) {
    uint32_t key = threadIdx.x / 8;
    const gl_bf16 *from =
        static_cast<const gl_bf16 *>(op.cache.slots) + (page * page_keys + key) * slot_width;
#pragma unroll
    for (uint32_t col = 0; col < slot_width; col += 64)
        copy_async(&to[key][col + threadIdx.x % 8 * 8], from + col + threadIdx.x % 8 * 8,
                   (int32_t)key < keys);
}

// For the scores, a warp has 16 heads and a quarter of the latent and of the rotary columns.
struct query_quarter {
    static constexpr uint32_t latent_steps = kv_rank / 64;
    uint32_t latent[latent_steps][4], rotary[4];

    static __device__ uint32_t head() { return warp_id() / 4 * 16 + lane_id() / 4; }
    static __device__ uint32_t quarter() { return warp_id() % 4; }

    __device__ void load(const gl_absorbed_attention &op, uint32_t row, int32_t position) {
        const gl_mla_shape &shape = op.cache.shape;
        uint32_t own = blockIdx.y * block_heads + head();
        size_t low = (size_t)row * shape.heads + min(own, shape.heads - 1);
        size_t high = (size_t)row * shape.heads + min(own + 8, shape.heads - 1);
        const auto *latents = static_cast<const gl_bf16 *>(op.latents);
#pragma unroll
        for (uint32_t i = 0; i < latent_steps; i++)
            load_query_fragment(latent[i], latents + low * kv_rank, latents + high * kv_rank,
                                (quarter() * latent_steps + i) * 16);
        const gl_bf16 *queries = static_cast<const gl_bf16 *>(op.queries) + shape.nope_dim;
        uint32_t width = shape.nope_dim + rope_dim;
        load_query_fragment(rotary, queries + low * width, queries + high * width, quarter() * 16);
        rotate_query_fragment(rotary, op.cache.frequencies, quarter() * 16, position, position);
    }

    __device__ void score(const page_rows &keys, workspace *shared) const {
        float scores[4][4] = {};
#pragma unroll
        for (uint32_t i = 0; i < 2 * latent_steps; i++)
            score_keys(scores + i % 2 * 2, latent[i / 2], keys + i % 2 * 16,
                       (quarter() * latent_steps + i / 2) * 16);
        score_keys(scores, rotary, keys, kv_rank + quarter() * 16);
        score_keys(scores + 2, rotary, keys + 16, kv_rank + quarter() * 16);
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            *reinterpret_cast<float2 *>(
                &shared->scores[quarter()][head() + i % 2 * 8][i / 2 * 8 + lane_id() % 4 * 2]) = {
                scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]};
    }
};

// For the softmax, eight threads have a head, and each has four keys of a page.
struct page_softmax {
    float largest = -INFINITY, total = 0.0F;

    static __device__ uint32_t head() { return threadIdx.x / 8; }

    __device__ void weigh(workspace *shared, float scale, int32_t keys) {
        uint32_t first = threadIdx.x % 8 * 4;
        float scores[4] = {};
#pragma unroll
        for (auto &quarter : shared->scores) {
            float4 part = *reinterpret_cast<const float4 *>(&quarter[head()][first]);
            scores[0] += part.x;
            scores[1] += part.y;
            scores[2] += part.z;
            scores[3] += part.w;
        }
        float before = largest;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[i] = (int32_t)first + i < keys ? scores[i] * scale : -INFINITY;
            largest = fmaxf(largest, scores[i]);
        }
        largest = warp_reduce<8>(largest, max_op());
        float fade = fast_exp2(before - largest);
        total *= fade;
#pragma unroll
        for (float &score : scores)
            total += score = fast_exp2(score - largest);
        *reinterpret_cast<uint2 *>(&shared->weights[head()][first]) = {
            pack_bf16(scores[0], scores[1]), pack_bf16(scores[2], scores[3])};
        if (first == 0)
            shared->factors[head()] = fade;
    }
};

// For the weighted sum, a warp has all 32 heads and 64 of the columns.
struct value_sums {
    float sums[2][8][4] = {};

    __device__ void scale(const workspace *shared) {
#pragma unroll
        for (int m = 0; m < 2; m++)
            scale_rows(sums[m], shared->factors[16 * m + lane_id() / 4],
                       shared->factors[16 * m + 8 + lane_id() / 4]);
    }

    __device__ void add(const page_rows &values, const workspace *shared) {
#pragma unroll
        for (uint32_t key = 0; key < page_keys; key += 16) {
            uint32_t weights[2][4];
#pragma unroll
            for (int m = 0; m < 2; m++)
                load_fragments(weights[m],
                               &shared->weights[16 * m + lane_id() % 16][key + lane_id() / 16 * 8]);
#pragma unroll
            for (int n = 0; n < 8; n += 2) {
                uint32_t b[4];
                load_value_fragments(b, values + key, warp_id() * 64 + n * 8);
#pragma unroll
                for (int m = 0; m < 2; m++) {
                    mma(sums[m][n], weights[m], b[0], b[1]);
                    mma(sums[m][n + 1], weights[m], b[2], b[3]);
                }
            }
        }
    }

    __device__ void store(gl_bf16 *out, uint32_t heads) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t head = blockIdx.y * block_heads + 8 * i + lane_id() / 4;
            if (head < heads)
                store_row(out + (size_t)head * kv_rank + warp_id() * 64, sums[i / 2], i % 2);
        }
    }
};

template <int Stages>
__device__ void attend_pages(const gl_absorbed_attention &op, const absorbed_job &job) {
    workspace *shared = shared_memory<workspace>();
    auto *stages = reinterpret_cast<page_rows *>(shared + 1);
    uint32_t row = job.first_row, first = job.first_step, end = job.end_step;
    auto position = (int32_t)job.keys - 1;
    const int32_t *pages = op.batch.pages + op.batch.page_starts[row];
    auto keys_from = [&](uint32_t page) { return position + 1 - (int32_t)(page * page_keys); };
    int32_t next_page = pages[first];
    auto fetch = [&](uint32_t page) {
        if (page < end) {
            fetch_page(stages[page % Stages], op, next_page, keys_from(page));
            next_page = pages[min(page + 1, end - 1)];
        }
        commit_copies();
    };
    await_inputs();
    for (uint32_t page = first; page < first + Stages - 1; page++)
        fetch(page);
    query_quarter query;
    query.load(op, row, position);

    page_softmax softmax;
    value_sums values;
    for (uint32_t page = first; page < end; page++) {
        await_copies<Stages - 2>();
        __syncthreads();
        fetch(page + Stages - 1);
        query.score(stages[page % Stages], shared);
        __syncthreads();
        softmax.weigh(shared, op.scale * log2_e, keys_from(page));
        __syncthreads();
        values.scale(shared);
        values.add(stages[page % Stages], shared);
    }

    float total = warp_reduce<8>(softmax.total, add_op());
    uint32_t head = blockIdx.y * block_heads + softmax.head();
    __syncthreads();
    if (threadIdx.x % 8 == 0) {
        shared->factors[softmax.head()] = 1.0F / total;
        if (job.log_weights && head < op.cache.shape.heads)
            job.log_weights[head] = softmax.largest + log2f(total);
    }
    __syncthreads();
    values.scale(shared);
    values.store(job.out, op.cache.shape.heads);
}

template <int Stages>
__global__ void __launch_bounds__(threads, 1) attend_absorbed(gl_absorbed_attention op) {
    start_next_kernel();
    absorbed_planner<page_keys> planner(op);
    planner.for_each_job([&](const absorbed_job &job) { attend_pages<Stages>(op, job); });
    planner.record();
}

constexpr size_t attend_bytes(int stages) {
    return sizeof(workspace) + stages * sizeof(page_rows);
}

} // namespace

void gl_attend_absorbed(gl_cuda *cuda, const gl_absorbed_attention *op, uint32_t stretches,
                        uint32_t tile_blocks) {
    bool roomy = cuda->shared_bytes >= attend_bytes(3);
    launch(cuda, GL_STREAM_MAIN, roomy ? attend_absorbed<3> : attend_absorbed<2>,
           {stretches, tile_blocks}, threads, attend_bytes(roomy ? 3 : 2), *op);
}
