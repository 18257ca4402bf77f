/* Tensors that are larger than a staging buffer, as real ones are and the fixtures' are not. */
#include "tests/model/scratch.h"

#include <stdlib.h>

#include "base/random.h"

/* Two F32 tensors of 9 MB, whose elements count up from 0 through both. */
enum { ROWS = 1500, COLS = 1501, ELEMENTS = ROWS * COLS };

static void write_counting_checkpoint(void) {
    float *data = gl_alloc(2 * ELEMENTS, sizeof *data);
    for (size_t i = 0; i < 2 * ELEMENTS; i++)
        data[i] = (float)i;
    json_t *header = json_object();
    for (int i = 0; i < 2; i++)
        json_object_set_new(header, i ? "b" : "a",
                            json_pack("{s:s, s:[ii], s:[ii]}", "dtype", "F32", "shape", ROWS, COLS,
                                      "data_offsets", 4 * ELEMENTS * i, 4 * ELEMENTS * (i + 1)));
    write_safetensors("model.safetensors", header, data, 2 * ELEMENTS * sizeof *data);
    json_decref(header);
    free(data);
}

/* The reference device keeps a matrix row-major, in host memory. */
static void expect_counting(const float *data, size_t rows, size_t row_stride, size_t first,
                            size_t row_step, size_t col_step, size_t cols) {
    for (size_t row = 0; row < rows; row++)
        for (size_t col = 0; col < cols; col++)
            if (data[row * row_stride + col] != (float)(first + row * row_step + col * col_step))
                fail_msg("row %zu, column %zu holds %.0f", row, col, data[row * row_stride + col]);
}

static void large_tensors_arrive_whole(void **state) {
    (void)state;
    write_counting_checkpoint();
    gl_checkpoint *checkpoint = NULL;
    gl_loader loader = {.act = GL_F32, .weight_dtype = GL_F32};
    gl_device_options options = {.kind = GL_DEVICE_REFERENCE, .dtype = GL_F32};
    assert_int_equal(gl_device_open(&options, &loader.device, &loader.error), GL_OK);
    assert_int_equal(gl_checkpoint_open(".", NULL, &checkpoint, &loader.error), GL_OK);
    loader.source.checkpoint = checkpoint;
    gl_tensor parts[] = {gl_linear_tensor(ROWS, COLS, 1, "a"),
                         gl_linear_tensor(ROWS, COLS, 1, "b")};

    expect_counting(gl_load_rows(&loader, parts[1], (gl_range){0, COLS}), ROWS, COLS, ELEMENTS,
                    COLS, 1, COLS);
    expect_counting(gl_load_stacked(&loader, parts, 2, false, gl_all_of(2 * ROWS)).data, 2 * ROWS,
                    COLS, 0, COLS, 1, COLS);
    const float *wide = gl_load_side_by_side(&loader, parts, 2, (gl_range){0, ROWS}).data;
    expect_counting(wide, ROWS, 2 * COLS, 0, COLS, 1, COLS);
    expect_counting(wide + COLS, ROWS, 2 * COLS, ELEMENTS, COLS, 1, COLS);
    gl_matrix top, bottom;
    gl_load_split(&loader, parts[0], NULL, 1, (gl_range){0, 1}, ROWS - 2, 1, &top, &bottom);
    expect_counting(top.data, COLS, ROWS - 2, 0, 1, COLS, ROWS - 2);
    expect_counting(bottom.data, 2, COLS, (ROWS - 2) * COLS, COLS, 1, COLS);

    /* A worker's part may start anywhere, and run from one tensor into the next. */
    expect_counting(gl_load_rows(&loader, parts[0], (gl_range){3, COLS - 4}), ROWS, COLS - 4, 3,
                    COLS, 1, COLS - 4);
    const float *picked =
        gl_load_stacked(&loader, parts, 2, false, (gl_ranges){{{1, 2}, {5, ROWS}}}).data;
    expect_counting(picked, 2, COLS, COLS, COLS, 1, COLS);
    expect_counting(picked + 2 * COLS, ROWS, COLS, 5 * COLS, COLS, 1, COLS);

    assert_true(gl_loader_ok(&loader));
    loader.device->close(loader.device);
    gl_checkpoint_close(checkpoint);
}

static void the_bulk_fill_gives_what_devices_draw(void **state) {
    (void)state;
    gl_tensor tensor = gl_linear_tensor(1ULL << 33, 256, 16, "table");
    for (uint64_t first = 1ULL << 40; first < (1ULL << 40) + 5; first++) {
        gl_bf16 values[1001];
        gl_tensor_randomize(&tensor, first, GL_COUNT(values), GL_BF16, values);
        for (size_t i = 0; i < GL_COUNT(values); i++)
            assert_int_equal(values[i],
                             gl_random_weight(gl_tensor_key(&tensor), first + i, tensor.bound));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(large_tensors_arrive_whole),
        cmocka_unit_test(the_bulk_fill_gives_what_devices_draw),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
