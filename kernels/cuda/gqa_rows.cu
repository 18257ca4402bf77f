// gqa_rows.cu: grouped-query attention a row at a time, on tensor cores: decode, sparse attention,
// and all that must have the same bits.
//
// A block takes up to 16 query heads of one key head through some parts of the row's keys. Its
// warps take steps of keys in turn, each with buffers of its own, and meet only at the end of a
// part. A second kernel merges the rows that had several parts.
#include "kernels/cuda/flash.cuh"
#include "kernels/cuda/gqa.cuh"

namespace {

constexpr uint32_t warps = 4, threads = 32 * warps, tile_heads = GL_GQA_TILE_QUERIES;
constexpr uint32_t no_key = UINT32_MAX;

template <uint32_t Dim>
constexpr uint32_t step_keys = Dim > 128 ? 16 : 32;

template <uint32_t Dim>
using warp_queries = flash_rows<Dim, Dim, step_keys<Dim>>;

struct rows_args : gl_gqa_attend_op {
    float *parts, *part_weights;
    uint32_t first_row, most_parts;
    bool fixed_parts;

    __device__ size_t part_index(uint32_t part, uint32_t head) const {
        return ((size_t)blockIdx.x * most_parts + part) * cache.shape.heads + head;
    }
};

// A division says how a row's keys are cut into parts. A padding row has one empty part.
struct division {
    uint32_t keys, parts;
};

template <uint32_t Dim>
__device__ division divide(uint32_t count, const rows_args &op) {
    count = max(count, 1U);
    uint32_t keys = op.fixed_parts
                        ? fixed_part_keys(count)
                        : GL_ROUND_UP(GL_CEIL_DIV(count, op.most_parts), warps * step_keys<Dim>);
    return {keys, GL_CEIL_DIV(count, keys)};
}

template <uint32_t Dim>
union alignas(16) warp_memory {
    struct {
        padded_row<Dim> keys[step_keys<Dim>], values[step_keys<Dim>];
    } step;
    struct {
        float sums[tile_heads][Dim + 4];
        float log_weights[tile_heads];
    } result;
};

// Lane i knows the cache's row for key i. Keys past the end become zeros.
template <uint32_t Dim>
__device__ void fetch(padded_row<Dim> *to, const gl_bf16 *cache, uint32_t own_row) {
    constexpr uint32_t key_lanes = Dim / 8;
    uint32_t col = lane_id() % key_lanes * 8;
#pragma unroll
    for (uint32_t pass = 0; pass < step_keys<Dim>; pass += 32 / key_lanes) {
        uint32_t key = pass + lane_id() / key_lanes;
        uint32_t row = __shfl_sync(all_lanes, own_row, (int)key);
        copy_async(&to[key][col], cache + (size_t)(row == no_key ? 0 : row) * Dim + col,
                   row != no_key);
    }
}

// Keys arrive while the values before them are summed, and values while their keys are scored.
template <uint32_t Dim, typename Locate>
__device__ void attend_keys(warp_queries<Dim> &own, const rows_args &op, uint32_t first,
                            uint32_t end, Locate locate) {
    constexpr uint32_t keys = step_keys<Dim>, stride = warps * keys;
    auto &step = shared_memory<warp_memory<Dim>>()[warp_id()].step;
    const auto *cached_keys = static_cast<const gl_bf16 *>(op.cache.pages);
    const gl_bf16 *cached_values = cached_keys + GL_PAGE_TOKENS * Dim;
    uint32_t row = locate(first);
    fetch<Dim>(step.keys, cached_keys, row);
    commit_copies();
    for (; first < end; first += stride) {
        fetch<Dim>(step.values, cached_values, row);
        commit_copies();
        row = locate(first + stride);
        await_copies<1>();
        __syncwarp();
        float scores[keys / 8][4] = {};
        own.score(scores, step.keys);
        __syncwarp();
        if (first + stride < end)
            fetch<Dim>(step.keys, cached_keys, row);
        commit_copies();
        if (end - first < keys)
            own.hide(scores, (int32_t)(end - first - 1), (int32_t)(end - first - 1));
        own.weigh(scores, op.scale * log2_e);
        await_copies<1>();
        __syncwarp();
        own.add_values(scores, step.values);
        __syncwarp();
    }
}

// Leaves the warp's mean and its weight in shared memory.
template <uint32_t Dim>
__device__ void publish(const warp_queries<Dim> &own, uint32_t heads) {
    auto &result = shared_memory<warp_memory<Dim>>()[warp_id()].result;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t head = 8 * half + lane_id() / 4;
        float total = warp_reduce<4>(own.totals[half], add_op());
        if (head >= heads)
            continue;
        float share = total == 0.0F ? 0.0F : 1.0F / total;
        result.log_weights[head] = own.largest[half] + log2f(total);
#pragma unroll
        for (uint32_t i = 0; i < Dim / 8; i++)
            *reinterpret_cast<float2 *>(&result.sums[head][8 * i + lane_id() % 4 * 2]) = {
                own.sums[i][2 * half] * share, own.sums[i][2 * half + 1] * share};
    }
}

template <uint32_t Dim>
__device__ void store_result(const rows_args &op, uint32_t head, uint32_t col, pack<8> values) {
    size_t row = op.first_row + blockIdx.x;
    if (op.batch.positions[row] >= 0)
        apply_gates(values, op, row, head, col);
    store_pack(op.out, GL_BF16, (row * op.cache.shape.heads + head) * Dim + col, values);
}

template <uint32_t Dim>
__device__ void attend_part(const rows_args &op, const visible_tokens &tokens, division cut,
                            uint32_t part) {
    const gl_gqa_shape &shape = op.cache.shape;
    uint32_t row = op.first_row + blockIdx.x, group = shape.heads / shape.kv_heads;
    uint32_t kv_head = blockIdx.y % shape.kv_heads;
    uint32_t skipped = blockIdx.y / shape.kv_heads * tile_heads;
    uint32_t first_head = kv_head * group + skipped, heads = min(group - skipped, tile_heads);
    uint32_t first = part * cut.keys + warp_id() * step_keys<Dim>;
    uint32_t end = min((part + 1) * cut.keys, tokens.count);
    const int32_t *pages = op.batch.pages + (first < end ? op.batch.page_starts[row] : 0);
    await_inputs();

    warp_queries<Dim> own;
    if (first < end) {
        const auto *queries = static_cast<const gl_bf16 *>(op.queries) +
                              ((size_t)row * shape.heads + first_head) * Dim;
        own.load_queries(queries + min(lane_id() / 4, heads - 1) * Dim,
                         queries + min(lane_id() / 4 + 8, heads - 1) * Dim,
                         shared_memory<warp_memory<Dim>>() + warps);
        attend_keys<Dim>(own, op, first, end, [&](uint32_t from) {
            uint32_t key = from + lane_id() % step_keys<Dim>;
            return key < end ? key_row(shape, pages, kv_head, tokens[key]) : no_key;
        });
    }
    publish<Dim>(own, heads);
    __syncthreads();

    for (uint32_t at = threadIdx.x * 8; at < heads * Dim; at += threads * 8) {
        uint32_t head = at / Dim, col = at % Dim;
        running_mean mean;
#pragma unroll
        for (uint32_t warp = 0; warp < warps; warp++) {
            const auto &result = shared_memory<warp_memory<Dim>>()[warp].result;
            mean.add(load_pack<8>(result.sums[head], GL_F32, col), result.log_weights[head], 1.0F);
        }
        if (cut.parts == 1) {
            store_result<Dim>(op, first_head + head, col, mean.value());
        } else {
            size_t index = op.part_index(part, first_head + head);
            store_pack(op.parts, GL_F32, index * Dim + col, mean.value());
            if (col == 0)
                op.part_weights[index] = mean.largest + log2f(mean.total);
        }
    }
}

template <uint32_t Dim>
__global__ void __launch_bounds__(threads, 2) attend_rows(rows_args op) {
    start_next_kernel();
    visible_tokens tokens(op, op.first_row + blockIdx.x);
    division cut = divide<Dim>(tokens.count, op);
    for (uint32_t part = blockIdx.z; part < cut.parts; part += gridDim.z) {
        attend_part<Dim>(op, tokens, cut, part);
        __syncthreads();
    }
}

// A block takes a head of a row, and its threads share out the parts as well as the columns.
template <uint32_t Dim>
__global__ void __launch_bounds__(threads) merge_parts(rows_args op) {
    constexpr uint32_t packs = Dim / 8, ways = threads / packs;
    begin_kernel();
    uint32_t parts = divide<Dim>(visible_tokens(op, op.first_row + blockIdx.x).count, op).parts;
    if (parts == 1)
        return;
    uint32_t col = threadIdx.x % packs * 8;
    running_mean mean;
#pragma unroll 4
    for (uint32_t part = threadIdx.x / packs; part < parts; part += ways) {
        size_t at = op.part_index(part, blockIdx.y);
        mean.add(load_pack<8>(op.parts, GL_F32, at * Dim + col), op.part_weights[at], 1.0F);
    }
    running_mean *means = shared_memory<running_mean>();
    means[threadIdx.x] = mean;
    __syncthreads();
    if (threadIdx.x >= packs)
        return;
    for (uint32_t way = 1; way < min(ways, parts); way++) {
        const running_mean &other = means[way * packs + threadIdx.x];
        mean.add(other.sum, other.largest, other.total);
    }
    store_result<Dim>(op, blockIdx.y, col, mean.value());
}

template <uint32_t Dim>
void run(gl_cuda *cuda, const rows_args &args, uint32_t rows, uint32_t splits) {
    const gl_gqa_shape &shape = args.cache.shape;
    uint32_t tiles = GL_CEIL_DIV(shape.heads / shape.kv_heads, tile_heads);
    launch(cuda, GL_STREAM_MAIN, attend_rows<Dim>, {rows, shape.kv_heads * tiles, splits}, threads,
           warps * sizeof(warp_memory<Dim>) + threads * warp_queries<Dim>::parked_bytes, args);
    if (args.most_parts > 1)
        launch(cuda, GL_STREAM_MAIN, merge_parts<Dim>, {rows, shape.heads}, threads,
               threads * sizeof(running_mean), args);
}

} // namespace

void gl_gqa_attend_rows(gl_cuda *cuda, const gl_gqa_attend_op *op, uint32_t first_row,
                        uint32_t rows, uint32_t most_parts, uint32_t splits) {
    uint32_t dim = op->cache.shape.head_dim;
    auto *of_size = dim == 64 ? run<64> : dim == 128 ? run<128> : run<256>;
    of_size(cuda,
            {*op, cuda->gqa.parts, cuda->gqa.part_weights, first_row, most_parts,
             cuda->device.deterministic},
            rows, splits);
}
