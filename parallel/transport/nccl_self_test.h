/* nccl_self_test.h: finds how far peer stores work among some GPUs, by trying them. */
#ifndef GL_PARALLEL_TRANSPORT_NCCL_SELF_TEST_H
#define GL_PARALLEL_TRANSPORT_NCCL_SELF_TEST_H
#include "parallel/transport/nccl_all_to_all.h"
#include "parallel/transport/nccl_gather.h"

typedef struct gl_nccl_self_test gl_nccl_self_test;
typedef gl_status gl_test_phase(gl_nccl_self_test *, gl_error *);

/* A call that is stuck may go on using this, so it must stay allocated if the device is abandoned.
 */
struct gl_nccl_self_test {
    const gl_nccl_group *workers; /* with consecutive ranks; they need not be connected */
    gl_nccl_stores *stores;
    gl_nccl_all_to_all *all_to_all;
    gl_nccl_gather *gather; /* opened already, if a lane has several workers */

    gl_store_reach reach;
    gl_error why_no_further;

    /* The rest is the test's own. */
    void *pinned;
    gl_test_phase *phase;
    gl_error outcome;
};

/* The workers call this together, and all get the same `reach`. As far as that goes, it leaves
 * `stores`, `all_to_all` and `gather` ready for use. Stores that fail are no failure of this call,
 * but a call of NCCL that never returns is. */
gl_status gl_nccl_self_test_run(gl_nccl_self_test *, gl_error *);

#endif
