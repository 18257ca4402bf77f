// attention_absorbed.cu: paged latent attention on tensor cores.
//
// A block takes 32 heads of a row through the cache, page by page. With few rows, all their pages
// are laid end to end and cut into one equal stretch for each block, whatever the lengths; a second
// kernel merges the rows that were cut. Otherwise, and always for the same bits, a block has a row.
#include "kernels/cuda/attention.cuh"

namespace {

constexpr uint32_t threads = 256, block_heads = 32, page_keys = GL_PAGE_TOKENS;
static_assert(page_keys == 32 && GL_MLA_SPLIT_ROWS == threads, "see the roles of threads below");

using page_rows = padded_row<slot_width>[page_keys];

struct alignas(16) plan_memory {
    uint64_t reduce[32];
    uint32_t first_pages[GL_MLA_SPLIT_ROWS + 1]; // where each row starts, end to end
};

// This is the start of shared memory. The stages of pages follow it.
struct workspace : plan_memory {
    alignas(16) float scores[4][block_heads][page_keys + 8]; // from each quarter of the columns
    padded_row<page_keys> weights[block_heads];
    float factors[block_heads]; // by which each head's sums are to be multiplied
};

struct attend_args : gl_absorbed_attention {
    gl_bf16 *parts; // NULL if each block takes a whole row
    float *part_weights;
    uint32_t stretches;
};

__device__ uint32_t pages_of(const gl_batch &batch, uint32_t row) {
    return (uint32_t)(batch.positions[row] + (int32_t)page_keys) / page_keys;
}

// Fills first_pages, and returns the length of a stretch.
__device__ uint32_t plan_stretches(const attend_args &op) {
    plan_memory *plan = shared_memory<plan_memory>();
    auto scan = block_scan(threadIdx.x < op.batch.rows ? pages_of(op.batch, threadIdx.x) : 0U);
    plan->first_pages[threadIdx.x] = scan.before;
    if (threadIdx.x == 0)
        plan->first_pages[threads] = scan.total;
    __syncthreads();
    return max(GL_CEIL_DIV(scan.total, op.stretches), 1U);
}

// Eight threads copy each key. Slots past the row's position may hold NaN, so they become zeros.
__device__ void fetch_page(page_rows &to, const attend_args &op, size_t page, int32_t keys) {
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

    __device__ void load(const attend_args &op, uint32_t row, int32_t position) {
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
struct running_softmax {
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

// Attends over pages [first, end) of a row, into `out`. `out_weights` is for a part of a row.
template <int Stages>
__device__ void attend_pages(const attend_args &op, uint32_t row, uint32_t first, uint32_t end,
                             gl_bf16 *out, float *out_weights) {
    workspace *shared = shared_memory<workspace>();
    auto *stages = reinterpret_cast<page_rows *>(shared + 1);
    int32_t position = op.batch.positions[row];
    const int32_t *pages = op.batch.pages + (first < end ? op.batch.page_starts[row] : 0);
    auto keys_from = [&](uint32_t page) { return position + 1 - (int32_t)(page * page_keys); };
    int32_t next_page = first < end ? pages[first] : 0;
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

    running_softmax softmax;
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
        shared->factors[softmax.head()] = first < end ? 1.0F / total : 0.0F;
        if (out_weights && head < op.cache.shape.heads)
            out_weights[head] = softmax.largest + log2f(total);
    }
    __syncthreads();
    values.scale(shared);
    values.store(out, op.cache.shape.heads);
}

// Returns the last row that starts at or before `page`.
__device__ uint32_t row_at(const uint32_t *first_pages, uint32_t page) {
    uint32_t row = 0;
    for (uint32_t step = GL_MLA_SPLIT_ROWS / 2; step > 0; step /= 2)
        row += first_pages[row + step] <= page ? step : 0;
    return row;
}

// A stretch's part of a row is kept at index stretch + row, which no other such pair has.
template <int Stages, bool Split>
__global__ void __launch_bounds__(threads, 1) attend_absorbed(attend_args op) {
    start_next_kernel();
    size_t heads = op.cache.shape.heads;
    auto *out = static_cast<gl_bf16 *>(op.out);
    if constexpr (!Split) {
        uint32_t row = op.batch.rows - 1 - blockIdx.x; // a prompt's longest rows first
        attend_pages<Stages>(op, row, 0, pages_of(op.batch, row), out + row * heads * kv_rank,
                             nullptr);
    } else {
        const uint32_t *first_pages = shared_memory<plan_memory>()->first_pages;
        uint32_t stretch = plan_stretches(op);
        uint32_t at = blockIdx.x * stretch;
        uint32_t stop = min(at + stretch, first_pages[threads]);
        if (at >= stop && blockIdx.x == 0)
            await_inputs();
        while (at < stop) {
            uint32_t row = row_at(first_pages, at);
            uint32_t start = first_pages[row];
            uint32_t end = min(first_pages[row + 1], stop);
            bool whole = at == start && end == first_pages[row + 1];
            size_t part = (blockIdx.x + row) * heads;
            attend_pages<Stages>(op, row, at - start, end - start,
                                 whole ? out + row * heads * kv_rank : op.parts + part * kv_rank,
                                 whole ? nullptr : op.part_weights + part);
            at = end;
        }
    }
}

// A block merges 256 columns of a head: each warp sums every eighth part.
constexpr uint32_t merge_cols = 256, merge_warps = threads / 32;

struct merge_memory : plan_memory {
    pack<8> sums[merge_warps][32];
    float largest[merge_warps], totals[merge_warps];
};

__global__ void __launch_bounds__(threads) merge_parts(attend_args op) {
    start_next_kernel();
    merge_memory *shared = shared_memory<merge_memory>();
    uint32_t stretch = plan_stretches(op);
    uint32_t row = blockIdx.x;
    uint32_t start = shared->first_pages[row];
    uint32_t end = shared->first_pages[row + 1];
    uint32_t first = start / stretch + row;
    uint32_t parts = start < end ? (end - 1) / stretch - start / stretch + 1 : 0;
    await_inputs();
    if (parts == 1)
        return;

    size_t heads = op.cache.shape.heads;
    uint32_t col = blockIdx.z * merge_cols + lane_id() * 8;
    running_mean mean;
#pragma unroll 4
    for (uint32_t part = warp_id(); part < parts; part += merge_warps) {
        size_t at = (first + part) * heads + blockIdx.y;
        mean.add(load_pack<8>(op.parts, GL_BF16, at * kv_rank + col), op.part_weights[at], 1.0F);
    }
    shared->sums[warp_id()][lane_id()] = mean.sum;
    if (lane_id() == 0) {
        shared->largest[warp_id()] = mean.largest;
        shared->totals[warp_id()] = mean.total;
    }
    __syncthreads();
    if (warp_id() > 0)
        return;
#pragma unroll
    for (uint32_t warp = 1; warp < merge_warps; warp++)
        mean.add(shared->sums[warp][lane_id()], shared->largest[warp], shared->totals[warp]);
    store_pack(op.out, GL_BF16, (row * heads + blockIdx.y) * kv_rank + col, mean.value());
}

template <int Stages>
constexpr size_t attend_bytes = sizeof(workspace) + Stages * sizeof(page_rows);

template <int Stages>
void run(gl_cuda *cuda, const gl_absorbed_attention *op) {
    uint32_t rows = op->batch.rows;
    uint32_t heads = op->cache.shape.heads;
    uint32_t head_blocks = GL_CEIL_DIV(heads, block_heads);
    if (cuda->device.deterministic || rows > GL_MLA_SPLIT_ROWS) {
        launch(cuda, GL_STREAM_MAIN, attend_absorbed<Stages, false>, {rows, head_blocks}, threads,
               attend_bytes<Stages>, {*op, nullptr, nullptr, 0});
        return;
    }
    attend_args args = {*op, cuda->attention.parts, cuda->attention.part_weights,
                        GL_MAX(cuda->multiprocessors / head_blocks, 1)};
    launch(cuda, GL_STREAM_MAIN, attend_absorbed<Stages, true>, {args.stretches, head_blocks},
           threads, attend_bytes<Stages>, args);
    launch(cuda, GL_STREAM_MAIN, merge_parts, {rows, heads, kv_rank / merge_cols}, threads,
           sizeof(merge_memory), args);
}

} // namespace

void gl_attend_absorbed(gl_cuda *cuda, const gl_absorbed_attention *op) {
    if (cuda->shared_bytes >= attend_bytes<3>)
        run<3>(cuda, op);
    else
        run<2>(cuda, op);
}
