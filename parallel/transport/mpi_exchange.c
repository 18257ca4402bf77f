#include "parallel/transport/mpi_exchange.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "parallel/transport/mpi_internal.h"

static const double SPIN_SECONDS = 50e-6;

struct gl_exchange {
    gl_job *job;
    gl_traffic traffic;
    double spin_seconds;
    size_t count, capacity;
    MPI_Request *requests;
    uint32_t *peers;
};

gl_exchange *gl_exchange_create(gl_job *job, gl_traffic traffic) {
    return gl_duplicate(&(gl_exchange){.job = job, .traffic = traffic}, 1, sizeof(gl_exchange));
}

void gl_exchange_destroy(gl_exchange *exchange) {
    if (!exchange)
        return;
    free(exchange->requests);
    free(exchange->peers);
    free(exchange);
}

void gl_exchange_set_spin(gl_exchange *exchange, double seconds) {
    exchange->spin_seconds = seconds;
}

/* Here `part.bytes` counts items of `type`. */
static gl_status add_message(gl_exchange *exchange, gl_transfer part, MPI_Datatype type,
                             gl_error *err) {
    if (exchange->count == exchange->capacity) {
        exchange->capacity = 2 * exchange->capacity + 16;
        exchange->requests = gl_resize(exchange->requests, exchange->capacity, sizeof(MPI_Request));
        exchange->peers = gl_resize(exchange->peers, exchange->capacity, sizeof *exchange->peers);
    }
    const struct gl_mpi_peers *peers = gl_job_peers(exchange->job);
    MPI_Comm comm = exchange->traffic == GL_TRAFFIC_TABLE_ROWS ? peers->tables : MPI_COMM_WORLD;
    MPI_Request *request = &exchange->requests[exchange->count];
    int rank = peers->first_worker + (int)part.peer, tag = (int)exchange->traffic;
    if (part.send)
        GL_TRY_MPI(MPI_Isend, part.data, (int)part.bytes, type, rank, tag, comm, request);
    else
        GL_TRY_MPI(MPI_Irecv, part.data, (int)part.bytes, type, rank, tag, comm, request);
    exchange->peers[exchange->count++] = part.peer;
    return GL_OK;
}

gl_status gl_exchange_add(gl_exchange *exchange, gl_transfer transfer, gl_error *err) {
    for (size_t done = 0; done < transfer.bytes; done += INT_MAX) {
        gl_transfer part = {transfer.peer, transfer.send, (char *)transfer.data + done,
                            GL_MIN(transfer.bytes - done, (size_t)INT_MAX)};
        GL_TRY(add_message(exchange, part, MPI_BYTE, err));
    }
    return GL_OK;
}

gl_status gl_exchange_add_rows(gl_exchange *exchange, gl_transfer row, uint32_t rows, size_t stride,
                               gl_error *err) {
    if (rows == 1 || row.bytes == 0 || row.bytes > INT_MAX) {
        for (uint32_t i = 0; i < rows; i++, row.data = (char *)row.data + stride)
            GL_TRY(gl_exchange_add(exchange, row, err));
        return GL_OK;
    }
    MPI_Datatype type;
    GL_TRY_MPI(MPI_Type_create_hvector, (int)rows, (int)row.bytes, (MPI_Aint)stride, MPI_BYTE,
               &type);
    gl_status status = gl_mpi_check(MPI_Type_commit(&type), "MPI_Type_commit", err);
    if (status == GL_OK)
        status = add_message(exchange, (gl_transfer){row.peer, row.send, row.data, 1}, type, err);
    MPI_Type_free(&type); /* the request keeps it for as long as it needs it */
    return status;
}

gl_status gl_exchange_test(gl_exchange *exchange, bool *done, gl_error *err) {
    int finished = 1;
    if (exchange->count > 0)
        GL_TRY_MPI(MPI_Testall, (int)exchange->count, exchange->requests, &finished,
                   MPI_STATUSES_IGNORE);
    if (finished)
        exchange->count = 0;
    *done = finished;
    return GL_OK;
}

static gl_status name_awaited(gl_exchange *exchange, gl_error *err) {
    char names[256] = "";
    size_t used = 0;
    uint32_t last = UINT32_MAX;
    for (size_t i = 0; i < exchange->count && used < sizeof names; i++) {
        int finished = 0;
        MPI_Request_get_status(exchange->requests[i], &finished, MPI_STATUS_IGNORE);
        if (finished || exchange->peers[i] == last)
            continue;
        last = exchange->peers[i];
        used += (size_t)snprintf(names + used, sizeof names - used, "%s%u", used ? ", " : "", last);
    }
    return used ? gl_fail_within(err, "waiting for worker %s", names) : err->status;
}

gl_status gl_exchange_wait(gl_exchange *exchange, double timeout_seconds, gl_error *err) {
    for (double start = gl_seconds();;) {
        bool done = false;
        if (gl_exchange_test(exchange, &done, err) != GL_OK)
            break;
        if (done)
            return GL_OK;
        double waited = gl_seconds() - start;
        if (waited > timeout_seconds) {
            gl_fail(err, GL_DEADLINE_EXCEEDED, "no answer in %g s", timeout_seconds);
            break;
        }
        if (waited > GL_MAX(SPIN_SECONDS, exchange->spin_seconds))
            gl_sleep(gl_poll_pause(waited));
    }
    return name_awaited(exchange, err);
}
