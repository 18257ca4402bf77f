// relative.cu: relative-position attention.
//
// On tensor cores a block takes 128 queries of one head, and a warp 16 of them, past the keys that
// their mask shows. Each step brings 32 keys, their values and 32 more positions. A warp scores
// its queries against a run of positions, and shuffles each row sideways onto its keys.
#include "kernels/cuda/clips.cuh"
#include "kernels/cuda/flash.cuh"
#include "kernels/cuda/warp_attention.cuh"

namespace {

using attend_args = clip_args<gl_relative_attend_op>;

constexpr uint32_t threads = 256, block_queries = GL_CLIP_GRAIN, step_keys = 32;
// A step needs block_queries + step_keys positions, while the next step's are fetched.
constexpr uint32_t ring_rows = block_queries + 2 * step_keys;

// Key j meets the block's query r at position j - r + block_queries - 1.
template <uint32_t Dim>
struct operands {
    padded_row<Dim> keys[2][step_keys], values[2][step_keys];
    padded_row<Dim> positions[ring_rows];
};

// Copies rows `first` to first + step_keys - 1, with zeros for those outside [least, end).
template <uint32_t Dim>
__device__ void fetch_rows(padded_row<Dim> *to, const gl_bf16 *row_zero, size_t stride,
                           int32_t first, int32_t least, int32_t end) {
    constexpr uint32_t row_chunks = Dim / 8;
    uint32_t col = threadIdx.x % row_chunks * 8;
#pragma unroll
    for (uint32_t pass = 0; pass < step_keys; pass += threads / row_chunks) {
        uint32_t row = pass + threadIdx.x / row_chunks;
        int32_t index = first + (int32_t)row;
        bool valid = index >= least && index < end;
        copy_async(&to[row][col], row_zero + (valid ? index * (int64_t)stride : 0) + col, valid);
    }
}

// This fetches the operands of one head of one clip.
template <uint32_t Dim>
struct head_source {
    const gl_bf16 *queries, *offset_zero;
    uint32_t width;
    int32_t frames, past, future;

    __device__ void fetch_positions(operands<Dim> &to, uint32_t position) const {
        auto offset = (int32_t)(position + 1 - (blockIdx.x + 1) * block_queries);
        fetch_rows<Dim>(to.positions + position % ring_rows, offset_zero, width, offset, -past,
                        future + 1);
    }

    __device__ void fetch_step(operands<Dim> &to, uint32_t key) const {
        uint32_t turn = key / step_keys % 2;
        size_t stride = 3 * (size_t)width;
        fetch_rows<Dim>(to.keys[turn], queries + width, stride, key, 0, frames);
        fetch_rows<Dim>(to.values[turn], queries + 2 * (size_t)width, stride, key, 0, frames);
        fetch_positions(to, key + block_queries);
        commit_copies();
    }
};

__device__ uint32_t add_bias(uint32_t pair, const float *bias) {
    return pack_bf16(low_bf16(pair) + bias[0], high_bf16(pair) + bias[1]);
}

template <uint32_t Dim>
struct warp_queries : flash_rows<Dim, Dim, step_keys> {
    uint32_t position_query[Dim / 16][4];
    // These are the scores against the last step's final 16 positions, and then against this
    // step's.
    float placed[2 + step_keys / 8][4];

    __device__ void load(const gl_bf16 *low, const gl_bf16 *high, const float *content_bias,
                         const float *position_bias) {
#pragma unroll
        for (uint32_t col = 0; col < Dim; col += 16) {
            uint32_t plain[4];
            load_query_fragment(plain, low, high, col);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t own = col + i / 2 * 8 + lane_id() % 4 * 2;
                this->query[col / 16][i] = add_bias(plain[i], content_bias + own);
                position_query[col / 16][i] = add_bias(plain[i], position_bias + own);
            }
        }
    }

    __device__ void score_positions(float (*to)[4], const operands<Dim> &from,
                                    uint32_t position) const {
#pragma unroll
        for (int i = 0; i < 8; i++)
            to[i / 4][i % 4] = 0.0F;
#pragma unroll
        for (uint32_t col = 0; col < Dim; col += 16)
            score_keys(to, position_query[col / 16], from.positions + position % ring_rows, col);
    }

    // Row r's key c takes column c + 15 - r of `placed`, which a lane of the same four holds.
    __device__ void shift_onto_keys(float (&scores)[step_keys / 8][4]) const {
        uint32_t shift = 7 - lane_id() / 4, own = lane_id() % 4 * 2;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int half = i / 2;
            bool odd = (i + shift) % 2, wraps = own + odd < shift;
            auto sender = (int)((own + i % 2 + shift) / 2);
#pragma unroll
            for (uint32_t n = 0; n < step_keys / 8; n++) {
                const float *near = placed[n + 1 - half] + 2 * half;
                const float *far = placed[n + 2 - half] + 2 * half;
                float even_sent = wraps ? far[0] : near[0], odd_sent = wraps ? far[1] : near[1];
                scores[n][i] = __shfl_sync(all_lanes, odd ? odd_sent : even_sent, sender, 4);
            }
        }
    }

    __device__ void score_step(float (&scores)[step_keys / 8][4], const operands<Dim> &from,
                               uint32_t key, bool first) {
        uint32_t position = key + block_queries - 16 * (warp_id() + 1);
        if (first)
            score_positions(placed, from, position);
#pragma unroll
        for (uint32_t more = 16; more <= step_keys; more += 16)
            score_positions(placed + more / 8, from, position + more);
        shift_onto_keys(scores);
#pragma unroll
        for (int i = 0; i < 8; i++)
            placed[i / 4][i % 4] = placed[step_keys / 8 + i / 4][i % 4];
        this->score(scores, from.keys[key / step_keys % 2]);
    }
};

struct key_range {
    uint32_t first, end;
};

// Returns the keys that the frames from `first` to `last` see. Those past the clip's end stand in
// for its last.
__device__ key_range keys_seen(const gl_clip_span &clip, uint32_t first, uint32_t last) {
    gl_key_window window = gl_window_of(clip);
    return {gl_first_key(window, min(first, clip.rows - 1)),
            gl_end_key(window, min(last, clip.rows - 1), clip.rows)};
}

__device__ void hide_unseen(float (&scores)[step_keys / 8][4], uint32_t first_key,
                            const key_range (&seen)[2]) {
#pragma unroll
    for (uint32_t i = 0; i < step_keys / 2; i++) {
        uint32_t key = first_key + i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
        if (key < seen[i / 2 % 2].first || key >= seen[i / 2 % 2].end)
            scores[i / 4][i % 4] = -INFINITY;
    }
}

template <uint32_t Dim>
__global__ void __launch_bounds__(threads, 1) attend_tiles(attend_args op) {
    begin_kernel();
    gl_clip_span clip = op.listed[blockIdx.z];
    uint32_t first_query = blockIdx.x * block_queries, width = op.heads * Dim;
    if (first_query >= clip.rows)
        return;
    size_t head = (size_t)blockIdx.y * Dim, stride = 3 * (size_t)width;
    gl_reach reach = gl_mask_reach(clip.mask, clip.rows);
    head_source<Dim> source = {
        static_cast<const gl_bf16 *>(op.qkv) + clip.first_row * stride + head,
        static_cast<const gl_bf16 *>(op.positions) + (size_t)op.zero_row * width + head,
        width,
        (int32_t)clip.rows,
        (int32_t)reach.past,
        (int32_t)reach.future};
    auto &shared = *shared_memory<operands<Dim>>();
    key_range of_block = keys_seen(clip, first_query, first_query + block_queries - 1);
    uint32_t key = of_block.first / step_keys * step_keys;
    for (uint32_t early = 0; early < block_queries; early += step_keys)
        source.fetch_positions(shared, key + early);
    source.fetch_step(shared, key);

    first_query += 16 * warp_id();
    uint32_t low = first_query + lane_id() / 4;
    key_range of_warp = keys_seen(clip, first_query, first_query + 15);
    key_range seen[2] = {keys_seen(clip, low, low), keys_seen(clip, low + 8, low + 8)};
    warp_queries<Dim> own;
    own.load(source.queries + min(low, clip.rows - 1) * stride,
             source.queries + min(low + 8, clip.rows - 1) * stride, op.content_bias + head,
             op.position_bias + head);

    for (; key < of_block.end; key += step_keys) {
        await_copies<0>();
        __syncthreads();
        if (key + step_keys < of_block.end)
            source.fetch_step(shared, key + step_keys);
        if (first_query >= clip.rows || key + step_keys <= of_warp.first || key >= of_warp.end)
            continue;
        float scores[step_keys / 8][4];
        own.score_step(scores, shared, key, key <= of_warp.first);
        if (key < seen[1].first || key + step_keys > seen[0].end)
            hide_unseen(scores, key, seen);
        own.weigh(scores, op.scale * log2_e);
        own.add_values(scores, shared.values[key / step_keys % 2]);
    }

    scale_rows(own.sums, 1.0F / warp_reduce<4>(own.totals[0], add_op()),
               1.0F / warp_reduce<4>(own.totals[1], add_op()));
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (low + 8 * half < clip.rows)
            store_row(static_cast<gl_bf16 *>(op.out) +
                          ((size_t)clip.first_row + low + 8 * half) * width + head,
                      own.sums, half);
}

__device__ float rounded(float value, gl_dtype act) {
    return act == GL_BF16 ? low_bf16(pack_bf16(value, 0.0F)) : value;
}

// For F32 and for any head size: a warp takes a head of one frame, 32 keys at a step.
__global__ void __launch_bounds__(32) attend_any(attend_args op) {
    begin_kernel();
    gl_clip_span clip = op.listed[blockIdx.z];
    uint32_t frame = blockIdx.x;
    if (frame >= clip.rows)
        return;
    size_t dim = op.head_dim, width = op.heads * dim, head = blockIdx.y * dim;
    auto start = [&](size_t row, size_t part) {
        return ((clip.first_row + row) * 3 + part) * width + head;
    };
    float *weights = shared_memory<float>(), *sums = weights + 32;
    float *content_query = sums + dim, *position_query = content_query + dim;
    for (uint32_t col = lane_id(); col < dim; col += 32) {
        float query = gl_load(op.qkv, op.act, start(frame, 0) + col);
        content_query[col] = rounded(query + op.content_bias[head + col], op.act);
        position_query[col] = rounded(query + op.position_bias[head + col], op.act);
    }

    key_range seen = keys_seen(clip, frame, frame);
    warp_attention attention(weights, sums, op.head_dim);
    for (uint32_t first = seen.first; first < seen.end; first += 32) {
        auto own_score = [&] {
            uint32_t key = first + lane_id();
            size_t position = ((size_t)op.zero_row + key - frame) * width + head;
            float score = 0.0F;
            for (uint32_t col = 0; col < dim; col++)
                score += content_query[col] * gl_load(op.qkv, op.act, start(key, 1) + col) +
                         position_query[col] * gl_load(op.positions, op.act, position + col);
            return score * op.scale;
        };
        auto value = [&](uint32_t key, uint32_t col) {
            return gl_load(op.qkv, op.act, start(first + key, 2) + col);
        };
        attention.add_keys(min(seen.end - first, 32U), own_score, value);
    }
    attention.finish([&](uint32_t col, float result) {
        gl_store(op.out, op.act, ((size_t)clip.first_row + frame) * width + head + col, result);
    });
}

template <uint32_t Dim>
void run_tiles(gl_cuda *cuda, const gl_relative_attend_op &op) {
    launch_clips(cuda, attend_tiles<Dim>, op, block_queries, op.heads, threads,
                 sizeof(operands<Dim>));
}

} // namespace

void gl_cuda_relative_attend(gl_device *device, gl_stream /*stream*/,
                             const gl_relative_attend_op *op) {
    gl_cuda *cuda = gl_cuda_of(device);
    if (device->dtype == GL_BF16 && op->head_dim == 128)
        run_tiles<128>(cuda, *op);
    else if (device->dtype == GL_BF16 && op->head_dim == 64)
        run_tiles<64>(cuda, *op);
    else
        launch_clips(cuda, attend_any, *op, 1, op->heads, 32,
                     sizeof(float) * (32 + 3 * (size_t)op->head_dim));
}
