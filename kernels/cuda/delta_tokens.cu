// delta_tokens.cu: the gated delta rule a token at a time, for decode and for the same bits.
//
// A block takes one value head of a sequence. Its warps prepare a token each, then all threads take
// their columns of the state through those tokens, and then each warp finishes its token.
#include "kernels/cuda/delta.cuh"

namespace {

constexpr uint32_t most_warps = 8;
static_assert(most_warps > GL_MAX_DRAFTS, "a decode span takes one turn");

struct token_args : gl_delta_op {
    gl_dtype act;
};

struct token_span_args : token_args {
    gl_span_list spans;
    uint32_t least_chunked_rows;
};

// An entry of the log is what a token does to the state: S = decay * S + outer(key, change).
struct log_entry {
    float *key, *change, *decay;

    __device__ log_entry(float *log, const gl_delta_shape &shape, uint32_t index)
        : key(log + GL_DELTA_LOG_HEADER + index * gl_delta_entry_floats(shape)),
          change(key + shape.key_dim), decay(change + shape.value_dim) {}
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

// A warp logs the part of a draft's entry that does not depend on the state.
__device__ void begin_entry(const log_entry &to, const token &from, const gl_delta_shape &shape) {
    for (uint32_t i = lane_id(); i < shape.key_dim; i += 32)
        to.key[i] = from.key[i];
    if (lane_id() == 0)
        *to.decay = from.factors[token::decay];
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
    static constexpr bool has_most_warps = true;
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

    static __device__ void update(float4 &s, float decay, float4 key, float change) {
        s = {fmaf(key.x, change, decay * s.x), fmaf(key.y, change, decay * s.y),
             fmaf(key.z, change, decay * s.z), fmaf(key.w, change, decay * s.w)};
    }

    __device__ void apply(const log_entry &entry, const gl_delta_shape &) {
#pragma unroll
        for (uint32_t i = 0; i < columns * runs; i++)
            update(at[i / runs][i % runs], *entry.decay, run(entry.key, i % runs),
                   entry.change[column(i / runs)]);
    }

    // `draft` counts the span's drafts up to this token, and is 0 if it goes into the state.
    __device__ void advance(const token &next, const gl_delta_shape &shape, float *log,
                            uint32_t draft) {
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
                update(at[c][i], decay, key, changes[c]);
                results[c] = dot(query, at[c][i], results[c]);
            }
        }
        for (uint32_t c = 0; c < columns; c++) {
            float result = warp_reduce<4>(results[c], add_op());
            if (lane_id() % 4 == 0)
                next.value[column(c)] = result;
            if (lane_id() % 4 == 0 && draft)
                log_entry(log, shape, draft - 1).change[column(c)] = changes[c];
        }
    }
};

// This takes heads of any size. A thread has whole columns, which stay in global memory. A draft
// may not change them, so it takes each element through the entries of the drafts before it.
struct state_in_memory {
    static constexpr bool has_most_warps = false;
    float *at;

    static __device__ gl_delta_shape shape(const gl_delta_shape &given) { return given; }

    __device__ void load(float *state, const gl_delta_shape &shape, bool fresh) {
        at = state;
        for (uint32_t i = threadIdx.x; fresh && i < shape.key_dim * shape.value_dim;
             i += blockDim.x)
            at[i] = 0.0F;
    }

    __device__ void store(float * /*state*/) const {}

    __device__ void apply(const log_entry &entry, const gl_delta_shape &shape) const {
        for (uint32_t col = threadIdx.x; col < shape.value_dim; col += blockDim.x)
            for (uint32_t i = 0; i < shape.key_dim; i++) {
                float &element = at[i * shape.value_dim + col];
                element = fmaf(entry.key[i], entry.change[col], *entry.decay * element);
            }
    }

    __device__ void advance(const token &next, const gl_delta_shape &shape, float *log,
                            uint32_t draft) const {
        float decay = next.factors[token::decay];
        for (uint32_t col = threadIdx.x; col < shape.value_dim; col += blockDim.x) {
            auto before = [&](uint32_t i) {
                float element = at[i * shape.value_dim + col];
#pragma unroll 1
                for (uint32_t earlier = 1; earlier < draft; earlier++) {
                    log_entry entry(log, shape, earlier - 1);
                    element = fmaf(entry.key[i], entry.change[col], *entry.decay * element);
                }
                return element;
            };
            float recalled = 0.0F, result = 0.0F;
            for (uint32_t i = 0; i < shape.key_dim; i++)
                recalled = fmaf(next.key[i], before(i), recalled);
            float change = next.factors[token::strength] * fmaf(-decay, recalled, next.value[col]);
            for (uint32_t i = 0; i < shape.key_dim; i++) {
                float element = fmaf(next.key[i], change, decay * before(i));
                result = fmaf(next.query[i], element, result);
                if (!draft)
                    at[i * shape.value_dim + col] = element;
            }
            next.value[col] = result;
            if (draft)
                log_entry(log, shape, draft - 1).change[col] = change;
        }
    }
};

// Returns how many entries of the log a span applies.
__device__ uint32_t kept_entries(const float *log, uint32_t position) {
    return position ? gl_delta_kept_entries(*reinterpret_cast<const uint32_t *>(log), position) : 0;
}

template <typename State>
__device__ void apply_log(State &state, float *log, const gl_delta_shape &shape, uint32_t kept) {
    if (32 * threadIdx.x < kept * gl_delta_entry_floats(shape))
        prefetch_l2(log_entry(log, shape, 0).key + 32 * threadIdx.x);
#pragma unroll 1
    for (uint32_t i = 0; i < kept; i++)
        state.apply(log_entry(log, shape, i), shape);
}

// A barrier must lie between the last read of the log and this.
__device__ void restart_log(float *log, uint32_t tokens_in_state) {
    if (threadIdx.x == 0)
        *reinterpret_cast<uint32_t *>(log) = tokens_in_state;
}

// Brings the state up to the first row of a span that another kernel takes.
template <typename State>
__device__ void catch_up(const token_args &op, gl_span span) {
    delta_head head = {op, blockIdx.y};
    float *log = head.log(span.first_row);
    if (uint32_t kept = kept_entries(log, span.first_position)) {
        State state;
        state.load(head.state(span.first_row), State::shape(op.shape), false);
        apply_log(state, log, State::shape(op.shape), kept);
        state.store(head.state(span.first_row));
    }
    __syncthreads();
    restart_log(log, span.first_position + span.rows);
}

// With `OneTurn`, the span is short and the block has a warp for each row, which saves registers.
template <typename State, bool OneTurn>
__device__ void run_rows(const token_args &op, uint32_t first_row, uint32_t rows) {
    delta_head head = {op, blockIdx.y};
    gl_delta_shape shape = State::shape(op.shape);
    int32_t position = op.batch.positions[first_row];
    if (position < 0) {
        for (uint32_t i = threadIdx.x; i < shape.value_dim; i += blockDim.x)
            gl_store(op.out, op.act, head.out_index(first_row) + i, 0.0F);
        return;
    }
    float *log = head.log(first_row);
    uint32_t kept = kept_entries(log, position),
             settled = OneTurn ? 1 : gl_delta_settled_rows(rows);
    State state;
    state.load(head.state(first_row), shape, position == 0);
    token own(shape, warp_id());
    // The first tokens are prepared while the state and the log are on their way.
    if (warp_id() < rows)
        prepare(own, head, shape, first_row + warp_id());
    apply_log(state, log, shape, kept);
    __syncthreads();
    restart_log(log, position + settled);
    for (uint32_t done = 0; done < (OneTurn ? 1 : rows); done += blockDim.x / 32) {
        uint32_t end = OneTurn ? rows : min(done + blockDim.x / 32, rows), index = done + warp_id();
        if (done > 0 && index < end)
            prepare(own, head, shape, first_row + index);
        if (index >= settled && index < end)
            begin_entry(log_entry(log, shape, index - settled), own, shape);
        if (rows > 1)
            __syncthreads();
#pragma unroll 1
        for (uint32_t i = done; i < end; i++) {
            state.advance(token(shape, i - done), shape, log, max(i + 1, settled) - settled);
            if (i + 1 == settled)
                state.store(head.state(first_row));
        }
        __syncthreads();
        if (index < end)
            finish(own, head, shape, op.act, first_row + index);
    }
}

// The block of a sequence's first row takes all its rows.
template <typename State>
__global__ void __launch_bounds__(32 * most_warps, 2) delta_rows(token_args op) {
    begin_kernel();
    if (gl_batch_has(&op.batch, blockIdx.x, -1))
        return;
    uint32_t own =
        __ballot_sync(all_lanes, gl_batch_has(&op.batch, blockIdx.x, (int32_t)lane_id()));
    run_rows<State, State::has_most_warps>(op, blockIdx.x, __popc(own | 1));
}

template <typename State>
__global__ void __launch_bounds__(32 * most_warps, 1) delta_spans(token_span_args op) {
    begin_kernel();
    gl_span span = op.spans.at[blockIdx.x];
    if (span.rows >= op.least_chunked_rows)
        catch_up<State>(op, span);
    else
        run_rows<State, false>(op, span.first_row, span.rows);
}

template <typename State>
void run(gl_cuda *cuda, const token_args &args, const gl_span_list *spans,
         uint32_t least_chunked_rows, uint32_t warps) {
    size_t bytes = warps * token::floats(args.shape) * sizeof(float);
    uint32_t heads = args.shape.value_heads;
    if (spans)
        launch(cuda, GL_STREAM_MAIN, delta_spans<State>, {spans->count, heads}, 32 * warps, bytes,
               {args, *spans, least_chunked_rows});
    else
        launch(cuda, GL_STREAM_MAIN, delta_rows<State>, {args.batch.rows, heads}, 32 * warps, bytes,
               args);
}

} // namespace

void gl_delta_by_tokens(gl_cuda *cuda, const gl_delta_op *op, const gl_span_list *spans,
                        uint32_t least_chunked_rows) {
    token_args args = {*op, cuda->device.dtype};
    if (gl_delta_fits_registers(&op->shape))
        run<state_in_registers>(cuda, args, spans, least_chunked_rows, most_warps);
    else
        run<state_in_memory>(cuda, args, spans, least_chunked_rows,
                             GL_MIN(GL_CEIL_DIV(op->shape.value_dim, 32), most_warps));
}
