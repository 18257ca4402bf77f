/* Where the planner puts experts, and their copies. */
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "parallel/grid.h"
#include "parallel/planner/experts.h"
#include "tests/support/testing.h"

enum { MOST = 512 };

static int32_t *placed(gl_expert_room room, const uint64_t *loads) {
    int32_t *table = gl_alloc((size_t)room.workers * room.slots, sizeof *table);
    gl_place_experts(room, loads, table);
    return table;
}

static void check_table(gl_expert_room room, const int32_t *table) {
    uint32_t copies[MOST] = {0};
    for (uint32_t worker = 0; worker < room.workers; worker++, table += room.slots) {
        uint32_t held = 0, own[MOST] = {0};
        for (; held < room.slots && table[held] >= 0; held++) {
            assert_in_range(table[held], 0, room.experts - 1);
            assert_int_equal(own[table[held]]++, 0);
            copies[table[held]]++;
        }
        assert_true(held <= gl_part_start(room.copies, room.workers, worker + 1) -
                                gl_part_start(room.copies, room.workers, worker));
        for (; held < room.slots; held++)
            assert_int_equal(table[held], -1);
    }
    for (uint32_t id = 0; id < room.experts; id++)
        assert_true(copies[id] > 0);
}

static void every_expert_is_held_within_the_planned_room(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        gl_expert_room room = gl_room_for_experts(
            1 + gl_random(seed, 0) % 20, gl_random(seed, 1) % 60, 1 + gl_random(seed, 2) % 24);
        uint64_t loads[20];
        for (uint32_t id = 0; id < room.experts; id++) {
            uint64_t bits = gl_random(seed, 3 + id);
            loads[id] = bits % 3 ? bits >> (1 + bits % 63) : 0;
        }
        int32_t *table = placed(room, seed % 8 ? loads : NULL);
        check_table(room, table);
        free(table);
    }
}

static double imbalance(uint32_t redundant, const uint64_t *known, const uint64_t *loads) {
    gl_expert_room room = gl_room_for_experts(MOST, redundant, 64);
    int32_t *table = placed(room, known);
    double all = 0, busiest = gl_busiest_load(room, loads, table);
    for (uint32_t id = 0; id < MOST; id++)
        all += (double)loads[id];
    free(table);
    return busiest * room.workers / all;
}

/* Under Zipf's law the hottest expert alone has over nine workers' shares. */
static void copies_of_hot_experts_even_the_load(void **state) {
    (void)state;
    uint64_t loads[MOST];
    for (uint32_t rank = 0; rank < MOST; rank++)
        loads[rank * 37 % MOST] = 1000000 / (rank + 1);
    assert_true(imbalance(0, loads, loads) < imbalance(0, NULL, loads));
    assert_true(imbalance(0, loads, loads) > 9);
    assert_true(imbalance(64, loads, loads) < 1.05);
}

static void without_counts_experts_stay_in_order(void **state) {
    (void)state;
    int32_t *table = placed(gl_room_for_experts(5, 0, 3), (const uint64_t[5]){0});
    assert_memory_equal(table, ((const int32_t[]){0, 1, 2, 3, 4, -1}), 6 * sizeof *table);
    free(table);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_expert_is_held_within_the_planned_room),
        cmocka_unit_test(copies_of_hot_experts_even_the_load),
        cmocka_unit_test(without_counts_experts_stay_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
