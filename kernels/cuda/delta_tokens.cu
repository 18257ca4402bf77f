// delta_tokens.cu: the gated delta rule a token at a time, for decode and for the same bits.
//
// A block takes one value head of a sequence. Its warps prepare a token each, then all threads take
// their columns of the state through those tokens, and then each warp finishes its token.
#include "kernels/cuda/delta.cuh"

namespace {

constexpr uint32_t most_warps = 8;

struct token_args : gl_delta_op {
    gl_dtype act;
};

struct token_span_args : token_args {
    gl_span_list spans;
};

// A token's inputs are in shared memory, where its result replaces its value.
struct token {
    float *key, *query, *value, *factors;
    enum { decay, strength };

    static __host__ __device__ uint32_t floats(const gl_delta_shape &shape) {
        return GL_ROUND_UP(2 * shape.key_dim + shape.value_dim + 2, 4);
    }

    __device__ token(const gl_delta_shape &shape, uint32_t index)
        : key(shared_memory<float>() + index * floats(shape)), query(key + shape.key_dim),
          value(query + shape.key_dim), factors(value + shape.value_dim) {}
};

__device__ void prepare(const token &to, const delta_head &head, const gl_delta_shape &shape,
                        size_t row) {
    float key_squares = 0.0F, query_squares = 0.0F;
#pragma unroll 4
    for (uint32_t i = lane_id(); i < shape.key_dim; i += 32) {
        float key = to.key[i] = head.key(row)[i], query = to.query[i] = head.query(row)[i];
        key_squares = fmaf(key, key, key_squares);
        query_squares = fmaf(query, query, query_squares);
    }
#pragma unroll 4
    for (uint32_t i = lane_id(); i < shape.value_dim; i += 32)
        to.value[i] = head.value(row)[i];
    if (lane_id() == 0) {
        to.factors[token::decay] = expf(head.log_decay(row));
        to.factors[token::strength] = head.strength(row);
    }
    float key_scale = unit_scale(warp_reduce(key_squares, add_op()));
    float query_scale =
        unit_scale(warp_reduce(query_squares, add_op())) * rsqrtf((float)shape.key_dim);
    for (uint32_t i = lane_id(); i < shape.key_dim; i += 32) {
        to.key[i] *= key_scale;
        to.query[i] *= query_scale;
    }
}

__device__ void finish(const token &from, const delta_head &head, const gl_delta_shape &shape,
                       gl_dtype act, size_t row) {
    float squares = 0.0F;
    for (uint32_t i = lane_id(); i < shape.value_dim; i += 32)
        squares = fmaf(from.value[i], from.value[i], squares);
    float scale = rsqrtf(warp_reduce(squares, add_op()) / (float)shape.value_dim + head.op.eps);
#pragma unroll 4
    for (uint32_t i = lane_id(); i < shape.value_dim; i += 32)
        gl_store(head.op.out, act, head.out_index(row) + i,
                 from.value[i] * scale * head.op.norm[i] * head.gate(head.z(row)[i]));
}

// Four lanes share two columns: each has every fourth run of four keys.
struct state_in_registers {
    static constexpr uint32_t dim = GL_DELTA_DIM, runs = dim / 16, columns = 2;
    float4 at[columns][runs];

    static __device__ gl_delta_shape shape(const gl_delta_shape &given) {
        return {given.key_heads, given.value_heads, dim, dim};
    }
    static __device__ uint32_t column(uint32_t c) { return threadIdx.x / 4 * columns + c; }
    static __device__ float4 &run(float *vector, uint32_t i) {
        return reinterpret_cast<float4 *>(vector)[4 * i + lane_id() % 4];
    }
    static __device__ float dot(float4 a, float4 b, float sum) {
        return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
    }

    __device__ void load(float *state, const gl_delta_shape &, bool fresh) {
#pragma unroll
        for (uint32_t i = 0; i < columns * runs; i++)
            at[i / runs][i % runs] =
                fresh ? float4{} : run(state + column(i / runs) * dim, i % runs);
    }

    __device__ void store(float *state) const {
#pragma unroll
        for (uint32_t i = 0; i < columns * runs; i++)
            run(state + column(i / runs) * dim, i % runs) = at[i / runs][i % runs];
    }

    __device__ void advance(const token &next, const gl_delta_shape &) {
        float decay = next.factors[token::decay];
        float recalled[columns] = {}, changes[columns], results[columns] = {};
#pragma unroll
        for (uint32_t i = 0; i < runs; i++) {
            float4 key = run(next.key, i);
            for (uint32_t c = 0; c < columns; c++)
                recalled[c] = dot(key, at[c][i], recalled[c]);
        }
        for (uint32_t c = 0; c < columns; c++)
            changes[c] = next.factors[token::strength] *
                         fmaf(-decay, warp_reduce<4>(recalled[c], add_op()), next.value[column(c)]);
        __syncwarp();
#pragma unroll
        for (uint32_t i = 0; i < runs; i++) {
            float4 key = run(next.key, i), query = run(next.query, i);
            for (uint32_t c = 0; c < columns; c++) {
                float4 &s = at[c][i];
                s = {fmaf(key.x, changes[c], decay * s.x), fmaf(key.y, changes[c], decay * s.y),
                     fmaf(key.z, changes[c], decay * s.z), fmaf(key.w, changes[c], decay * s.w)};
                results[c] = dot(query, s, results[c]);
            }
        }
        for (uint32_t c = 0; c < columns; c++) {
            float result = warp_reduce<4>(results[c], add_op());
            if (lane_id() % 4 == 0)
                next.value[column(c)] = result;
        }
    }
};

// This takes heads of any size. A thread has whole columns, which stay in global memory.
struct state_in_memory {
    float *at;

    static __device__ gl_delta_shape shape(const gl_delta_shape &given) { return given; }

    __device__ void load(float *state, const gl_delta_shape &shape, bool fresh) {
        at = state;
        for (uint32_t i = threadIdx.x; fresh && i < shape.key_dim * shape.value_dim;
             i += blockDim.x)
            at[i] = 0.0F;
    }

    __device__ void store(float * /*state*/) const {}

    __device__ void advance(const token &next, const gl_delta_shape &shape) const {
        float decay = next.factors[token::decay];
        for (uint32_t col = threadIdx.x; col < shape.value_dim; col += blockDim.x) {
            float recalled = 0.0F, result = 0.0F;
            for (uint32_t i = 0; i < shape.key_dim; i++)
                recalled = fmaf(next.key[i], at[i * shape.value_dim + col], recalled);
            float change = next.factors[token::strength] * fmaf(-decay, recalled, next.value[col]);
            for (uint32_t i = 0; i < shape.key_dim; i++) {
                float &entry = at[i * shape.value_dim + col];
                entry = fmaf(next.key[i], change, decay * entry);
                result = fmaf(next.query[i], entry, result);
            }
            next.value[col] = result;
        }
    }
};

template <typename State>
__device__ void run_rows(const token_args &op, uint32_t first_row, uint32_t rows) {
    begin_kernel();
    delta_head head = {op, blockIdx.y};
    gl_delta_shape shape = State::shape(op.shape);
    int32_t position = op.batch.positions[first_row];
    if (position < 0) {
        for (uint32_t i = threadIdx.x; i < shape.value_dim; i += blockDim.x)
            gl_store(op.out, op.act, head.out_index(first_row) + i, 0.0F);
        return;
    }
    State state;
    state.load(head.state(first_row), shape, position == 0);
    token own(shape, warp_id());
    for (uint32_t done = 0; done < rows; done += blockDim.x / 32) {
        uint32_t tokens = min(rows - done, blockDim.x / 32), row = first_row + done + warp_id();
        if (warp_id() < tokens)
            prepare(own, head, shape, row);
        __syncthreads();
#pragma unroll 1
        for (uint32_t i = 0; i < tokens; i++)
            state.advance(token(shape, i), shape);
        __syncthreads();
        if (warp_id() < tokens)
            finish(own, head, shape, op.act, row);
    }
    state.store(head.state(first_row));
}

template <typename State>
__global__ void __launch_bounds__(32 * most_warps, 2) delta_rows(token_args op) {
    run_rows<State>(op, blockIdx.x, 1);
}

template <typename State>
__global__ void __launch_bounds__(32 * most_warps, 1) delta_spans(token_span_args op) {
    run_rows<State>(op, op.spans.at[blockIdx.x].first_row, op.spans.at[blockIdx.x].rows);
}

template <typename State>
void run(gl_cuda *cuda, const token_args &args, const gl_span_list *spans, uint32_t warps) {
    size_t bytes = warps * token::floats(args.shape) * sizeof(float);
    uint32_t heads = args.shape.value_heads;
    if (spans)
        launch(cuda, GL_STREAM_MAIN, delta_spans<State>, {spans->count, heads}, 32 * warps, bytes,
               {args, *spans});
    else
        launch(cuda, GL_STREAM_MAIN, delta_rows<State>, {args.batch.rows, heads}, 32 * warps, bytes,
               args);
}

} // namespace

void gl_delta_by_tokens(gl_cuda *cuda, const gl_delta_op *op, const gl_span_list *spans) {
    token_args args = {*op, cuda->device.dtype};
    if (gl_delta_fits_registers(&op->shape))
        run<state_in_registers>(cuda, args, spans, most_warps);
    else
        run<state_in_memory>(cuda, args, spans,
                             GL_MIN(GL_CEIL_DIV(op->shape.value_dim, 32), most_warps));
}
