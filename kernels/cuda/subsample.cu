// subsample.cu: the strided convolutions that subsample speech. A block takes one time of the
// output, and a thread walks along the bins of one channel.
#include "kernels/cuda/rows.cuh"

namespace {

constexpr unsigned most_threads = 256;

struct subsample_args : gl_subsample_conv_op {
    gl_dtype act;
    uint32_t out_bins;
};

struct filter {
    float weights[9], bias;

    __device__ filter(gl_filters from, uint32_t channel, size_t channels) {
#pragma unroll
        for (size_t tap = 0; tap < 9; tap++)
            weights[tap] = from.weights[tap * channels + channel];
        bias = from.bias[channel];
    }

    template <typename Pixel>
    __device__ float apply(Pixel pixel) const {
        float sum = bias;
#pragma unroll
        for (uint32_t tap = 0; tap < 9; tap++)
            sum = fmaf(weights[tap], pixel(tap / 3, tap % 3), sum);
        return sum;
    }
};

// pixel(a, bin) is the input at the filter's time a, or zero past the last bin.
template <typename Pixel>
__device__ void filter_bins(const subsample_args &op, size_t out_row, uint32_t channel,
                            Pixel pixel) {
    filter own(op.filters, channel, op.channels);
    float window[3][3] = {};
    for (uint32_t bin = 0; bin < op.out_bins; bin++) {
#pragma unroll
        for (uint32_t a = 0; a < 3; a++) {
            window[a][0] = window[a][2];
            window[a][1] = pixel(a, 2 * bin);
            window[a][2] = pixel(a, 2 * bin + 1);
        }
        gl_store(op.out, op.act, (out_row * op.out_bins + bin) * op.channels + channel,
                 own.apply([&](uint32_t a, uint32_t b) { return window[a][b]; }));
    }
}

// Here and below, a time or bin before the first wraps round.
__global__ void __launch_bounds__(most_threads) subsample_channels(subsample_args op) {
    begin_kernel();
    gl_strip strip = op.strips[blockIdx.y];
    if (blockIdx.x >= strip.count)
        return;
    uint32_t first_time = 2 * (strip.first + blockIdx.x) - 1;
    for (uint32_t channel = threadIdx.x; channel < op.channels; channel += blockDim.x)
        filter_bins(op, strip.out_row + blockIdx.x, channel, [&](uint32_t a, uint32_t bin) {
            uint32_t time = first_time + a;
            size_t pixel = (strip.in_row + time) * op.bins + bin;
            return time < strip.in_times && bin < op.bins
                       ? gl_load(op.in, op.act, pixel * op.channels + channel)
                       : 0.0F;
        });
}

// Shared memory holds the features under the block's outputs, from bin -1 on.
constexpr uint32_t patch_times = 7;

__host__ __device__ uint32_t patch_bins(uint32_t out_bins) {
    return 4 * out_bins + 1;
}

__global__ void __launch_bounds__(most_threads) subsample_features(subsample_args op) {
    begin_kernel();
    gl_strip strip = op.strips[blockIdx.y];
    if (blockIdx.x >= strip.count)
        return;
    uint32_t out_time = strip.first + blockIdx.x, stride = patch_bins(op.out_bins);
    float *patch = shared_memory<float>();
    for (uint32_t at = threadIdx.x; at < patch_times * stride; at += blockDim.x) {
        uint32_t time = 4 * out_time - 3 + at / stride, bin = at % stride - 1;
        patch[at] = time < strip.in_times && bin < op.bins
                        ? gl_load(op.in, GL_F32, (strip.in_row + time) * op.bins + bin)
                        : 0.0F;
    }
    __syncthreads();
    for (uint32_t channel = threadIdx.x; channel < op.channels; channel += blockDim.x) {
        filter spread(op.spread, channel, op.channels);
        filter_bins(op, strip.out_row + blockIdx.x, channel, [&](uint32_t time, uint32_t bin) {
            float sum = spread.apply([&](uint32_t a, uint32_t b) {
                return patch[(2 * time + a) * stride + 2 * bin + b];
            });
            bool inside = 2 * out_time - 1 + time < gl_subsampled_once(strip.in_times) &&
                          bin < gl_subsampled_once(op.bins);
            return inside ? relu(sum) : 0.0F;
        });
    }
}

struct flatten_rows : gl_flatten_op {
    uint32_t width;
    gl_dtype act;

    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t at) const {
        pack<N> values;
        for (uint32_t i = 0; i < N; i++)
            values.at[i] =
                gl_load(in, act, (row * bins + (col + i) % bins) * channels + (col + i) / bins);
        store_pack(out, act, at, values);
    }
};

} // namespace

void gl_cuda_subsample_conv(gl_device *device, gl_stream stream, const gl_subsample_conv_op *op) {
    uint32_t longest = 0, out_bins = gl_subsample_out_bins(op);
    for (uint32_t i = 0; op->channels && i < op->strip_count; i++)
        longest = GL_MAX(longest, op->strips[i].count);
    bool spreads = op->spread.weights;
    launch(gl_cuda_of(device), stream, spreads ? subsample_features : subsample_channels,
           {longest, op->strip_count}, GL_MIN(GL_ROUND_UP(op->channels, 32), most_threads),
           spreads ? sizeof(float) * patch_times * patch_bins(out_bins) : 0,
           {*op, device->dtype, out_bins});
}

void gl_cuda_flatten(gl_device *device, gl_stream stream, const gl_flatten_op *op) {
    launch_rows(gl_cuda_of(device), stream,
                flatten_rows{*op, op->bins * op->channels, device->dtype});
}
