/* What the kernel table does not cover: the choice of path, and the use of memory. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"
#include "kernels/cpu/features.h"
#include "kernels/cpu/peak.h"
#include "kernels/cpu_paths.h"
#include "kernels/device.h"

static const char *const best_first[] = {GL_CPU_PATH_NAMES};

static gl_status open_path(const char *name, gl_device **device, gl_error *err) {
    setenv("GRAMLINE_CPU", name, 1);
    return gl_device_open(&(gl_device_options){.kind = GL_DEVICE_CPU, .threads = 2}, device, err);
}

static int open_default(void **state) {
    gl_error err;
    return (int)open_path("", (gl_device **)state, &err);
}

static int close_default(void **state) {
    gl_device *device = *state;
    device->close(device);
    return 0;
}

static void chooses_the_best_path_unless_forced(void **state) {
    const gl_device *chosen = *state;
    bool is_best = true;
    for (size_t i = 0; i < GL_COUNT(best_first); i++) {
        gl_device *device = NULL;
        gl_error err;
        if (open_path(best_first[i], &device, &err) != GL_OK) {
            assert_non_null(strstr(err.message, "this CPU lacks"));
            assert_true(is_best); /* workers agree on a path by this order */
            continue;
        }
        assert_string_equal(device->name, best_first[i]);
        if (is_best && strcmp(best_first[i], "avx512") == 0 && gl_find_cpu_features().is_intel)
            assert_string_equal(chosen->name, "avx512f");
        else if (is_best)
            assert_string_equal(chosen->name, best_first[i]);
        is_best = false;
        device->close(device);
    }
    assert_false(is_best);
}

/* The peak is the host's, so it must not follow the path in use. */
static void times_every_instruction_that_the_host_has(void **state) {
    (void)state;
    setenv("GRAMLINE_CPU", "portable", 1);
    gl_cpu_features has = gl_find_cpu_features();
    size_t f32 = 1 + has.avx2 + has.avx512;
    const size_t expected[] = {[GL_F32] = f32,
                               [GL_BF16] = f32 + has.avx512_bf16 + has.amx,
                               [GL_INT8] = f32 + has.avx_vnni + has.avx512_vnni + has.amx};
    for (size_t dtype = 0; dtype < GL_COUNT(expected); dtype++) {
        gl_peak_loop *loops[GL_MOST_PEAK_LOOPS];
        assert_int_equal(gl_list_peak_loops((gl_dtype)dtype, loops), expected[dtype]);
        for (size_t i = 0; i < expected[dtype]; i++)
            assert_true(loops[i]() > 0);
    }
}

static void refuses_an_unknown_path(void **state) {
    gl_device *device = *state;
    gl_error err;
    assert_int_equal(open_path("neon", &device, &err), GL_INVALID_ARGUMENT);
    assert_null(device);
    assert_non_null(strstr(err.message, "GRAMLINE_CPU is \"neon\""));
}

static void refuses_more_memory_than_is_free(void **state) {
    gl_device *device = *state;
    void *memory = NULL;
    gl_error err;
    assert_int_equal(device->allocate(device, 4 * device->free_bytes(device), &memory, &err),
                     GL_RESOURCE_EXHAUSTED);
    assert_non_null(strstr(err.message, "memory free"));
}

static void leaves_untouched_memory_unmapped(void **state) {
    enum { BYTES = 64 << 20 };
    gl_device *device = *state;
    void *memory = NULL;
    gl_error err;
    assert_int_equal(device->allocate(device, BYTES, &memory, &err), GL_OK);
    static unsigned char present[BYTES / 4096];
    assert_int_equal(mincore(memory, BYTES, present), 0);
    size_t resident = 0;
    for (size_t page = 0; page < sizeof present; page++)
        resident += (present[page] & 1U) * (size_t)sysconf(_SC_PAGESIZE);
    assert_in_range(resident, 0, BYTES / 16);
}

/* There are enough arrays to fill several slabs. */
static void keeps_small_arrays_aligned_and_apart(void **state) {
    enum { ARRAYS = 40, BYTES = (5 << 20) + 3 };
    gl_device *device = *state;
    char *arrays[ARRAYS];
    gl_error err;
    for (size_t i = 0; i < ARRAYS; i++) {
        assert_int_equal(device->allocate(device, BYTES, (void **)&arrays[i], &err), GL_OK);
        assert_int_equal((uintptr_t)arrays[i] % 256, 0);
        arrays[i][BYTES - 1] = 1;
        for (size_t other = 0; other < i; other++)
            assert_true(labs((intptr_t)arrays[i] - (intptr_t)arrays[other]) >= BYTES);
    }
}

static void packs_real_shapes_without_padding(void **state) {
    gl_device *device = *state;
    gl_matrix experts = {256, 2048, 3072, GL_BF16, .gated = true};
    gl_matrix router = {1, 384, 3072, GL_F32, .gated = false};
    assert_int_equal(device->matrix_bytes(device, &experts), 256ULL * 2048 * 3072 * 2);
    assert_int_equal(device->matrix_bytes(device, &router), 384ULL * 3072 * 4);
    experts.dtype = GL_FP8;
    assert_int_equal(device->matrix_bytes(device, &experts), 256ULL * 2048 * (3072 + 24 * 4));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(chooses_the_best_path_unless_forced),
                                       cmocka_unit_test(times_every_instruction_that_the_host_has),
                                       cmocka_unit_test(refuses_an_unknown_path),
                                       cmocka_unit_test(refuses_more_memory_than_is_free),
                                       cmocka_unit_test(leaves_untouched_memory_unmapped),
                                       cmocka_unit_test(keeps_small_arrays_aligned_and_apart),
                                       cmocka_unit_test(packs_real_shapes_without_padding)};
    return cmocka_run_group_tests(tests, open_default, close_default);
}
