/* tiles.c: the twins of AMX. What would fault on a real CPU aborts here, with the cause. */
#include <immintrin.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/dtype.h"
#include "kernels/cpu/features.h"

enum { TILES = 8, MOST_ROWS = 16, MOST_BYTES = 64, WORDS = MOST_BYTES / 4 };

typedef union {
    uint8_t bytes[MOST_BYTES];
    uint32_t words[WORDS];
    float floats[WORDS];
} tile_row;

/* The configuration is read here by the manual's offsets, and not through the product's struct. */
static _Thread_local struct {
    uint16_t bytes;
    uint8_t rows;
    tile_row data[MOST_ROWS];
} tiles[TILES];

/* The twin's device.c asks this in place of gl_find_cpu_features. */
gl_cpu_features gl_twin_cpu_features(void) {
    gl_cpu_features has = gl_find_cpu_features();
    has.amx = true;
    return has;
}

static void require(bool holds, const char *fault) {
    if (holds)
        return;
    fprintf(stderr, "AMX twin: %s\n", fault);
    abort();
}

void _tile_loadconfig(const void *config) {
    const uint8_t *bytes = config;
    require(bytes[0] == 1, "the palette is not 1");
    for (size_t i = 1; i < 64; i++) {
        bool is_shape = (i >= 16 && i < 16 + 2 * TILES) || (i >= 48 && i < 48 + TILES);
        require(is_shape || bytes[i] == 0, "a reserved byte of the configuration is set");
    }
    memset(tiles, 0, sizeof tiles);
    for (size_t i = 0; i < TILES; i++) {
        memcpy(&tiles[i].bytes, bytes + 16 + 2 * i, 2);
        tiles[i].rows = bytes[48 + i];
        require(tiles[i].bytes <= MOST_BYTES && tiles[i].rows <= MOST_ROWS, "a tile is too large");
        require(!tiles[i].bytes == !tiles[i].rows, "a tile has only one of its two sizes");
    }
}

static void require_configured(int tile) {
    require(tiles[tile].rows > 0, "this thread has not configured the tile");
    require(tiles[tile].bytes % 4 == 0, "a tile's rows are not whole words");
}

void _tile_zero(int tile) {
    require_configured(tile);
    memset(tiles[tile].data, 0, sizeof tiles[tile].data);
}

void _tile_loadd(int tile, const void *from, size_t stride) {
    _tile_zero(tile);
    for (size_t r = 0; r < tiles[tile].rows; r++)
        memcpy(&tiles[tile].data[r], (const char *)from + r * stride, tiles[tile].bytes);
}

void _tile_stored(int tile, void *to, size_t stride) {
    require_configured(tile);
    for (size_t r = 0; r < tiles[tile].rows; r++)
        memcpy((char *)to + r * stride, &tiles[tile].data[r], tiles[tile].bytes);
}

static void require_product(int sums, int a, int b) {
    require_configured(sums);
    require_configured(a);
    require_configured(b);
    require(sums != a && sums != b && a != b, "a product names one tile twice");
    require(tiles[sums].rows == tiles[a].rows && tiles[sums].bytes == tiles[b].bytes &&
                tiles[a].bytes == 4 * tiles[b].rows,
            "the shapes of a product's tiles do not match");
}

static inline float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The even and the odd products have sums of their own, which start from zero in each instruction.
 * So the result depends on where the depth is cut. */
__attribute__((target_clones("fma", "default"))) static void
add_bf16_row(tile_row *restrict sums, const tile_row *a, const tile_row *b, size_t depth) {
    float even[WORDS] = {0}, odd[WORDS] = {0};
    for (size_t k = 0; k < depth; k++) {
        float first = as_float(a->words[k] << 16), second = as_float(a->words[k] & 0xFFFF0000U);
        for (size_t n = 0; n < WORDS; n++) {
            even[n] = fmaf(first, as_float(b[k].words[n] << 16), even[n]);
            odd[n] = fmaf(second, as_float(b[k].words[n] & 0xFFFF0000U), odd[n]);
        }
    }
    for (size_t n = 0; n < WORDS; n++)
        sums->floats[n] += even[n] + odd[n];
}

void _tile_dpbf16ps(int sums, int a, int b) {
    enum { SUBNORMALS_ARE_ZERO = 0x8040 };
    require_product(sums, a, b);
    unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | SUBNORMALS_ARE_ZERO);
    for (size_t r = 0; r < tiles[sums].rows; r++)
        add_bf16_row(&tiles[sums].data[r], &tiles[a].data[r], tiles[b].data, tiles[b].rows);
    __builtin_ia32_ldmxcsr(mode);
}

static void add_byte_products(int sums, int a, int b, bool a_is_signed) {
    require_product(sums, a, b);
    for (size_t r = 0; r < tiles[sums].rows; r++)
        for (size_t k = 0; k < tiles[a].bytes; k++) {
            uint8_t byte = tiles[a].data[r].bytes[k];
            int32_t input = a_is_signed && byte > INT8_MAX ? byte - 256 : byte;
            for (size_t n = 0; n < WORDS; n++) {
                int32_t weight = (int32_t)(tiles[b].data[k / 4].words[n] << (24 - k % 4 * 8)) >> 24;
                tiles[sums].data[r].words[n] += (uint32_t)(input * weight);
            }
        }
}

void _tile_dpbssd(int sums, int a, int b) {
    add_byte_products(sums, a, b, true);
}

void _tile_dpbusd(int sums, int a, int b) {
    add_byte_products(sums, a, b, false);
}
