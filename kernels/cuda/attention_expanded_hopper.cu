// attention_expanded_hopper.cu: attention over rebuilt keys and values with wgmma, for long
// prompts. A job is 128 rows of one head.
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/attention_prompts.cuh"

// In an unnamed namespace, nvcc would call these members unused when it builds for other GPUs.
class expanded_source {
  public:
    static constexpr uint32_t nope_dim = GL_MLA_NOPE_DIM, key_dim = nope_dim + rope_dim;
    static constexpr uint32_t value_dim = GL_MLA_V_DIM, step_keys = 128;

    __device__ explicit expanded_source(const gl_expanded_attention &op) : op_(op) {}

    // Jobs are counted back from the last row, so that the short one is also the cheapest.
    __device__ bool seek(uint32_t index) {
        uint32_t skipped = index / op_.heads * job_queries;
        head_ = index % op_.heads;
        end_row_ = op_.rows - skipped;
        return skipped < op_.rows;
    }

    __device__ uint32_t queries() const { return min(end_row_, job_queries); }
    __device__ uint32_t end() const { return op_.first_position + end_row_; }
    __device__ const gl_bf16 *query(uint32_t i) const { return op_.queries + index(i) * key_dim; }
    __device__ int32_t position(uint32_t i) const { return (int32_t)(op_.first_position + row(i)); }

    __device__ void prepare(panels<group_queries, key_dim> &fetched, uint32_t first_row,
                            uint32_t first) const {
        fetched.rotate<16>(first_row, op_.frequencies,
                           [&](uint32_t i) { return position(first + i); });
    }

    static __device__ uint32_t locate(uint32_t key) { return key; }

    __device__ void fetch_keys(panels<step_keys, key_dim> &to, uint32_t first_row, uint32_t token,
                               int32_t valid) const {
        fetch_head(to, first_row, op_.keys, token, valid);
        const gl_bf16 *from = op_.slots + (size_t)token * slot_width + kv_rank;
        to.fetch<step_keys / 4, 1>(
            first_row, valid, [&](uint32_t i) { return from + i * slot_width; }, nope_dim / 64);
    }

    __device__ void fetch_values(panels<step_keys, value_dim> &to, uint32_t first_row,
                                 uint32_t token, int32_t valid) const {
        fetch_head(to, first_row, op_.values, token, valid);
    }

    static __device__ void hide_more(float (&)[step_keys / 8][4], uint32_t, uint32_t) {}

    __device__ void store(uint32_t i, const row_chunks<value_dim / 32> &chunks) const {
        chunks.store(op_.out + index(i) * value_dim);
    }

  private:
    __device__ uint32_t row(uint32_t i) const {
        return min(end_row_ - queries() + i, end_row_ - 1);
    }
    __device__ size_t index(uint32_t i) const { return (size_t)row(i) * op_.all_heads + head_; }

    template <typename Panels>
    __device__ void fetch_head(Panels &to, uint32_t first_row, const gl_bf16 *all, uint32_t token,
                               int32_t valid) const {
        static_assert(nope_dim == value_dim);
        uint32_t stride = op_.heads * value_dim;
        const gl_bf16 *from = all + (size_t)token * stride + head_ * value_dim;
        to.template fetch<step_keys / 4, value_dim / 64>(
            first_row, valid, [&](uint32_t i) { return from + i * stride; });
    }

    const gl_expanded_attention &op_;
    uint32_t head_ = 0, end_row_ = 0;
};

void gl_attend_expanded_hopper(gl_cuda *cuda, const gl_expanded_attention *op) {
    attend_prompts<expanded_source>(cuda, *op, op->heads * GL_CEIL_DIV(op->rows, job_queries));
}
