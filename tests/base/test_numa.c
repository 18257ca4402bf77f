#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/host/numa.h"
#include "base/memory.h"

typedef struct {
    const char *name, *host; /* the host is in hwloc's synthetic form */
    const char *allowed;
    gl_numa_worker worker;
    unsigned current;
    const char *cores, *nodes;
    const char *allowed_nodes; /* NULL for all */
} placement;

#define TWO "package:2 [numa] pu:8"
#define FOUR "package:2 group:2 [numa] pu:4"
#define HYPERTHREADS "package:2 [numa] core:2 pu:2(indexes=0,4,1,5,2,6,3,7)"
#define FAR_MEMORY "[numa] package:2 [numa] [numa] pu:8"

static const placement placements[] = {
    {"the first of two workers", TWO, "0-15", {0, 2, 8}, 9, "0-7", "0", NULL},
    {"the second of two workers", TWO, "0-15", {1, 2, 8}, 0, "8-15", "1", NULL},
    {"neighbours share a node", TWO, "0-15", {1, 4, 4}, 9, "0-7", "0", NULL},
    {"the odd one out spans both", TWO, "0-15", {1, 3, 5}, 0, "0-15", "0-1", NULL},
    {"the last of three", TWO, "0-15", {2, 3, 5}, 0, "8-15", "1", NULL},
    {"more workers than cores", TWO, "0-15", {39, 40, 1}, 0, "8-15", "1", NULL},
    {"a socket of two nodes", FOUR, "0-15", {1, 2, 8}, 0, "8-15", "2-3", NULL},
    {"a core goes with its twin", HYPERTHREADS, "0-7", {1, 2, 4}, 0, "2-3,6-7", "1", NULL},
    {"a lone worker keeps every core", TWO, "0-15", {0, 1, 16}, 3, "0-15", "0-1", NULL},
    {"a small lone worker stays put", TWO, "0-15", {0, 1, 8}, 9, "8-15", "1", NULL},
    {"more threads than a node has", TWO, "0-15", {0, 2, 9}, 0, "0-15", "0-1", NULL},
    {"a binding within a node", TWO, "10-13", {0, 2, 2}, 10, "10-13", "1", NULL},
    {"a binding across nodes", TWO, "4-11", {1, 2, 4}, 4, "8-11", "1", NULL},
    {"a reserved core on the first node", TWO, "1-15", {0, 2, 7}, 1, "1-7", "0", NULL},
    {"a reserved core on the last node", TWO, "0-14", {1, 2, 7}, 1, "8-14", "1", NULL},
    {"memory without cores", FAR_MEMORY, "0-15", {0, 1, 16}, 0, "0-15", "0,2", NULL},
    {"cores without memory", FOUR, "0-15", {0, 4, 4}, 0, "0-15", "0-1", "0-1"},
};

static hwloc_bitmap_t parse(const char *list) {
    hwloc_bitmap_t set = hwloc_bitmap_alloc();
    assert_int_equal(hwloc_bitmap_list_sscanf(set, list), 0);
    return set;
}

static void expect_and_free(hwloc_bitmap_t set, const char *list) {
    char text[64];
    hwloc_bitmap_list_snprintf(text, sizeof text, set);
    hwloc_bitmap_free(set);
    assert_string_equal(text, list);
}

static void is_placed(void **state) {
    const placement *wanted = *state;
    hwloc_topology_t topology = NULL;
    assert_int_equal(hwloc_topology_init(&topology), 0);
    assert_int_equal(hwloc_topology_set_synthetic(topology, wanted->host), 0);
    assert_int_equal(hwloc_topology_load(topology), 0);
    hwloc_bitmap_t kept = parse(wanted->allowed_nodes ? wanted->allowed_nodes : "0-");
    assert_int_equal(hwloc_topology_restrict(topology, kept, HWLOC_RESTRICT_FLAG_BYNODESET), 0);
    hwloc_bitmap_t cores = parse(wanted->allowed), nodes = hwloc_bitmap_alloc();
    hwloc_bitmap_t current = hwloc_bitmap_alloc();
    hwloc_bitmap_only(current, wanted->current);
    gl_numa_choose(topology, wanted->worker, current, cores, nodes);
    hwloc_bitmap_free(current);
    hwloc_bitmap_free(kept);
    hwloc_topology_destroy(topology);
    expect_and_free(cores, wanted->cores);
    expect_and_free(nodes, wanted->nodes);
}

int main(void) {
    struct CMUnitTest tests[GL_COUNT(placements)];
    for (size_t i = 0; i < GL_COUNT(placements); i++)
        tests[i] = (struct CMUnitTest){placements[i].name, is_placed,
                                       .initial_state = (void *)&placements[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
