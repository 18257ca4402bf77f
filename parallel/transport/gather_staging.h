/* gather_staging.h: the memory that a GPU's all-gathers take, which a plan counts too. */
#ifndef GL_PARALLEL_TRANSPORT_GATHER_STAGING_H
#define GL_PARALLEL_TRANSPORT_GATHER_STAGING_H

/* MAIN and EXPERTS may both be gathering, so each has its own staging. Peer stores use two buffers
 * in turn, and NCCL's send and receive only one. */
enum {
    GL_GATHER_STREAMS = 2,
    GL_GATHER_STAGING_BYTES = 8 << 20,
    GL_GATHER_MOST_BYTES = 2 * GL_GATHER_STREAMS * GL_GATHER_STAGING_BYTES,
};

#endif
