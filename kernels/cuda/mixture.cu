// mixture.cu: a whole mixture of experts for very few rows, in three launches.
//
// After the router's product, one kernel makes the hidden values of every choice and of the shared
// expert. Nothing is sorted: each of its blocks routes its row again, while the shared expert's
// blocks keep the memory busy. In the last kernel a block takes 16 outputs of a row through all of
// that row's experts, so it can add them up itself.
#include "kernels/cuda/fused_product.cuh"
#include "kernels/cuda/routing.cuh"

namespace {

constexpr uint32_t hidden_blocks_per_multiprocessor = 2, output_warps = 11;

struct hidden_args {
    gl_route_op route;
    gl_gemm products[3];      // the shared expert's gate and up, its logit, and the experts'
    uint32_t shared_products; // 2, or 0 with no shared expert
    uint32_t experts;
};

// Along y come the shared products, and then the choices. Blocks along x take turns with the runs.
__global__ void __launch_bounds__(32 * product_warps, hidden_blocks_per_multiprocessor)
    mixture_hidden(hidden_args op) {
    start_next_kernel();
    warp_sums *parts = shared_memory<warp_sums>();
    bool routed = blockIdx.y >= op.shared_products;
    gl_gemm gemm = op.products[routed ? 2 : blockIdx.y];
    gl_row_tile tile = {0, 0, op.route.rows};
    if (routed) {
        uint32_t slot = blockIdx.y - op.shared_products, row = slot / op.route.top_k;
        auto *choices = reinterpret_cast<gl_choice *>(parts + product_warps);
        if (warp_id() == 0)
            choose_experts(op.route, row, choices);
        __syncthreads();
        gl_choice choice = choices[slot % op.route.top_k];
        if (blockIdx.x == 0 && threadIdx.x == 0) {
            op.route.choices[slot] = choice;
            count_load(op.route, choice);
        }
        if ((uint32_t)choice.expert >= op.experts)
            return;
        tile = {(uint32_t)choice.expert, slot, 1};
        gemm.in = static_cast<const gl_bf16 *>(gemm.in) + (size_t)row * gemm.cols;
        gemm.in_stride = 0;
    }
#pragma unroll 1
    for (uint32_t run = blockIdx.x; run < runs_of(gemm); run += gridDim.x) {
        multiply_run(gemm, tile, run, parts, [&](uint32_t row, uint32_t output, float value) {
            gl_store(gemm.out, gemm.gated ? GL_BF16 : GL_F32,
                     (size_t)(tile.first_row + row) * gemm.outputs + output, value);
        });
        __syncthreads();
    }
}

struct output_args {
    float *out;
    const gl_bf16 *in;
    const gl_choice *choices;
    const float *shared_logits;
    gl_gemm products[2];   // the experts' down projection, and the shared one's
    uint32_t top_k, terms; // the shared expert is the term after the choices
    uint32_t experts, width;
};

// A warp takes an expert at a time.
__global__ void __launch_bounds__(32 * output_warps, 2) mixture_output(output_args op) {
    start_next_kernel();
    uint32_t row = blockIdx.y, warps = blockDim.x / 32, output = blockIdx.x * 16 + lane_id() / 4;
    float low = 0.0F, high = 0.0F;
#pragma unroll 1
    for (uint32_t term = __shfl_sync(all_lanes, warp_id(), 0); term < op.terms; term += warps) {
        bool shared = term == op.top_k;
        uint32_t slot = shared ? row : row * op.top_k + term;
        gl_choice choice = {};
        if (!shared) {
            await_inputs();
            choice = op.choices[slot];
        }
        float sums[1][4] = {};
        if (shared || (uint32_t)choice.expert < op.experts) {
            const gl_gemm &gemm = op.products[shared];
            run_warp_task(gemm,
                          {weight_row(gemm, choice.expert, output, false),
                           weight_row(gemm, choice.expert, output + 8, false),
                           (size_t)slot * gemm.cols, 0, batch_depth},
                          sums);
        } else if (choice.expert >= 0) {
            sums[0][0] = gl_load(op.in, GL_BF16, row * op.width + min(output, op.width - 1));
            sums[0][2] = gl_load(op.in, GL_BF16, row * op.width + min(output + 8, op.width - 1));
        }
        float weight = shared ? sigmoid(op.shared_logits[row]) : choice.weight;
        low = fmaf(weight, sums[0][0], low);
        high = fmaf(weight, sums[0][2], high);
    }
    auto *parts = shared_memory<float[16]>();
    if (lane_id() % 4 == 0) {
        parts[warp_id()][lane_id() / 4] = low;
        parts[warp_id()][lane_id() / 4 + 8] = high;
    }
    __syncthreads();
    output = blockIdx.x * 16 + threadIdx.x;
    if (threadIdx.x >= 16 || output >= op.width)
        return;
    float sum = 0.0F;
    for (uint32_t warp = 0; warp < warps; warp++)
        sum += parts[warp][threadIdx.x];
    op.out[row * op.width + output] = sum;
}

// An expert that two rows choose is read twice. With even routing that must happen at most 1.5
// times a layer, which costs less than the launches that are saved.
bool rows_seldom_share(const gl_route_op &route) {
    size_t pairs = (size_t)route.rows * (route.rows - 1) / 2;
    return 2 * pairs * route.top_k * route.top_k <= 3 * (size_t)route.options;
}

bool fits(const gl_cuda *cuda, const gl_mixture_fusion &op) {
    const gl_matrix *all[] = {op.gate_up, op.down, op.shared_gate, op.shared_gate_up,
                              op.shared_down};
    for (const gl_matrix *matrix : all)
        if (matrix && !fits_fused_product(matrix))
            return false;
    return gl_cuda_fuses_products(&cuda->device, op.route.rows) && rows_seldom_share(op.route) &&
           routing_bytes(op.route) <= 32 * 1024;
}

void make_hidden(gl_cuda *cuda, gl_stream stream, const gl_mixture_fusion &op) {
    hidden_args args = {op.route, {}, op.shared_down ? 2U : 0U, op.down->groups};
    args.products[2] = gl_gemm_of(cuda, op.gate_up, cuda->experts.hidden, op.in, 0);
    if (op.shared_down) {
        args.products[0] = gl_gemm_of(cuda, op.shared_gate_up, op.shared_hidden, op.in, 0);
        args.products[1] = gl_gemm_of(cuda, op.shared_gate, op.shared_logits, op.in, 0);
    }
    // All blocks are to run at once, so that the memory waits for routing only at the start.
    uint32_t products = args.shared_products + op.route.rows * op.route.top_k;
    uint32_t room = GL_MAX(hidden_blocks_per_multiprocessor * cuda->multiprocessors / products, 1);
    uint32_t runs = runs_of(args.products[2]);
    launch(cuda, stream, mixture_hidden, {GL_CEIL_DIV(runs, GL_CEIL_DIV(runs, room)), products},
           32 * warps_for_depth(op.gate_up->cols),
           product_warps * sizeof(warp_sums) + routing_bytes(op.route), args);
}

void make_output(gl_cuda *cuda, gl_stream stream, const gl_mixture_fusion &op) {
    output_args args = {op.out,
                        static_cast<const gl_bf16 *>(op.in),
                        op.route.choices,
                        op.shared_logits,
                        {gl_gemm_of(cuda, op.down, nullptr, cuda->experts.hidden, 0), {}},
                        op.route.top_k,
                        op.route.top_k + (op.shared_down ? 1 : 0),
                        op.down->groups,
                        op.down->rows};
    if (op.shared_down)
        args.products[1] = gl_gemm_of(cuda, op.shared_down, nullptr, op.shared_hidden, 0);
    uint32_t warps = GL_CEIL_DIV(args.terms, GL_CEIL_DIV(args.terms, output_warps));
    launch(cuda, stream, mixture_output, {GL_CEIL_DIV(args.width, 16), op.route.rows}, 32 * warps,
           warps * sizeof(float[16]), args);
}

} // namespace

bool gl_cuda_fuse_mixture(gl_device *device, gl_stream stream, const gl_mixture_fusion *op) {
    gl_cuda *cuda = gl_cuda_of(device);
    if (op->route.rows == 0 || !fits(cuda, *op))
        return false;
    gl_matmul_op logits = {};
    logits.out = op->logits;
    logits.in = op->in;
    logits.matrix = op->router;
    logits.rows = op->route.rows;
    logits.epilogue = GL_STORE_F32;
    gl_cuda_matmul(device, stream, &logits);
    make_hidden(cuda, stream, *op);
    make_output(cuda, stream, *op);
    return true;
}
