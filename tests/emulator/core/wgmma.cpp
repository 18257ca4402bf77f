#include "tests/emulator/core/wgmma.h"

#include <cstring>
#include <deque>

#include "tests/emulator/core/grid.h"
#include "tests/emulator/core/settings.h"

namespace emu {
namespace {

constexpr unsigned warp_rows = 16, columns = 256, pairs = 8, warps_in_group = 4;

// Sixteen values of k for each row.
template <unsigned Rows>
struct Operand {
    uint64_t descriptor;
    unsigned first_row;
    uint32_t rows[Rows][pairs];

    // Bits 0-13 are the start and bits 32-45 the distance between runs of eight rows, in units of
    // 16 bytes. Bits 62-63 are 1 for the 128-byte swizzle, which acts on whole addresses.
    void read() {
        uint32_t start = (descriptor & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
        if (descriptor >> 46 != 1U << 16 || start % 1024 > 96 || stride % 1024)
            fault("a wgmma descriptor is not of aligned rows with the 128-byte swizzle");
        for (unsigned row = first_row; row < first_row + Rows; row++)
            for (unsigned half = 0; half < 2; half++) {
                uint32_t address = start + row / 8 * stride + row % 8 * 128 + half * 16;
                address ^= (address >> 7 & 7) << 4;
                memcpy(&rows[row - first_row][4 * half], published_chunk(address), 16);
            }
    }

    bool has_changed() const {
        Operand now = *this;
        now.read();
        return memcmp(now.rows, rows, sizeof rows) != 0;
    }
};

struct InFlight {
    Operand<warp_rows> a;
    Operand<columns> b;
    unsigned group;
};

struct WarpState {
    uint64_t block = 0;
    bool fenced = false;
    unsigned groups = 0;
    std::deque<InFlight> in_flight;
    float *registers[warp_size] = {};
    float sums[warp_rows][columns] = {};

    // Lane 4g + t holds, for each run of 8 columns, columns 2t and 2t + 1 of rows g and g + 8.
    float &held(unsigned lane, unsigned index) {
        return sums[lane / 4 + index / 2 % 2 * 8][index / 4 * 8 + lane % 4 * 2 + index % 2];
    }
};

WarpState &warp_state() {
    static auto *states = new WarpState[1024 / warp_size];
    if (!settings().has_wgmma || blockDim.x % (warps_in_group * warp_size))
        fault("wgmma needs sm_90a, and whole groups of four warps");
    WarpState &state = states[threadIdx.x / warp_size];
    if (state.block != block_serial())
        state = {block_serial(), false, 0, {}, {}, {}};
    return state;
}

void multiply(WarpState &state, const InFlight &with) {
    uint32_t a[warp_rows][2 * pairs], b[2 * pairs][columns];
    for (unsigned k = 0; k < 2 * pairs; k++) {
        for (unsigned row = 0; row < warp_rows; row++)
            a[row][k] = with.a.rows[row][k / 2] >> k % 2 * 16 << 16;
        for (unsigned column = 0; column < columns; column++)
            b[k][column] = with.b.rows[column][k / 2] >> k % 2 * 16 << 16;
    }
    for (unsigned row = 0; row < warp_rows; row++)
        for (unsigned column = 0; column < columns; column++) {
            float dot = 0;
#pragma GCC unroll 16
            for (unsigned k = 0; k < 2 * pairs; k++)
                dot +=
                    __builtin_bit_cast(float, a[row][k]) * __builtin_bit_cast(float, b[k][column]);
            state.sums[row][column] += dot;
        }
}

struct Issue {
    float *sums;
    uint64_t a, b;
    bool add;
};

void issue(void *const *lanes) {
    WarpState &state = warp_state();
    const Issue &first = *static_cast<Issue *>(lanes[0]);
    if (!state.fenced)
        fault("wgmma lacks the fence that orders it after other uses of its sums");
    for (unsigned lane = 0; lane < warp_size; lane++) {
        const Issue &mine = *static_cast<Issue *>(lanes[lane]);
        if (mine.a != first.a || mine.b != first.b || mine.add != first.add)
            fault("the lanes of a warp give wgmma different operands");
        if (!state.in_flight.empty() && mine.sums != state.registers[lane])
            fault("two sets of wgmma sums in flight are not emulated");
        if (!state.in_flight.empty())
            continue;
        state.registers[lane] = mine.sums;
        for (unsigned index = 0; index < columns / 2; index++)
            state.held(lane, index) = mine.sums[index];
        memset(mine.sums, 0xFF, columns / 2 * sizeof(float));
    }
    unsigned first_row = threadIdx.x / warp_size % warps_in_group * warp_rows;
    state.in_flight.push_back({{first.a, first_row, {}}, {first.b, 0, {}}, state.groups});
    InFlight &started = state.in_flight.back();
    started.a.read();
    started.b.read();
    if (!first.add)
        memset(state.sums, 0, sizeof state.sums);
    multiply(state, started);
}

void await(void *const *lanes) {
    WarpState &state = warp_state();
    unsigned pending = *static_cast<unsigned *>(lanes[0]);
    if (state.in_flight.empty())
        return;
    for (; !state.in_flight.empty(); state.in_flight.pop_front()) {
        const InFlight &oldest = state.in_flight.front();
        if (state.groups - oldest.group <= pending)
            return;
        if (oldest.a.has_changed() || oldest.b.has_changed())
            fault("shared memory is written while wgmma may be reading it");
    }
    state.fenced = false;
    for (unsigned lane = 0; lane < warp_size; lane++)
        for (unsigned index = 0; index < columns / 2; index++)
            state.registers[lane][index] = state.held(lane, index);
}

} // namespace

void begin_wgmmas() {
    run_in_warp([](void *const *) { warp_state().fenced = true; }, nullptr);
}

void wgmma(float *sums, uint64_t a, uint64_t b, bool add) {
    Issue mine = {sums, a, b, add};
    run_in_warp(issue, &mine);
}

void commit_wgmmas() {
    run_in_warp([](void *const *) { warp_state().groups++; }, nullptr);
}

void await_wgmmas(unsigned pending) {
    run_in_warp(await, &pending);
}

} // namespace emu
