// Mistakes in a kernel where one warpgroup feeds another by TMA.
#include "kernels/cuda/tma.cuh"
#include "kernels/cuda/tma.h"
#include "tests/emulator/checks/faults.h"

namespace {

enum Mistake {
    none,
    early_read,
    too_few_bytes,
    too_many_bytes,
    wrong_parity,
    early_release,
    no_wait_for_release,
    no_init,
    too_many_registers,
    missing_warps,
    sums_written,
    odd_stride,
    past_allocation,
};

struct Arguments {
    CUtensorMap map;
    float *out;
    Mistake mistake;
};

struct Workspace {
    float panel[64][32];
    mbarrier full, empty;
};

// The input is two rows of 32 values, and each turn brings one of them to the panel's first row.
constexpr unsigned turns = 2;

void produce(const Arguments &a, Workspace &shared) {
    lower_registers_to<40>();
    for (unsigned turn = 0; threadIdx.x == 0 && turn < turns; turn++) {
        if (a.mistake != no_wait_for_release)
            await_phase(&shared.empty, turn % 2 ^ (a.mistake != wrong_parity));
        int error = a.mistake == too_few_bytes ? -16 : a.mistake == too_many_bytes ? 16 : 0;
        arrive_expecting(&shared.full, sizeof shared.panel + error);
        load_panel(shared.panel, &a.map, turn, 0, &shared.full);
    }
}

void consume(const Arguments &a, Workspace &shared) {
    a.mistake == too_many_registers ? raise_registers_to<256>() : raise_registers_to<232>();
    for (unsigned turn = 0; turn < turns; turn++) {
        float early = shared.panel[0][threadIdx.x % 32];
        await_phase(&shared.full, turn % 2);
        a.out[32 * turn + threadIdx.x % 32] =
            a.mistake == early_read ? early : shared.panel[0][threadIdx.x % 32];
        float sums[4][4] = {};
        begin_wgmmas();
        wgmma(sums, describe(shared.panel), describe(shared.panel), false);
        commit_wgmmas();
        if (a.mistake == sums_written)
            sums[1][1] = 0;
        if (a.mistake == early_release)
            arrive(&shared.empty);
        await_wgmmas<0>();
        if (a.mistake != early_release)
            arrive(&shared.empty);
    }
    sync_threads_at(1, a.mistake == missing_warps ? 384 : 256);
}

void pipeline(const Arguments a) {
    await_inputs();
    Workspace &shared = *shared_memory<Workspace>();
    if (threadIdx.x == 0) {
        init_barrier(&shared.full, 1);
        if (a.mistake != no_init)
            init_barrier(&shared.empty, 256);
    }
    __syncthreads();
    threadIdx.x < 128 ? produce(a, shared) : consume(a, shared);
}

template <Mistake Made>
bool feeds(bool planted) {
    Bench bench;
    Arguments arguments = {{}, bench.out, planted ? Made : none};
    must(gl_cuda_map_matrix(&arguments.map, bench.in,
                            arguments.mistake == past_allocation ? turns + 1 : turns, 128,
                            arguments.mistake == odd_stride ? 136 : 128, 64));
    must(launch_kernel(pipeline, {1, 384, sizeof(Workspace), bench.stream, true}, arguments));
    return bench.gives_input();
}

} // namespace

std::vector<Fault> pipeline_faults() {
    return {
        {"a panel read before its barrier", feeds<early_read>, nullptr},
        {"too few bytes expected", feeds<too_few_bytes>, "more bytes than its phase expects"},
        {"too many bytes expected", feeds<too_many_bytes>, "a deadlock|too many arrivals"},
        {"the wrong parity", feeds<wrong_parity>, "a deadlock"},
        {"a stage released under wgmma", feeds<early_release>, "while wgmma may be reading"},
        {"a stage refilled unasked", feeds<no_wait_for_release>, "a deadlock|may be reading"},
        {"no init_barrier", feeds<no_init>, "was not initialised"},
        {"more registers than were given up", feeds<too_many_registers>, "a deadlock"},
        {"a named barrier for absent warps", feeds<missing_warps>, "a deadlock"},
        {"sums written under wgmma", feeds<sums_written>, "while their wgmma is in flight"},
        {"a tensor map's odd stride", feeds<odd_stride>, "a multiple of 16"},
        {"a tensor map past its memory", feeds<past_allocation>, "not within one allocation"},
    };
}
