// records.cu: packs rows for the workers that hold their experts, and adds up the experts' outputs.
#include "kernels/cuda/rows.cuh"

namespace {

constexpr uint32_t dispatch_threads = 256, dispatch_warps = dispatch_threads / 32;

struct dispatch_args : gl_dispatch_op {
    gl_dtype act;
};

template <typename Word>
__device__ void copy_words(void *__restrict__ to, const void *__restrict__ from, uint32_t bytes) {
#pragma unroll 8
    for (uint32_t i = lane_id(); i < bytes / sizeof(Word); i += 32)
        static_cast<Word *>(to)[i] = static_cast<const Word *>(from)[i];
}

// A warp copies a row and its choices.
__device__ void make_record(const dispatch_args &op, size_t row, size_t place) {
    auto size = (uint32_t)gl_dtype_size(op.act);
    char *record =
        static_cast<char *>(op.out) + place * gl_record_bytes(op.width, op.act, op.top_k);
    const char *values =
        static_cast<const char *>(op.in) + row * gl_row_stride(op.records, op.width, op.act) * size;
    if (op.width * size % sizeof(uint4) == 0)
        copy_words<uint4>(record, values, op.width * size);
    else
        copy_words<uint16_t>(record, values, op.width * size);
    copy_words<uint32_t>(record + gl_record_choices_offset(op.width, op.act),
                         gl_choices_of(op.records, op.choices, op.top_k, row),
                         op.top_k * sizeof(gl_choice));
}

// Blocks along y take the regions. Each of a region's blocks reads all the choices, so they agree
// on the places without waiting for each other, and their warps take turns with the records.
__global__ void __launch_bounds__(dispatch_threads) dispatch(dispatch_args op) {
    begin_kernel();
    int32_t *rows = shared_memory<int32_t>() + reduce_bytes / sizeof(int32_t);
    auto region = (int32_t)blockIdx.y;
    uint32_t indexes = gl_row_indexes(op.records, op.rows), count = 0;
    uint32_t next = blockIdx.x * dispatch_warps + warp_id(), start = region * op.capacity;
    for (uint32_t first = 0; first < indexes; first += dispatch_threads) {
        uint32_t index = first + threadIdx.x;
        int32_t row = index < indexes ? gl_row_at(op.records, op.rows, index) : -1;
        const gl_choice *choices = gl_choices_of(op.records, op.choices, op.top_k, max(row, 0));
        int32_t *places = op.places + (size_t)max(row, 0) * op.top_k;
        uint32_t leading = op.top_k;
#pragma unroll 4
        for (uint32_t k = 0; k < (row < 0 ? 0 : op.top_k); k++) {
            int32_t wanted = gl_region_of(&op, choices[k]);
            leading = wanted == region ? min(leading, k) : leading;
            if (blockIdx.x == 0 && max(wanted, 0) == region)
                places[k] = -1;
        }
        auto scan = block_scan<uint32_t>(leading < op.top_k);
        if (leading < op.top_k) {
            rows[scan.before] = row;
            if (blockIdx.x == 0)
                places[leading] = (int32_t)(start + count + scan.before);
        }
        __syncthreads();
        for (; next < count + scan.total; next += gridDim.x * dispatch_warps)
            make_record(op, rows[next - count], start + next);
        count += scan.total;
    }
    if (blockIdx.x == 0 && threadIdx.x == 0)
        op.counts[region] = count;
    for (uint32_t i = threadIdx.x; blockIdx.x + region == 0 && i < op.cleared; i += blockDim.x)
        op.counts[op.regions + i] = 0;
}

// These are N neighbouring sums. Inexact ones are stored in a given dtype.
template <typename Partial, int N>
struct alignas(N == 1 ? sizeof(Partial) : 16) partial_pack {
    Partial at[N];

    __device__ static partial_pack load(const void *from, gl_dtype dtype, size_t index) {
        if constexpr (sizeof(Partial) == sizeof(double)) {
            return *reinterpret_cast<const partial_pack *>(static_cast<const double *>(from) +
                                                           index);
        } else {
            pack<N> values = load_pack<N>(from, dtype, index);
            partial_pack sums;
            for (int i = 0; i < N; i++)
                sums.at[i] = values.at[i];
            return sums;
        }
    }

    __device__ void store(void *to, gl_dtype dtype, size_t index) const {
        if constexpr (sizeof(Partial) == sizeof(double)) {
            *reinterpret_cast<partial_pack *>(static_cast<double *>(to) + index) = *this;
        } else {
            pack<N> values;
            for (int i = 0; i < N; i++)
                values.at[i] = at[i];
            store_pack(to, dtype, index, values);
        }
    }
};

constexpr uint32_t together = 4; // loads in flight

__device__ void add_term(float &sum, float weight, float value) {
    sum += weight * value;
}

__device__ void add_term(double &sum, float weight, float value) {
    sum += rintf(__fmul_rn(weight, value) * GL_SUM_GRID) * (1.0F / GL_SUM_GRID);
}

// The `rows` that are launched take turns with the wave's.
template <typename Partial>
struct sum_expert_rows {
    void *partials;
    const void *outputs;
    const gl_choice *choices;
    const int32_t *slots;
    gl_records records;
    gl_row_list wave;
    uint32_t rows, width, top_k;
    gl_dtype act;

    template <int N>
    __device__ void make(size_t own, uint32_t col, size_t /*at*/) const {
        for (uint32_t count = gl_listed_count(wave); own < count; own += rows) {
            size_t row = gl_listed_row(wave, own);
            const gl_choice *chosen = gl_choices_of(records, choices, top_k, row);
            partial_pack<Partial, N> sum = {};
            for (uint32_t first = 0; first < top_k; first += together) {
                pack<N> values[together] = {};
                float weights[together] = {};
#pragma unroll
                for (uint32_t k = 0; k < together; k++) {
                    int32_t slot = first + k < top_k ? slots[own * top_k + first + k] : -1;
                    if (slot >= 0) {
                        values[k] = load_pack<N>(outputs, act, (size_t)slot * width + col);
                        weights[k] = chosen[first + k].weight;
                    }
                }
#pragma unroll
                for (uint32_t k = 0; k < together; k++)
                    for (int i = 0; i < N; i++)
                        add_term(sum.at[i], weights[k], values[k].at[i]);
            }
            sum.store(partials, records.regions ? act : GL_F32, row * width + col);
        }
    }
};

template <typename Partial, int N, typename Op>
__device__ partial_pack<Partial, N> sum_places(const Op &op, size_t row, uint32_t col) {
    partial_pack<Partial, N> sum = {};
    for (uint32_t first = 0; first < op.top_k; first += together) {
        partial_pack<Partial, N> parts[together] = {};
#pragma unroll
        for (uint32_t k = 0; k < together; k++) {
            int32_t place = first + k < op.top_k ? op.places[row * op.top_k + first + k] : -1;
            if (place >= 0)
                parts[k] = sum.load(op.partials, op.act, (size_t)place * op.width + col);
        }
#pragma unroll
        for (uint32_t k = 0; k < together; k++)
            for (int i = 0; i < N; i++)
                sum.at[i] += parts[k].at[i];
    }
    return sum;
}

template <typename Partial>
struct reduce_rows : gl_reduce_op {
    uint32_t region_rows; // as `rows` counts all the indexes
    gl_dtype act;

    template <int N>
    __device__ void make(size_t index, uint32_t col, size_t /*at*/) const {
        int32_t row = gl_row_at(records, region_rows, index);
        if (row >= 0)
            sum_places<Partial, N>(*this, row, col).store(out, act, (size_t)row * width + col);
    }
};

template <typename Partial>
struct combine_rows : gl_combine_op {
    gl_dtype act;

    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t at) const {
        pack<N> values = load_pack<N>(in, act, at);
        auto sum = places ? sum_places<Partial, N>(*this, row, col)
                          : partial_pack<Partial, N>::load(partials, GL_F32, at);
        float identity = 0.0F;
        for (uint32_t k = 0; k < top_k; k++) {
            gl_choice choice = choices[row * top_k + k];
            identity += choice.expert >= (int32_t)first_identity ? choice.weight : 0.0F;
        }
        for (int i = 0; i < N; i++)
            values.at[i] = (float)sum.at[i] + identity * values.at[i];
        if (shared) {
            pack<N> extra = load_pack<N>(shared, GL_F32, at);
            float share = sigmoid(shared_logits[row]);
            for (int i = 0; i < N; i++)
                values.at[i] += share * extra.at[i];
        }
        store_pack(out, GL_F32, at, values);
    }
};

template <template <typename> class Rows, typename... Members>
void launch_sums(gl_device *device, gl_stream stream, const Members &...members) {
    if (device->deterministic)
        launch_rows(gl_cuda_of(device), stream, Rows<double>{members..., device->dtype});
    else
        launch_rows(gl_cuda_of(device), stream, Rows<float>{members..., device->dtype});
}

} // namespace

void gl_cuda_dispatch(gl_device *device, gl_stream stream, const gl_dispatch_op *op) {
    gl_cuda *cuda = gl_cuda_of(device);
    uint32_t rows = op->records.regions ? op->records.total : op->rows;
    uint32_t blocks =
        GL_MIN(GL_CEIL_DIV(rows, 2 * dispatch_warps), 4 * cuda->multiprocessors / op->regions);
    launch(cuda, stream, dispatch, {GL_MAX(blocks, 1), op->regions}, dispatch_threads,
           reduce_bytes + dispatch_threads * sizeof(int32_t), {*op, device->dtype});
}

void gl_cuda_sum_experts(gl_cuda *cuda, gl_stream stream, const gl_experts_op *op,
                         gl_row_list wave) {
    launch_sums<sum_expert_rows>(&cuda->device, stream, op->partials, cuda->experts.outputs,
                                 op->choices, cuda->experts.slot_of_choice, op->records, wave,
                                 wave.likely, op->down->rows, op->top_k);
}

void gl_cuda_reduce(gl_device *device, gl_stream stream, const gl_reduce_op *op) {
    gl_reduce_op all = *op;
    all.rows = gl_row_indexes(op->records, op->rows);
    launch_sums<reduce_rows>(device, stream, all, op->rows);
}

void gl_cuda_combine(gl_device *device, gl_stream stream, const gl_combine_op *op) {
    launch_sums<combine_rows>(device, stream, *op);
}
