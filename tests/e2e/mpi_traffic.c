/* mpi_traffic.c: preloaded into workers, it notes each message of the expert exchange as MPI gets
 * it. The file MPI_TRAFFIC_FILE gets lines of JSON like those of the emulated GPU. */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "parallel/transport/mpi_exchange.h"

// NOLINTNEXTLINE(readability-identifier-naming): the name is MPI's
int MPI_Isend(const void *buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm,
              MPI_Request *request) {
    static int file = -1;
    if (tag == GL_TRAFFIC_LANES) {
        const char *path = getenv("MPI_TRAFFIC_FILE");
        int rank = 0, size = 0;
        PMPI_Comm_rank(comm, &rank);
        PMPI_Type_size(datatype, &size);
        if (file < 0 && path)
            file = open(path, O_WRONLY | O_APPEND | O_CREAT, 0600);
        dprintf(file, "{\"from\": %d, \"to\": %d, \"bytes\": %d}\n", rank, dest, count * size);
    }
    return PMPI_Isend(buf, count, datatype, dest, tag, comm, request);
}
