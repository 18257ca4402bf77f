#include "base/host/numa.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"

typedef struct {
    unsigned number;
    hwloc_cpuset_t cores;
    uint32_t first, count; /* its cores' places, when all cores are counted node by node */
} numa_node;

/* Gives each core to one node. Memory without cores of its own, such as CXL's, claims those of its
 * neighbours, but hwloc lists it after them. */
static numa_node *divide_cores(hwloc_topology_t topology, hwloc_const_cpuset_t cores,
                               uint32_t *count) {
    *count = (uint32_t)hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE);
    numa_node *nodes = gl_alloc(*count, sizeof *nodes);
    for (uint32_t i = 0, first = 0; i < *count; first += nodes[i++].count) {
        hwloc_obj_t object = hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, i);
        hwloc_cpuset_t own = hwloc_bitmap_dup(cores);
        hwloc_bitmap_and(own, own, object->cpuset);
        for (uint32_t earlier = 0; earlier < i; earlier++)
            hwloc_bitmap_andnot(own, own, nodes[earlier].cores);
        nodes[i] = (numa_node){object->os_index, own, first, (uint32_t)hwloc_bitmap_weight(own)};
    }
    return nodes;
}

static bool overlaps(const numa_node *node, uint32_t first, uint32_t end) {
    return GL_MAX(node->first, first) < GL_MIN(node->first + node->count, end);
}

/* Workers keep step, so each gets an equal run of the cores, and the nodes that its run touches. A
 * lone worker that fits on a node stays on the one where Linux has put it, so that separate servers
 * do not all choose the first. No worker gets fewer cores than it has threads. */
void gl_numa_choose(hwloc_topology_t topology, gl_numa_worker worker, hwloc_const_cpuset_t current,
                    hwloc_cpuset_t cores, hwloc_nodeset_t nodes) {
    uint32_t count = 0, total = (uint32_t)hwloc_bitmap_weight(cores), room = 0;
    numa_node *all = divide_cores(topology, cores, &count);
    uint32_t first = GL_MIN(GL_CEIL_DIV(worker.rank * total, worker.sharers), total - 1);
    uint32_t end = first + GL_MAX(total / worker.sharers, 1);
    for (uint32_t i = 0; i < count && worker.sharers == 1; i++)
        if (hwloc_bitmap_intersects(all[i].cores, current)) {
            first = all[i].first;
            end = first + all[i].count;
        }
    for (uint32_t i = 0; i < count; i++)
        room += overlaps(&all[i], first, end) ? all[i].count : 0;
    /* A control group may allow cores without their node's memory, and those must not be lost. */
    bool narrow = room >= worker.threads && all[count - 1].first + all[count - 1].count == total;
    for (uint32_t i = 0; i < count; i++) {
        if (overlaps(&all[i], narrow ? first : 0, narrow ? end : total))
            hwloc_bitmap_set(nodes, all[i].number);
        else
            hwloc_bitmap_andnot(cores, cores, all[i].cores);
        hwloc_bitmap_free(all[i].cores);
    }
    free(all);
}

/* hwloc fails with EINVAL on a policy that it has no name for, such as `numactl --balancing`'s. */
static bool has_memory_policy(hwloc_topology_t topology) {
    hwloc_membind_policy_t policy = HWLOC_MEMBIND_FIRSTTOUCH;
    hwloc_nodeset_t nodes = hwloc_bitmap_alloc();
    int flags = HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET;
    bool unnamed = hwloc_get_membind(topology, nodes, &policy, flags) != 0 && errno == EINVAL;
    hwloc_bitmap_free(nodes);
    return unnamed || policy != HWLOC_MEMBIND_FIRSTTOUCH;
}

/* Any thread may read any weight, so a worker on several nodes interleaves its pages over them.
 * Without HWLOC_MEMBIND_STRICT, binding to one node is only a preference. */
static void bind_to(hwloc_topology_t topology, hwloc_cpuset_t cores, hwloc_nodeset_t nodes) {
    char names[128];
    hwloc_bitmap_list_snprintf(names, sizeof names, nodes);
    bool spans = hwloc_bitmap_weight(nodes) > 1;
    if (hwloc_set_cpubind(topology, cores, HWLOC_CPUBIND_PROCESS) != 0)
        gl_log("cannot keep threads on NUMA node %s: %s", names, strerror(errno));
    else if (hwloc_set_membind(topology, nodes,
                               spans ? HWLOC_MEMBIND_INTERLEAVE : HWLOC_MEMBIND_BIND,
                               HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) != 0)
        gl_log("running on NUMA node %s, but memory cannot be bound: %s", names, strerror(errno));
    else if (spans)
        gl_log("running on NUMA nodes %s, with memory interleaved; a worker for each node would "
               "keep it local",
               names);
    else
        gl_log("running on NUMA node %s, and preferring its memory", names);
}

static void choose_and_bind(hwloc_topology_t topology, gl_numa_worker worker) {
    hwloc_bitmap_t cores = hwloc_bitmap_alloc(), current = hwloc_bitmap_alloc();
    hwloc_bitmap_t nodes = hwloc_bitmap_alloc();
    if (has_memory_policy(topology)) {
        gl_log("keeping the NUMA policy that this process was started with");
    } else if (hwloc_get_cpubind(topology, cores, HWLOC_CPUBIND_THREAD) != 0) {
        gl_log("cannot tell which NUMA nodes this process may use: %s", strerror(errno));
    } else {
        hwloc_get_last_cpu_location(topology, current, HWLOC_CPUBIND_THREAD);
        gl_numa_choose(topology, worker, current, cores, nodes);
        bind_to(topology, cores, nodes);
    }
    hwloc_bitmap_free(nodes);
    hwloc_bitmap_free(current);
    hwloc_bitmap_free(cores);
}

void gl_numa_bind(gl_numa_worker worker) {
    hwloc_topology_t topology = NULL;
    if (hwloc_topology_init(&topology) != 0)
        return;
    /* Otherwise hwloc visits every core, those of other jobs too, to ask what it is. */
    hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    if (hwloc_topology_load(topology) != 0)
        gl_log("cannot find this host's NUMA nodes: %s", strerror(errno));
    else if (hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE) > 1)
        choose_and_bind(topology, worker);
    hwloc_topology_destroy(topology);
}
