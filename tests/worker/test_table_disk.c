/* Rows from disk against the same rows as they are loaded, and the cache in front of them. */
#include "tests/model/scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/syscall.h>

#include "base/clock.h"
#include "base/random.h"
#include "tests/worker/refuse_call.h"
#include "worker/tables/cache.h"
#include "worker/tables/disk.h"

#define FIXTURES GL_SOURCE_DIR "/tests/fixtures/"

typedef struct {
    gl_model *model;
    gl_table_disk *disk;
    size_t row_bytes;
    char *loaded; /* all rows */
} store;

static store open_store(const char *folder, gl_quantize quantize, uint64_t first_row,
                        uint64_t cache_bytes) {
    store s = {0};
    gl_error err;
    assert_int_equal(
        gl_model_open(folder, &(gl_model_options){.quantize = quantize}, &s.model, &err), GL_OK);
    const gl_model_info *info = &s.model->info;
    gl_dtype dtype = gl_model_table_dtype(s.model, GL_F32);
    s.row_bytes = info->table_width * gl_dtype_size(dtype);
    char *next = s.loaded = gl_alloc(info->table_rows, s.row_bytes);
    for (uint32_t i = 0; i < info->table_parts; i++) {
        gl_tensor part = s.model->family->table(s.model->config, i);
        assert_int_equal(
            gl_read_table_elements(s.model, &part, 0, part.rows * part.cols, dtype, next, &err),
            GL_OK);
        next += part.rows * s.row_bytes;
    }
    gl_table_disk_options options = {first_row, info->table_rows, dtype, cache_bytes};
    assert_int_equal(gl_table_disk_open(s.model, options, &s.disk, &err), GL_OK);
    return s;
}

static void close_store(store s) {
    gl_table_disk_close(s.disk);
    gl_model_close(s.model);
    free(s.loaded);
}

static void expect_rows(store s, const uint64_t *rows, size_t count) {
    char *out = gl_alloc(count, s.row_bytes);
    gl_error err;
    if (gl_table_disk_read(s.disk, rows, count, out, &err) != GL_OK)
        fail_msg("%s", err.message);
    for (size_t i = 0; i < count; i++)
        assert_memory_equal(out + i * s.row_bytes, s.loaded + rows[i] * s.row_bytes, s.row_bytes);
    free(out);
}

static void rows_are_those_that_a_load_gives(void **state) {
    (void)state;
    static const struct {
        const char *folder;
        gl_quantize quantize;
        uint64_t first_row, cache_bytes;
    } cases[] = {
        {TINY, GL_QUANTIZE_NONE, 0, 1 << 20},
        {TINY, GL_QUANTIZE_NONE, 1001, 1},
        {FIXTURES "longcat-odd", GL_QUANTIZE_NONE, 0, 4000},
        {FIXTURES "qwen4-exp-odd", GL_QUANTIZE_NONE, 77, 4000},
        {FIXTURES "qwen4-exp-odd", GL_QUANTIZE_FP8, 0, 4000},
        {FIXTURES "qwen4-exp-fp8", GL_QUANTIZE_NONE, 0, 4000},
    };
    static const size_t counts[] = {0, 1, 5, 40, 300, 20000, 7};
    static uint64_t rows[20000];
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        uint64_t first = cases[i].first_row;
        store s = open_store(cases[i].folder, cases[i].quantize, first, cases[i].cache_bytes);
        uint64_t end = s.model->info.table_rows;
        expect_rows(s, (uint64_t[]){end - 1, first, end - 1}, 3);
        for (size_t call = 0; call < GL_COUNT(counts); call++) {
            for (size_t j = 0; j < GL_COUNT(rows); j++)
                rows[j] = first + gl_random(call, j) % (end - first);
            gl_table_disk_expect(s.disk, rows + 100, 3000); /* for the read to interrupt */
            expect_rows(s, rows, counts[call]);
        }
        close_store(s);
    }
}

static void neighbours_and_repeats_share_a_read(void **state) {
    (void)state;
    store s = open_store(TINY, GL_QUANTIZE_NONE, 0, 1 << 20);
    const uint64_t rows[] = {3000, 11, 10, 3000, 12, 3001};
    expect_rows(s, rows, GL_COUNT(rows));
    assert_int_equal(gl_table_disk_count(s.disk).reads, 2);
    expect_rows(s, rows, GL_COUNT(rows));
    gl_table_disk_counts counts = gl_table_disk_count(s.disk);
    assert_int_equal(counts.reads, 2);
    assert_int_equal(counts.hits, GL_COUNT(rows));
    close_store(s);
}

static void expected_rows_are_there_when_asked_for(void **state) {
    (void)state;
    store s = open_store(TINY, GL_QUANTIZE_NONE, 0, 1 << 20);
    uint64_t rows[500];
    for (size_t i = 0; i < GL_COUNT(rows); i++)
        rows[i] = 7 * i;
    gl_table_disk_expect(s.disk, rows, GL_COUNT(rows));
    for (double start = gl_seconds(); gl_table_disk_count(s.disk).rows_ahead < GL_COUNT(rows);
         gl_sleep(0.002))
        assert_true(gl_seconds() - start < 60);
    expect_rows(s, rows, GL_COUNT(rows));
    assert_int_equal(gl_table_disk_count(s.disk).misses, 0);
    close_store(s);
}

static void narrowed_rows_keep_fp8s_precision(void **state) {
    (void)state;
    store wide = open_store(FIXTURES "qwen4-exp-odd", GL_QUANTIZE_NONE, 0, 1);
    store narrow = open_store(FIXTURES "qwen4-exp-odd", GL_QUANTIZE_FP8, 0, 1);
    const gl_model_info *info = &wide.model->info;
    assert_int_equal(narrow.row_bytes, info->table_width);
    float scale = narrow.model->tables.scales[info->tables - 1], largest = 0;
    for (size_t i = 0; i < info->table_rows * info->table_width; i++) {
        float value = gl_load(wide.loaded, gl_model_table_dtype(wide.model, GL_F32), i);
        expect_near(gl_fp8_to_f32((uint8_t)narrow.loaded[i]) * scale, value,
                    fmaxf(fabsf(value) / 16, scale / 1024));
        largest = fmaxf(largest, fabsf(value));
    }
    assert_true(largest / scale > 448.0F / 32);
    close_store(wide);
    close_store(narrow);
}

static void use(gl_table_cache *cache, uint64_t row, size_t *hits) {
    const char *found = gl_table_cache_find(cache, row, true);
    if (found)
        assert_memory_equal(found, &row, sizeof row);
    else
        memcpy(gl_table_cache_add(cache, row, true), &row, sizeof row);
    *hits += found != NULL;
}

static void the_cache_is_bounded_and_hot_rows_outlive_a_scan(void **state) {
    (void)state;
    gl_table_cache cache;
    gl_error err;
    assert_int_equal(gl_table_cache_init(&cache, 3000, UINT64_MAX, sizeof(uint64_t), &err), GL_OK);
    assert_in_range(cache.capacity, 100, 110);
    size_t hot_hits = 0, cold_hits = 0;
    for (uint64_t round = 0, cold = UINT64_C(1) << 40; round < 50; round++) {
        for (uint64_t i = 0; i < 4 * 20; i++)
            use(&cache, i % 20, &hot_hits);
        for (size_t i = 0; i < 150; i++) /* more than the cache holds */
            use(&cache, cold++, &cold_hits);
    }
    assert_int_equal(hot_hits, 50 * 4 * 20 - 20);
    assert_int_equal(cold_hits, 0);
    assert_int_equal(cache.used, cache.capacity);
    gl_table_cache_free(&cache);
}

/* It comes last, since the refusal lasts. */
static void a_file_system_without_o_direct_gives_the_same_rows(void **state) {
    assert_int_equal(refuse_call(SYS_openat, 2, O_DIRECT, EINVAL), 0);
    store s = open_store(TINY, GL_QUANTIZE_NONE, 0, 1);
    assert_false(gl_table_disk_count(s.disk).direct);
    close_store(s);
    rows_are_those_that_a_load_gives(state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_are_those_that_a_load_gives),
        cmocka_unit_test(neighbours_and_repeats_share_a_read),
        cmocka_unit_test(expected_rows_are_there_when_asked_for),
        cmocka_unit_test(narrowed_rows_keep_fp8s_precision),
        cmocka_unit_test(the_cache_is_bounded_and_hot_rows_outlive_a_scan),
        cmocka_unit_test(a_file_system_without_o_direct_gives_the_same_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
