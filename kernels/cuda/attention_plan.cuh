// attention_plan.cuh: how the kernels of absorbed attention share out the keys of a round of rows.
//
// Neighbouring rows of one sequence form a tile, whose queries read each key together. The keys of
// all tiles are laid end to end in steps, and cut into one equal stretch for each block, whatever
// the lengths. For the same bits, a block takes the fixed parts that start in its stretch instead.
// Every block works this out from the batch, so a graph can be replayed for other sequences.
#ifndef GL_CUDA_ATTENTION_PLAN_CUH
#define GL_CUDA_ATTENTION_PLAN_CUH
#include "kernels/cuda/attention.cuh"

constexpr uint32_t round_rows = GL_MLA_ROUND_ROWS;

// A job is a run of steps through the keys of one tile. Its queries are numbered row by row.
struct absorbed_job {
    uint32_t first_row, rows;
    uint32_t keys; // of the last row
    uint32_t first_step, end_step;
    gl_bf16 *out;       // [queries, kv_rank]
    float *log_weights; // NULL if the job has all the keys, so that `out` is the result
};

// This must be the start of shared memory.
struct alignas(16) absorbed_plan {
    uint64_t reduce[32];
    uint32_t run_starts[round_rows / 32]; // a bit for each row that cannot join the one before
    // A tile's steps and its count of rows are entered under its last row.
    uint32_t first_steps[round_rows + 1];
    uint8_t tile_rows[round_rows];
    uint32_t stretch;
};

template <uint32_t StepKeys>
class absorbed_planner {
  public:
    // The whole block must call this, and it needs a thread for each row.
    __device__ explicit absorbed_planner(const gl_absorbed_attention &op)
        : op_(op), plan_(*shared_memory<absorbed_plan>()) {
        uint32_t row = threadIdx.x;
        uint32_t keys = row < op.batch.rows ? op.batch.positions[row] + 1 : 0;
        uint32_t starts = __ballot_sync(all_lanes, !joins_row_before(row, keys));
        if (row < round_rows && lane_id() == 0)
            plan_.run_starts[warp_id()] = starts;
        __syncthreads();
        uint32_t rows = row < op.batch.rows ? tile_that_ends_at(row) : 0;
        auto scan = block_scan(rows ? GL_CEIL_DIV(keys, StepKeys) : 0U);
        if (row < round_rows) {
            plan_.first_steps[row] = scan.before;
            plan_.tile_rows[row] = (uint8_t)rows;
        }
        if (row == 0) {
            plan_.first_steps[round_rows] = scan.total;
            plan_.stretch = max(GL_CEIL_DIV(scan.total, gridDim.x), 1U);
        }
        __syncthreads();
    }

    // Calls run(job) for each job of this block. Blocks that differ only in blockIdx.y get the same
    // jobs at the same time, so the L2 cache gives them one read of a page.
    template <typename Run>
    __device__ void for_each_job(Run run) const {
        uint32_t at = blockIdx.x * plan_.stretch;
        uint32_t stop = min(at + plan_.stretch, plan_.first_steps[round_rows]);
        while (at < stop) {
            uint32_t last = last_row_at(at), start = plan_.first_steps[last];
            uint32_t steps = plan_.first_steps[last + 1] - start, rows = plan_.tile_rows[last];
            uint32_t keys = op_.batch.positions[last] + 1;
            uint32_t part = blockIdx.x, first = at - start, end = min(stop - start, steps);
            if (op_.fixed_parts) {
                uint32_t length = fixed_part_keys(keys) / StepKeys;
                part = GL_CEIL_DIV(first, length);
                first = part * length;
                if (first >= end) {
                    at = start + steps;
                    continue;
                }
                end = min(first + length, steps);
            }
            uint32_t row = last + 1 - rows;
            bool whole = end - first == steps;
            size_t query = (size_t)(whole ? row : slot(part, row)) * op_.cache.shape.heads;
            run(absorbed_job{row, rows, keys, first, end,
                             (whole ? static_cast<gl_bf16 *>(op_.out) : op_.parts) +
                                 query * kv_rank,
                             whole ? nullptr : op_.part_weights + query});
            at = start + end;
        }
    }

    // Tells the merge where each row's parts are. Every thread that has a row must call it.
    __device__ void record() const {
        uint32_t last = threadIdx.x;
        if (blockIdx.x > 0 || blockIdx.y > 0 || last >= op_.batch.rows)
            return;
        await_inputs();
        uint32_t start = plan_.first_steps[last], end = plan_.first_steps[last + 1];
        uint32_t first = op_.fixed_parts ? 0 : start / plan_.stretch;
        uint32_t count = start == end      ? 0
                         : op_.fixed_parts ? fixed_parts(op_.batch.positions[last] + 1)
                                           : (end - 1) / plan_.stretch - first + 1;
        for (uint32_t row = last + 1 - plan_.tile_rows[last]; row <= last; row++)
            op_.row_parts[row] = {slot(first, row), count};
    }

  private:
    __device__ uint32_t slot(uint32_t part, uint32_t row) const {
        return part * op_.part_stride + row;
    }

    __device__ bool joins_row_before(uint32_t row, uint32_t keys) const {
        if (row == 0 || keys < 2)
            return false;
        const gl_batch &batch = op_.batch;
        bool follows = ((uint32_t)batch.positions[row - 1] + 2 == keys) &
                       (batch.page_starts[row - 1] == batch.page_starts[row]);
        // A row that opens a run of keys may be cut differently from the one before it.
        return follows && !(op_.fixed_parts && keys % GL_FIXED_PART_KEYS == 1);
    }

    // Returns the count of rows, or 0 if no tile ends there.
    __device__ uint32_t tile_that_ends_at(uint32_t row) const {
        uint32_t word = row / 32;
        uint32_t starts = plan_.run_starts[word] & all_lanes >> (31 - row % 32);
        while (!starts)
            starts = plan_.run_starts[--word];
        uint32_t rows = (row - (32 * word + 31 - __clz((int)starts))) % op_.tile_rows + 1;
        uint32_t next = row + 1;
        bool ends = rows == op_.tile_rows || next == op_.batch.rows ||
                    (plan_.run_starts[next / 32] >> next % 32 & 1);
        return ends ? rows : 0;
    }

    __device__ uint32_t last_row_at(uint32_t step) const {
        uint32_t row = 0;
        for (uint32_t jump = round_rows / 2; jump > 0; jump /= 2)
            row += plan_.first_steps[row + jump] <= step ? jump : 0;
        return row;
    }

    const gl_absorbed_attention &op_;
    absorbed_plan &plan_;
};

#endif
