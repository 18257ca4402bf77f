#include "tests/emulator/core/wgmma.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <list>

#include "base/dtype.h"
#include "tests/emulator/core/grid.h"
#include "tests/emulator/core/settings.h"

namespace emu {
namespace {

constexpr unsigned warp_rows = 16, most_columns = 256, most_depth = 32, warps_in_group = 4;

// An operand has 32 bytes of k for each of its rows.
template <unsigned MostRows>
struct Operand {
    uint64_t descriptor; // 0 if it came in registers
    unsigned first_row, count;
    bool transposed, swizzled = true;
    unsigned char chunks[2 * MostRows][16];

    // Bits 0-13 are the start, 16-29 the leading offset and 32-45 the stride offset, in units of 16
    // bytes. Bits 62-63 are 1 for the 128-byte swizzle, which acts on whole addresses.
    //
    // Two chunks make a row, and runs of eight rows are a stride offset apart. Transposed, a chunk
    // has one k of eight rows; runs of eight k are a stride offset apart, and runs of 64 rows a
    // leading offset.
    const unsigned char *source(unsigned chunk) const {
        uint32_t address = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
        uint32_t stride = (descriptor >> 32 & 0x3FFF) << 4;
        if (descriptor >> 46 != 1U << 16 || address % 1024 > 96 || stride % 1024 ||
            (transposed && count > 64 && leading % 1024))
            fault("a wgmma descriptor is not of aligned rows with the 128-byte swizzle");
        if (transposed) {
            unsigned row = chunk / 16 * 8, k = chunk % 16;
            address += row / 64 * leading + k / 8 * stride + k % 8 * 128 + row % 64 * 2;
        } else {
            unsigned row = first_row + chunk / 2;
            address += row / 8 * stride + row % 8 * 128 + chunk % 2 * 16;
        }
        return published_chunk(swizzled ? address ^ (address >> 7 & 7) << 4 : address);
    }

    void read(uint64_t from, unsigned first, unsigned rows, bool is_transposed) {
        descriptor = from, first_row = first, count = rows, transposed = is_transposed;
        for (unsigned chunk = 0; chunk < 2 * count; chunk++)
            memcpy(chunks[chunk], source(chunk), 16);
    }

    // Lane 4g + t holds word t of each chunk of rows g and g + 8.
    void take(void *const *lanes) {
        descriptor = 0, count = warp_rows, transposed = false;
        for (unsigned lane = 0; lane < warp_size; lane++)
            for (unsigned i = 0; i < 4; i++)
                memcpy(&chunks[2 * (lane / 4 + i % 2 * 8) + i / 2][lane % 4 * 4],
                       static_cast<Wgmma *>(lanes[lane])->a_registers + i, 4);
    }

    bool has_changed() const {
        for (unsigned chunk = 0; descriptor && chunk < 2 * count; chunk++)
            if (memcmp(chunks[chunk], source(chunk), 16) != 0)
                return true;
        return false;
    }

    void widen(float (&to)[most_depth][MostRows], bool e4m3) const {
        static const auto e4m3_values = [] {
            std::array<float, 256> values = {};
            for (unsigned code = 0; code < 256; code++)
                values[code] = gl_fp8_to_f32(code);
            return values;
        }();
        for (unsigned chunk = 0; chunk < 2 * count; chunk++) {
            gl_bf16 values[8];
            memcpy(values, chunks[chunk], 16);
            if (e4m3)
                for (unsigned i = 0; i < 16; i++)
                    to[chunk % 2 * 16 + i][chunk / 2] = e4m3_values[chunks[chunk][i]];
            else if (transposed)
                for (unsigned i = 0; i < 8; i++)
                    to[chunk % 16][chunk / 16 * 8 + i] = gl_bf16_to_f32(values[i]);
            else
                for (unsigned i = 0; i < 8; i++)
                    to[chunk % 2 * 8 + i][chunk / 2] = gl_bf16_to_f32(values[i]);
        }
    }
};

struct InFlight {
    Operand<warp_rows> a;
    Operand<most_columns> b;
    unsigned group;
};

struct Sums {
    unsigned columns, last_group;
    float *registers[warp_size];
    float values[warp_rows][most_columns];

    // Lane 4g + t holds, for each run of 8 columns, columns 2t and 2t + 1 of rows g and g + 8.
    float &held(unsigned lane, unsigned index) {
        return values[lane / 4 + index / 2 % 2 * 8][index / 4 * 8 + lane % 4 * 2 + index % 2];
    }
};

struct WarpState {
    uint64_t block = 0;
    bool fenced = false;
    unsigned groups = 0;
    std::deque<InFlight> in_flight;
    std::list<Sums> sums;
};

WarpState &warp_state() {
    static auto *states = new WarpState[1024 / warp_size];
    if (!settings().has_wgmma || blockDim.x % (warps_in_group * warp_size))
        fault("wgmma needs sm_90a, and whole groups of four warps");
    WarpState &state = states[threadIdx.x / warp_size];
    if (state.block != block_serial())
        state = {block_serial(), false, 0, {}, {}};
    return state;
}

void multiply(Sums &sums, const InFlight &with, bool e4m3) {
    using Floats = float __attribute__((vector_size(32), aligned(4)));
    static float a[most_depth][warp_rows], b[most_depth][most_columns];
    with.a.widen(a, e4m3);
    with.b.widen(b, e4m3);
    for (unsigned row = 0; row < warp_rows; row++)
        for (unsigned column = 0; column < sums.columns; column += 32) {
            Floats dots[4] = {};
            for (unsigned k = 0; k < (e4m3 ? 32 : 16); k++)
#pragma GCC unroll 4
                for (unsigned i = 0; i < 4; i++)
                    dots[i] += a[k][row] * reinterpret_cast<Floats *>(&b[k][column])[i];
            for (unsigned i = 0; i < 4; i++)
                reinterpret_cast<Floats *>(&sums.values[row][column])[i] += dots[i];
        }
}

// Finds the sums among those in flight, or takes them out of their registers.
Sums &sums_of(WarpState &state, void *const *lanes) {
    const Wgmma &first = *static_cast<Wgmma *>(lanes[0]);
    for (Sums &sums : state.sums) {
        if (sums.registers[0] == first.sums && sums.columns == first.columns)
            return sums;
        if (sums.registers[0] < first.sums + first.columns / 2 &&
            first.sums < sums.registers[0] + sums.columns / 2)
            fault("wgmmas of two shapes are in flight on the same sums");
    }
    Sums &sums = state.sums.emplace_back();
    sums.columns = first.columns;
    for (unsigned lane = 0; lane < warp_size; lane++) {
        float *registers = sums.registers[lane] = static_cast<Wgmma *>(lanes[lane])->sums;
        for (unsigned index = 0; index < sums.columns / 2; index++)
            sums.held(lane, index) = registers[index];
        memset(registers, 0xFF, sums.columns / 2 * sizeof(float));
    }
    return sums;
}

void issue(void *const *lanes) {
    WarpState &state = warp_state();
    const Wgmma &first = *static_cast<Wgmma *>(lanes[0]);
    if (!state.fenced)
        fault("wgmma lacks the fence that orders it after other uses of its sums");
    for (unsigned lane = 0; lane < warp_size; lane++) {
        const Wgmma &mine = *static_cast<Wgmma *>(lanes[lane]);
        if (mine.a != first.a || mine.b != first.b || mine.add != first.add)
            fault("the lanes of a warp give wgmma different operands");
    }
    Sums &sums = sums_of(state, lanes);
    InFlight &started = state.in_flight.emplace_back();
    sums.last_group = started.group = state.groups;
    if (first.a_registers)
        started.a.take(lanes);
    else
        started.a.read(first.a, threadIdx.x / warp_size % warps_in_group * warp_rows, warp_rows,
                       false);
    started.b.swizzled = !(settings().defect == Defect::wgmma);
    started.b.read(first.b, 0, first.columns, first.b_transposed);
    if (!first.add)
        memset(sums.values, 0, sizeof sums.values);
    multiply(sums, started, first.e4m3);
}

void await(void *const *lanes) {
    WarpState &state = warp_state();
    unsigned pending = *static_cast<unsigned *>(lanes[0]);
    auto has_ended = [&](unsigned group) { return state.groups - group > pending; };
    for (; !state.in_flight.empty() && has_ended(state.in_flight.front().group);
         state.in_flight.pop_front())
        if (state.in_flight.front().a.has_changed() || state.in_flight.front().b.has_changed())
            fault("shared memory is written while wgmma may be reading it");
    state.sums.remove_if([&](Sums &sums) {
        if (!has_ended(sums.last_group))
            return false;
        state.fenced = false;
        for (unsigned lane = 0; lane < warp_size; lane++)
            for (unsigned index = 0; index < sums.columns / 2; index++) {
                if (__builtin_bit_cast(uint32_t, sums.registers[lane][index]) != ~0U)
                    fault("sums are written while their wgmma is in flight");
                sums.registers[lane][index] = sums.held(lane, index);
            }
        return true;
    });
}

} // namespace

void begin_wgmmas() {
    run_in_warp([](void *const *) { warp_state().fenced = true; }, nullptr);
}

void wgmma(Wgmma operands) {
    run_in_warp(issue, &operands);
}

void commit_wgmmas() {
    run_in_warp([](void *const *) { warp_state().groups++; }, nullptr);
}

void await_wgmmas(unsigned pending) {
    run_in_warp(await, &pending);
}

} // namespace emu
