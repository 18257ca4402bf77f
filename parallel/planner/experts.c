#include "parallel/planner/experts.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "base/memory.h"
#include "parallel/grid.h"

typedef struct {
    uint32_t id, copies;
    double load; /* of one copy */
} expert;

typedef struct {
    uint32_t held, most;
    double load;
} holder;

gl_expert_room gl_room_for_experts(uint32_t experts, uint32_t redundant, uint32_t workers) {
    uint32_t copies = (uint32_t)GL_MIN((uint64_t)experts + redundant, (uint64_t)experts * workers);
    return (gl_expert_room){experts, workers, copies, GL_CEIL_DIV(copies, workers)};
}

static uint32_t first_copy(gl_expert_room room, uint32_t worker) {
    return (uint32_t)gl_part_start(room.copies, room.workers, worker);
}

uint32_t gl_room_of_worker(gl_expert_room room, uint32_t worker) {
    return first_copy(room, worker + 1) - first_copy(room, worker);
}

/* Neighbours in a checkpoint stay together, so that a worker reads long runs of the file. */
static void place_in_order(gl_expert_room room, int32_t *table) {
    for (uint32_t worker = 0; worker < room.workers; worker++)
        for (uint32_t copy = first_copy(room, worker); copy < first_copy(room, worker + 1); copy++)
            table[worker * room.slots + copy - first_copy(room, worker)] =
                (int32_t)(copy % room.experts);
}

/* Each spare copy goes to the expert whose copies are then the busiest. */
static void count_copies(gl_expert_room room, const uint64_t *loads, expert *experts) {
    for (uint32_t id = 0; id < room.experts; id++)
        experts[id] = (expert){id, 1, (double)loads[id]};
    for (uint32_t spare = room.copies - room.experts; spare > 0; spare--) {
        expert *busiest = NULL;
        for (expert *next = experts; next < experts + room.experts; next++)
            if (next->copies < room.workers && (!busiest || next->load > busiest->load))
                busiest = next;
        if (busiest)
            busiest->load = (double)loads[busiest->id] / ++busiest->copies;
    }
}

static int busiest_first(const void *left, const void *right) {
    const expert *a = left, *b = right;
    return a->load != b->load ? (a->load < b->load) - (a->load > b->load)
                              : (a->id > b->id) - (a->id < b->id);
}

/* Gives a copy to the least loaded worker that has room and lacks the expert. There is always one
 * for an expert's first copy; a later one that finds none is left out. */
static void place_copy(gl_expert_room room, const expert *copy, holder *holders, int32_t *table) {
    holder *best = NULL;
    for (uint32_t worker = 0; worker < room.workers; worker++) {
        holder *next = &holders[worker];
        bool has_it =
            next->held > 0 && table[worker * room.slots + next->held - 1] == (int32_t)copy->id;
        if (next->held < next->most && !has_it && (!best || next->load < best->load))
            best = next;
    }
    if (!best)
        return;
    table[(size_t)(best - holders) * room.slots + best->held++] = (int32_t)copy->id;
    best->load += copy->load;
}

static int lowest_first(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static void place_by_load(gl_expert_room room, const uint64_t *loads, int32_t *table) {
    expert *experts = gl_alloc(room.experts, sizeof *experts);
    holder holders[GL_MAX_STAGE_WORKERS] = {0};
    for (uint32_t worker = 0; worker < room.workers; worker++)
        holders[worker].most = gl_room_of_worker(room, worker);
    count_copies(room, loads, experts);
    qsort(experts, room.experts, sizeof *experts, busiest_first);
    for (const expert *next = experts; next < experts + room.experts; next++)
        for (uint32_t copy = 0; copy < next->copies; copy++)
            place_copy(room, next, holders, table);
    for (size_t worker = 0; worker < room.workers; worker++)
        qsort(table + worker * room.slots, holders[worker].held, sizeof *table, lowest_first);
    free(experts);
}

void gl_place_experts(gl_expert_room room, const uint64_t *loads, int32_t *table) {
    for (size_t i = 0; i < (size_t)room.workers * room.slots; i++)
        table[i] = -1;
    bool counted = false;
    for (uint32_t id = 0; loads && id < room.experts; id++)
        counted |= loads[id] > 0;
    if (counted)
        place_by_load(room, loads, table);
    else
        place_in_order(room, table);
}

double gl_busiest_load(gl_expert_room room, const uint64_t *loads, const int32_t *table) {
    uint32_t *copies = gl_alloc(room.experts, sizeof *copies);
    for (size_t i = 0; i < (size_t)room.workers * room.slots; i++)
        if (table[i] >= 0)
            copies[table[i]]++;
    double busiest = 0;
    for (uint32_t worker = 0; worker < room.workers; worker++, table += room.slots) {
        double load = 0;
        for (uint32_t slot = 0; slot < room.slots && table[slot] >= 0; slot++)
            load += (double)loads[table[slot]] / copies[table[slot]];
        busiest = fmax(busiest, load);
    }
    free(copies);
    return busiest;
}
