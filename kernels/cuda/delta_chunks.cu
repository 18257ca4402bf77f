// delta_chunks.cu: the gated delta rule on tensor cores, 32 tokens at a time, for prompts.
//
// One kernel does, for all chunks at once, what does not depend on the state: see delta.h. In the
// other a block carries one head's state through a span. A warp has 16 of its columns as F32 sums,
// and works on transposes, so that each product's sums are the next one's first operand.
// Operands are F16, since the errors of BF16 would add up to more than the result's own rounding.
#include "kernels/cuda/delta.cuh"
#include "kernels/cuda/flash.cuh"

namespace {

constexpr uint32_t dim = GL_DELTA_DIM, chunk = GL_DELTA_CHUNK;
constexpr uint32_t prepare_warps = 4, carry_threads = dim / 16 * 32;
static_assert(chunk == 32, "a lane has one token of a chunk");
// Nothing survives such a decay, and a bound keeps the differences of running sums accurate.
constexpr float least_log_decay = -60.0F;
// This bound leaves F16 room for the sums that are formed within a chunk.
constexpr float largest_operand = 32.0F;

struct chunk_args : gl_delta_op {
    gl_delta_scratch scratch;
    gl_span_list spans;

    // The chunks of all spans lie end to end in the scratch memory.
    __device__ size_t first_chunk(uint32_t span) const {
        uint32_t chunks = 0;
        for (uint32_t i = 0; i < span; i++)
            chunks += GL_CEIL_DIV(spans.at[i].rows, chunk);
        return chunks;
    }
};

struct prepare_memory {
    gl_chunk_keys vectors, rests;    // the second has what rounding took from the first
    float dots[2][chunk][chunk + 1]; // of keys, and of queries, with keys
    alignas(16) float overlaps[prepare_warps][chunk][chunk]; // each warp's decayed dots of keys
};

__device__ gl_f16 to_f16(float value) {
    return (gl_f16)pack_f16(value, 0.0F);
}

// Rounds to the 11 bits of F16, so that the rest is known.
__device__ float leading_part(float value) {
    return __uint_as_float((__float_as_uint(value) + 0x1000U) & ~0x1FFFU);
}

// A warp writes `from` as a unit vector, or zeros.
__device__ void store_unit(gl_f16 *to, gl_f16 *rest, const float *from, bool valid) {
    float4 v = valid ? reinterpret_cast<const float4 *>(from)[lane_id()] : float4{};
    float squares = v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    float scale = unit_scale(warp_reduce(squares, add_op()));
    v = {v.x * scale, v.y * scale, v.z * scale, v.w * scale};
    float4 lead = {leading_part(v.x), leading_part(v.y), leading_part(v.z), leading_part(v.w)};
    reinterpret_cast<uint2 *>(to)[lane_id()] = {pack_f16(lead.x, lead.y), pack_f16(lead.z, lead.w)};
    reinterpret_cast<uint2 *>(rest)[lane_id()] = {pack_f16(v.x - lead.x, v.y - lead.y),
                                                  pack_f16(v.z - lead.z, v.w - lead.w)};
}

// A warp takes half of the keys or of the queries. The rests count here: where a head forgets fast,
// its result is one of these dots times a value, and the norm magnifies a small dot's error.
__device__ void multiply_by_keys(prepare_memory *shared) {
    uint32_t kind = warp_id() / 2, first = warp_id() % 2 * 16;
    float dots[chunk / 8][4] = {};
    auto add = [&](const gl_chunk_keys &left, const gl_chunk_keys &right) {
        const padded_row<dim> *rows = (kind ? left.queries : left.keys) + first;
#pragma unroll
        for (uint32_t col = 0; col < dim; col += 16) {
            uint32_t operand[4];
            load_fragments(operand, &rows[lane_id() % 16][col + lane_id() / 16 * 8]);
            score_keys<f16_operands>(dots, operand, right.keys, col);
            score_keys<f16_operands>(dots + 2, operand, right.keys + 16, col);
        }
    };
    add(shared->rests, shared->vectors);
    add(shared->vectors, shared->rests);
    add(shared->vectors, shared->vectors);
#pragma unroll
    for (uint32_t i = 0; i < chunk / 2; i++)
        shared->dots[kind][first + i % 4 / 2 * 8 + lane_id() / 4]
                    [i / 4 * 8 + lane_id() % 4 * 2 + i % 2] = dots[i / 4][i % 4];
}

// A warp takes a value head, and lane s the column of token s. Tokens past the end change nothing.
__device__ void mix_tokens(gl_chunk_mixing *to, prepare_memory *shared, const delta_head &head,
                           uint32_t first_row, uint32_t tokens) {
    uint32_t s = lane_id();
    float strength = s < tokens ? head.strength(first_row + s) : 0.0F;
    float log_decay = s < tokens ? head.log_decay(first_row + s) : 0.0F;
    log_decay = warp_running_sum(log_decay < least_log_decay ? least_log_decay : log_decay);
    to->decays[s] = __expf(log_decay);
    to->remains[s] = __expf(__shfl_sync(all_lanes, log_decay, chunk - 1) - log_decay);

    auto &overlaps = shared->overlaps[warp_id()];
    __syncwarp();
#pragma unroll 8
    for (uint32_t t = 0; t < chunk; t++) {
        float between = __shfl_sync(all_lanes, log_decay, (int)t) - log_decay;
        float decay = s <= t ? __expf(between) : 0.0F;
        overlaps[t][s] = decay * shared->dots[0][t][s];
        to->reads[t][s] = to_f16(decay * shared->dots[1][t][s]);
    }
    __syncwarp();
    float column[chunk]; // by forward substitution
#pragma unroll
    for (uint32_t t = 0; t < chunk; t++) {
        float rest = t == s ? 1.0F : 0.0F;
#pragma unroll
        for (uint32_t earlier = 0; earlier < t; earlier++)
            rest = fmaf(-overlaps[t][earlier], column[earlier], rest);
        column[t] = rest * __shfl_sync(all_lanes, strength, (int)t);
        to->solve[t][s] = to_f16(column[t]);
    }
}

// A block takes a chunk of one key head, and that head's value heads.
__global__ void __launch_bounds__(32 * prepare_warps) prepare_chunks(chunk_args op) {
    begin_kernel();
    gl_span span = op.spans.at[blockIdx.z];
    if (blockIdx.x * chunk >= span.rows)
        return;
    uint32_t first_row = span.first_row + blockIdx.x * chunk;
    uint32_t tokens = min(span.rows - blockIdx.x * chunk, chunk);
    uint32_t group = op.shape.value_heads / op.shape.key_heads;
    size_t index = op.first_chunk(blockIdx.z) + blockIdx.x;
    prepare_memory *shared = shared_memory<prepare_memory>();
    delta_head first = {op, blockIdx.y * group};
#pragma unroll 4
    for (uint32_t t = warp_id(); t < chunk; t += prepare_warps) {
        size_t row = first_row + min(t, tokens - 1);
        store_unit(shared->vectors.keys[t], shared->rests.keys[t], first.key(row), t < tokens);
        store_unit(shared->vectors.queries[t], shared->rests.queries[t], first.query(row),
                   t < tokens);
    }
    __syncthreads();
    auto *kept =
        reinterpret_cast<uint4 *>(op.scratch.keys + index * op.shape.key_heads + blockIdx.y);
    for (uint32_t i = threadIdx.x; i < sizeof(gl_chunk_keys) / sizeof(uint4); i += blockDim.x)
        kept[i] = reinterpret_cast<const uint4 *>(&shared->vectors)[i];
    multiply_by_keys(shared);
    __syncthreads();
    for (uint32_t head = first.head + warp_id(); head < first.head + group; head += prepare_warps)
        mix_tokens(op.scratch.mixing + index * op.shape.value_heads + head, shared, {op, head},
                   first_row, tokens);
}

struct stage {
    gl_chunk_keys vectors;
    gl_chunk_mixing mixing;
    float values[chunk][dim + 4]; // the results replace them
};

template <typename T>
__device__ void fetch_whole(T &to, const T *from) {
    for (uint32_t i = threadIdx.x; i < sizeof(T) / sizeof(uint4); i += carry_threads)
        copy_async(reinterpret_cast<uint4 *>(&to) + i, reinterpret_cast<const uint4 *>(from) + i,
                   true);
}

__device__ void fetch_chunk(stage &to, const chunk_args &op, const delta_head &head, size_t index,
                            uint32_t first_row, uint32_t end_row) {
    fetch_whole(to.vectors, op.scratch.keys + index * op.shape.key_heads + head.key_head());
    fetch_whole(to.mixing, op.scratch.mixing + index * op.shape.value_heads + head.head);
#pragma unroll
    for (uint32_t t = warp_id(); t < chunk; t += carry_threads / 32)
        copy_async(&to.values[t][4 * lane_id()],
                   head.value(min(first_row + t, end_row - 1)) + 4 * lane_id(),
                   first_row + t < end_row);
    commit_copies();
}

using token_sums = float[chunk / 8][4];

// Calls visit(i, j, column of the state, token or key) for this lane's element [i][j] of sums.
template <uint32_t Count, typename Visit>
__device__ void each_sum(Visit visit) {
#pragma unroll
    for (uint32_t i = 0; i < 4 * Count; i++)
        visit(i / 4, i % 4, 16 * warp_id() + i % 4 / 2 * 8 + lane_id() / 4,
              i / 4 * 8 + lane_id() % 4 * 2 + i % 2);
}

// This holds sixteen columns of sums as two first operands, which add up to them almost exactly.
struct split_operand {
    uint32_t lead[4], rest[4];

    explicit __device__ split_operand(const float (*sums)[4]) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float low = sums[i / 2][i % 2 * 2], high = sums[i / 2][i % 2 * 2 + 1];
            lead[i] = pack_f16(leading_part(low), leading_part(high));
            rest[i] = pack_f16(low - leading_part(low), high - leading_part(high));
        }
    }

    // `second` has the operands of two neighbouring sums.
    __device__ void multiply(float (*sums)[4], const uint32_t (&second)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++)
            f16_operands::multiply(sums[i % 2], i < 2 ? rest : lead, second + i % 2 * 2);
    }
};

// to += from . transpose(matrix), for a lower triangular matrix.
__device__ void mix(token_sums &to, const token_sums &from, const padded_row<chunk> *matrix) {
#pragma unroll
    for (uint32_t s = 0; s < chunk; s += 16) {
        split_operand operand(from + s / 8);
#pragma unroll
        for (uint32_t t = s; t < chunk; t += 16) {
            uint32_t second[4];
            load_key_fragments(second, matrix + t, s);
            operand.multiply(to + t / 8, second);
        }
    }
}

// The rule is linear in each column of the state and values, so each may have a unit of its own.
// That is a power of two, chosen anew for each chunk, which keeps the operands in F16's range.
struct scaled_state {
    float sums[dim / 8][4] = {};
    float units[2] = {1.0F, 1.0F}; // of this lane's two columns

    // Chooses the units for the next chunk, and gives its values in them.
    __device__ void rescale(token_sums &values, const stage &next) {
        float largest[2] = {}, scales[2];
        each_sum<dim / 8>([&](uint32_t i, uint32_t j, uint32_t /*col*/, uint32_t /*key*/) {
            largest[j / 2] = fmaxf(largest[j / 2], fabsf(sums[i][j]));
        });
        float before[2] = {units[0], units[1]};
        largest[0] *= units[0];
        largest[1] *= units[1];
        each_sum<chunk / 8>([&](uint32_t i, uint32_t j, uint32_t col, uint32_t t) {
            values[i][j] = next.values[t][col];
            largest[j / 2] = fmaxf(largest[j / 2], fabsf(values[i][j]));
        });
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float size = warp_reduce<4>(largest[half], max_op()) / largest_operand;
            uint32_t exponent = __float_as_uint(fminf(fmaxf(size, 0x1p-60F), 0x1p60F)) >> 23;
            units[half] = __uint_as_float(exponent << 23);
            scales[half] = __uint_as_float((254 - exponent) << 23);
        }
        scale_rows(sums, before[0] * scales[0], before[1] * scales[1]);
        scale_rows(values, scales[0], scales[1]);
    }
};

__device__ void advance(scaled_state &state, stage &next) {
    const gl_chunk_mixing &mixing = next.mixing;
    token_sums values, misses = {}, changes = {}, results = {};
    state.rescale(values, next);
#pragma unroll
    for (uint32_t col = 0; col < dim; col += 16) {
        uint32_t operand[4];
        pack_operand<f16_operands>(operand, state.sums + col / 8);
#pragma unroll
        for (uint32_t t = 0; t < chunk; t += 16) {
            score_keys<f16_operands>(misses + t / 8, operand, next.vectors.keys + t, col);
            score_keys<f16_operands>(results + t / 8, operand, next.vectors.queries + t, col);
        }
    }
    each_sum<chunk / 8>([&](uint32_t i, uint32_t j, uint32_t /*col*/, uint32_t t) {
        misses[i][j] = fmaf(-mixing.decays[t], misses[i][j], values[i][j]);
        results[i][j] *= mixing.decays[t];
    });
    mix(changes, misses, mixing.solve);
    mix(results, changes, mixing.reads);
    each_sum<chunk / 8>([&](uint32_t i, uint32_t j, uint32_t col, uint32_t t) {
        next.values[t][col] = results[i][j] * (state.units[j / 2] * rsqrtf(dim));
        changes[i][j] *= mixing.remains[t];
    });
    scale_rows(state.sums, mixing.decays[chunk - 1], mixing.decays[chunk - 1]);
#pragma unroll
    for (uint32_t t = 0; t < chunk; t += 16) {
        split_operand operand(changes + t / 8);
#pragma unroll
        for (uint32_t col = 0; col < dim; col += 16) {
            uint32_t second[4];
            load_value_fragments(second, next.vectors.keys + t, col);
            operand.multiply(state.sums + col / 8, second);
        }
    }
}

// Eight threads finish a token. They load its gates early, to have them when the results come.
struct token_end {
    static constexpr uint32_t packs = dim / 64;
    pack<8> gates[packs];

    static __device__ uint32_t token() { return threadIdx.x / 8; }
    static __device__ uint32_t col(uint32_t i) { return 64 * i + threadIdx.x % 8 * 8; }

    __device__ token_end(const delta_head &head, size_t row) {
        for (uint32_t i = 0; i < packs; i++)
            gates[i] = load_unaligned<8>(head.z(row) + col(i));
    }

    __device__ void store(const stage &from, const delta_head &head, size_t row, bool valid) const {
        pack<8> results[packs];
        float squares = 0.0F;
        for (uint32_t i = 0; i < packs; i++) {
            results[i] = load_pack<8>(from.values[token()], GL_F32, col(i));
            for (float result : results[i].at)
                squares = fmaf(result, result, squares);
        }
        float scale = rsqrtf(warp_reduce<8>(squares, add_op()) / dim + head.op.eps);
#pragma unroll
        for (uint32_t i = 0; i < packs; i++) {
            pack<8> norm = load_pack<8>(head.op.norm, GL_F32, col(i));
            for (int j = 0; j < 8; j++)
                results[i].at[j] *= scale * norm.at[j] * head.gate(gates[i].at[j]);
            if (valid)
                store_pack(head.op.out, GL_BF16, head.out_index(row) + col(i), results[i]);
        }
    }
};

__global__ void __launch_bounds__(carry_threads, 1) carry_state(chunk_args op) {
    begin_kernel();
    gl_span span = op.spans.at[blockIdx.y];
    delta_head head = {op, blockIdx.x};
    stage *stages = shared_memory<stage>();
    size_t index = op.first_chunk(blockIdx.y);
    uint32_t end = span.first_row + span.rows;
    fetch_chunk(stages[0], op, head, index, span.first_row, end);
    float *kept = head.state(span.first_row);
    scaled_state state;
    if (span.first_position > 0)
        each_sum<dim / 8>([&](uint32_t i, uint32_t j, uint32_t col, uint32_t key) {
            state.sums[i][j] = kept[col * dim + key];
        });

    for (uint32_t first = span.first_row, turn = 0; first < end; first += chunk, turn ^= 1) {
        uint32_t row = first + token_end::token();
        token_end ending(head, min(row, end - 1));
        await_copies<0>();
        __syncthreads();
        if (first + chunk < end)
            fetch_chunk(stages[turn ^ 1], op, head, ++index, first + chunk, end);
        advance(state, stages[turn]);
        __syncthreads();
        ending.store(stages[turn], head, row, row < end);
    }
    each_sum<dim / 8>([&](uint32_t i, uint32_t j, uint32_t col, uint32_t key) {
        kept[col * dim + key] = state.sums[i][j] * state.units[j / 2];
    });
}

} // namespace

void gl_delta_by_chunks(gl_cuda *cuda, const gl_delta_op *op, const gl_span_list *spans) {
    chunk_args args = {*op, cuda->delta, *spans};
    launch(cuda, GL_STREAM_MAIN, prepare_chunks,
           {GL_CEIL_DIV(spans->most_rows, chunk), op->shape.key_heads, spans->count},
           32 * prepare_warps, sizeof(prepare_memory), args);
    launch(cuda, GL_STREAM_MAIN, carry_state, {op->shape.value_heads, spans->count}, carry_threads,
           2 * sizeof(stage), args);
}
