// gqa_spans_hopper.cu: attention over the paged cache with wgmma, for prompts.
//
// The queries of one key head are numbered row by row, and a job is 128 of them, so all the heads
// of a group share each page. Sparse rows score all their keys too, and a mask hides the unchosen.
#include "kernels/cuda/attention_prompts.cuh"
#include "kernels/cuda/gqa.cuh"

namespace {

struct spans_args : gl_gqa_attend_op {
    uint32_t *masks; // as in gl_gqa_scratch, or NULL if every row sees all its keys
    uint32_t mask_words, group;
    gl_span_list spans;
};

constexpr uint32_t mask_threads = 128;

// A block takes a row. It sets every bit from the row's tail on, and leaves the rest to causality.
__global__ void __launch_bounds__(mask_threads) mask_keys(spans_args op) {
    begin_kernel();
    gl_span span = op.spans.at[blockIdx.y];
    if (blockIdx.x >= span.rows)
        return;
    uint32_t row = span.first_row + blockIdx.x;
    visible_tokens tokens(op, row);
    uint32_t *words = shared_memory<uint32_t>();
    for (uint32_t i = threadIdx.x; i < op.mask_words; i += mask_threads)
        words[i] =
            i < tokens.tail / 32 ? 0 : all_lanes << (i > tokens.tail / 32 ? 0 : tokens.tail % 32);
    __syncthreads();
    for (uint32_t i = threadIdx.x; tokens.blocks && i < op.most_blocks; i += mask_threads) {
        uint32_t key = tokens.blocks[i] * op.block_tokens;
        atomicAdd(words + key / 32, all_lanes >> (32 - op.block_tokens) << key % 32);
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < op.mask_words; i += mask_threads)
        op.masks[(size_t)row * op.mask_words + i] = words[i];
}

// All the gates are loaded before the first is used, so that the thread waits for memory once.
template <int Count>
__device__ void gate_row(row_chunks<Count> &chunks, const float *row) {
    pack<8> gates[Count];
    if (reinterpret_cast<uintptr_t>(row) % 16 == 0) {
#pragma unroll
        for (int i = 0; i < Count; i++)
            gates[i] = load_pack<8>(row, GL_F32, chunks.col(i));
    } else {
#pragma unroll
        for (int i = 0; i < 8 * Count; i++)
            gates[i / 8].at[i % 8] = row[chunks.col(i / 8) + i % 8];
    }
#pragma unroll
    for (int i = 0; i < Count; i++) {
        pack<8> values = load_pack<8>(chunks.at + i, GL_BF16, 0);
#pragma unroll
        for (int j = 0; j < 8; j++)
            values.at[j] = __fdividef(values.at[j], 1.0F + fast_exp2(-log2_e * gates[i].at[j]));
        store_pack(chunks.at + i, GL_BF16, 0, values);
    }
}

template <uint32_t Dim>
class span_source {
  public:
    static constexpr uint32_t key_dim = Dim, value_dim = Dim, step_keys = Dim > 128 ? 64 : 128;
    static_assert(GL_GQA_MASK_KEYS % step_keys == 0);

    __device__ explicit span_source(const spans_args &op) : op_(op) {}

    // A span's jobs are counted back from its last query, so that the short one is the cheapest.
    __device__ bool seek(uint32_t index) {
        uint32_t kv_heads = op_.cache.shape.kv_heads, tile = index / kv_heads;
        kv_head_ = index % kv_heads;
        for (; span_ < op_.spans.count; span_++) {
            uint32_t all = span().rows * op_.group, tiles = GL_CEIL_DIV(all, job_queries);
            if (tile < earlier_tiles_ + tiles) {
                end_query_ = all - (tile - earlier_tiles_) * job_queries;
                return true;
            }
            earlier_tiles_ += tiles;
        }
        return false;
    }

    __device__ uint32_t queries() const { return min(end_query_, job_queries); }
    __device__ uint32_t end() const { return position(job_queries) + 1; }
    __device__ const gl_bf16 *query(uint32_t i) const {
        return static_cast<const gl_bf16 *>(op_.queries) + index(i) * Dim;
    }
    __device__ int32_t position(uint32_t i) const {
        return (int32_t)(span().first_position + number(i) / op_.group);
    }

    static __device__ void prepare(panels<group_queries, Dim> &, uint32_t, uint32_t) {}

    __device__ uint32_t locate(uint32_t key) const {
        return key_row(op_.cache.shape, op_.batch.pages + span().page_start, kv_head_, key);
    }

    __device__ void fetch_keys(panels<step_keys, Dim> &to, uint32_t first_row, uint32_t cache_row,
                               int32_t valid) const {
        const gl_bf16 *from =
            static_cast<const gl_bf16 *>(op_.cache.pages) + (size_t)cache_row * Dim;
        to.template fetch<step_keys / 4>(first_row, valid,
                                         [&](uint32_t i) { return from + i * Dim; });
    }

    __device__ void fetch_values(panels<step_keys, Dim> &to, uint32_t first_row, uint32_t cache_row,
                                 int32_t valid) const {
        fetch_keys(to, first_row, cache_row + GL_PAGE_TOKENS, valid);
    }

    __device__ void hide_more(float (&scores)[step_keys / 8][4], uint32_t key, uint32_t low) const {
        if (!op_.masks)
            return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint32_t *words = op_.masks + row(low + 8 * half) * op_.mask_words + key / 32;
#pragma unroll
            for (uint32_t word = 0; word < step_keys / 32; word++) {
                uint32_t bits = words[word] >> lane_id() % 4 * 2;
#pragma unroll
                for (uint32_t i = 0; i < 8; i++)
                    if (!(bits & 1U << (i / 2 * 8 + i % 2)))
                        scores[4 * word + i / 2][2 * half + i % 2] = -INFINITY;
            }
        }
    }

    __device__ void store(uint32_t i, row_chunks<Dim / 32> chunks) const {
        if (op_.gates)
            gate_row(chunks, op_.gates + row(i) * op_.row_stride + head(i) * op_.gate_stride);
        chunks.store(static_cast<gl_bf16 *>(op_.out) + index(i) * Dim);
    }

  private:
    __device__ const gl_span &span() const {
        return op_.spans.at[span_];
    }
    __device__ uint32_t number(uint32_t i) const {
        return min(end_query_ - queries() + i, end_query_ - 1);
    }
    __device__ size_t row(uint32_t i) const {
        return span().first_row + number(i) / op_.group;
    }
    __device__ uint32_t head(uint32_t i) const {
        return kv_head_ * op_.group + number(i) % op_.group;
    }
    __device__ size_t index(uint32_t i) const {
        return row(i) * op_.cache.shape.heads + head(i);
    }

    const spans_args &op_;
    uint32_t span_ = 0, earlier_tiles_ = 0, kv_head_ = 0, end_query_ = 0;
};

} // namespace

void gl_gqa_attend_spans_hopper(gl_cuda *cuda, const gl_gqa_attend_op *op,
                                const gl_span_list *spans) {
    const gl_gqa_shape &shape = op->cache.shape;
    spans_args args = {*op, nullptr, cuda->gqa.masked_keys / 32, shape.heads / shape.kv_heads,
                       *spans};
    uint32_t jobs = 0;
    for (const gl_span *span = spans->at; span < spans->at + spans->count; span++) {
        jobs += shape.kv_heads * GL_CEIL_DIV(span->rows * args.group, job_queries);
        if (op->blocks && (span->first_position + span->rows) / op->block_tokens > op->most_blocks)
            args.masks = cuda->gqa.masks;
    }
    if (args.masks)
        launch(cuda, GL_STREAM_MAIN, mask_keys, {spans->most_rows, spans->count}, mask_threads,
               args.mask_words * sizeof(uint32_t), args);
    auto *of_size = shape.head_dim == 64    ? attend_prompts<span_source<64>, spans_args>
                    : shape.head_dim == 128 ? attend_prompts<span_source<128>, spans_args>
                                            : attend_prompts<span_source<256>, spans_args>;
    of_size(cuda, args, jobs);
}
