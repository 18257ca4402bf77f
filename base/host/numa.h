/* numa.h: keeps a worker's threads and memory on as few NUMA nodes as its share of cores needs. */
#ifndef GL_BASE_HOST_NUMA_H
#define GL_BASE_HOST_NUMA_H
#include <hwloc.h>
#include <stdint.h>

typedef struct {
    uint32_t rank, sharers; /* among the workers that may run on the same cores */
    uint32_t threads;
} gl_numa_worker;

/* Binds this process's threads, and the memory of the calling thread and of those that it starts
 * later. A full node spills to the others. It stays within the cores that the process was given,
 * and leaves alone a process that has a memory policy. Where the host has several nodes it logs
 * what it did. A failure costs only speed, so it is logged too. */
void gl_numa_bind(gl_numa_worker worker);

/* The choice alone. It narrows `cores`, which are those that the worker may use, and adds their
 * nodes to `nodes`. `current` is where the worker is running. */
void gl_numa_choose(hwloc_topology_t topology, gl_numa_worker worker, hwloc_const_cpuset_t current,
                    hwloc_cpuset_t cores, hwloc_nodeset_t nodes);

#endif
