#include "coordinator/cluster/expert_loads.h"

#include <stdlib.h>

#include "base/memory.h"

gl_expert_loads gl_expert_loads_create(uint32_t layers, uint32_t experts) {
    size_t count = (size_t)layers * experts;
    return (gl_expert_loads){layers, experts, gl_alloc(count, sizeof(uint64_t)),
                             gl_alloc(count, sizeof(_Atomic uint64_t))};
}

void gl_expert_loads_free(gl_expert_loads *loads) {
    free(loads->given);
    free((void *)loads->counted);
    *loads = (gl_expert_loads){0};
}

void gl_expert_loads_add(gl_expert_loads *loads, uint32_t first_layer, const uint64_t *counts,
                         size_t count) {
    size_t first = (size_t)first_layer * loads->experts;
    for (size_t i = 0; i < count && first + i < (size_t)loads->layers * loads->experts; i++)
        loads->counted[first + i] += counts[i];
}

int32_t *gl_expert_loads_place(const gl_expert_loads *loads, uint32_t layers, gl_expert_room room) {
    size_t size = (size_t)room.workers * room.slots;
    int32_t *tables = gl_alloc(layers * size, sizeof *tables);
    uint64_t *known = gl_alloc(room.experts, sizeof *known);
    for (size_t layer = 0; layer < layers; layer++) {
        for (size_t i = 0, at = layer * room.experts; loads && i < room.experts; i++, at++)
            known[i] = loads->given[at] + loads->counted[at];
        gl_place_experts(room, known, tables + layer * size);
    }
    free(known);
    return tables;
}

double gl_expert_imbalance(const gl_expert_loads *loads, gl_expert_room room, const int32_t *tables,
                           uint32_t first, uint32_t end) {
    uint64_t *counted = gl_alloc(loads->experts, sizeof *counted);
    double busiest = 0, all = 0;
    for (size_t layer = first; layer < end; layer++) {
        for (size_t i = 0; i < loads->experts; i++) {
            counted[i] = loads->counted[layer * loads->experts + i];
            all += (double)counted[i];
        }
        busiest += gl_busiest_load(room, counted, tables + layer * room.workers * room.slots);
    }
    free(counted);
    return all > 0 ? busiest * room.workers / all : 1;
}
