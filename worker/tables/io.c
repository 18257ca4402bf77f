#include "worker/tables/io.h"

#include <errno.h>
#include <liburing.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

enum { BUFFER_BYTES = 4 << 20, THREADS = 32, THREAD_STACK_BYTES = 256 << 10 };

/* A buffer, and the read that it is for. */
typedef struct {
    char *buffer;
    gl_io_read read;
    size_t number;  /* in the job */
    ssize_t result; /* bytes, or minus errno */
} slot;

/* First in, first out. */
typedef struct {
    slot *items[GL_IO_MOST_DEPTH];
    uint32_t first, count;
} slot_queue;

struct gl_table_io {
    char *buffers;
    slot slots[GL_IO_MOST_DEPTH];
    uint32_t depth;
    slot_queue idle;

    bool has_ring;
    struct io_uring ring;
    int broken; /* the errno with which the ring failed, reads perhaps still in flight */

    pthread_t threads[THREADS];
    uint32_t thread_count;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_results;
    slot_queue waiting, finished;
    bool stopping;
};

static void push(slot_queue *queue, slot *item) {
    queue->items[(queue->first + queue->count++) % GL_IO_MOST_DEPTH] = item;
}

static slot *pop(slot_queue *queue) {
    queue->count--;
    return queue->items[queue->first++ % GL_IO_MOST_DEPTH];
}

static void read_now(slot *item) {
    do
        item->result =
            pread(item->read.descriptor, item->buffer, item->read.bytes, (off_t)item->read.offset);
    while (item->result < 0 && errno == EINTR);
    if (item->result < 0)
        item->result = -errno;
}

static void *run_thread(void *opaque) {
    gl_table_io *io = opaque;
    pthread_mutex_lock(&io->lock);
    while (!io->stopping) {
        if (io->waiting.count == 0) {
            pthread_cond_wait(&io->has_work, &io->lock);
            continue;
        }
        slot *item = pop(&io->waiting);
        pthread_mutex_unlock(&io->lock);
        read_now(item);
        pthread_mutex_lock(&io->lock);
        push(&io->finished, item);
        pthread_cond_signal(&io->has_results);
    }
    pthread_mutex_unlock(&io->lock);
    return NULL;
}

static gl_status start_threads(gl_table_io *io, gl_error *err) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
    int code = 0;
    while (code == 0 && io->thread_count < THREADS) {
        code = pthread_create(&io->threads[io->thread_count], &attributes, run_thread, io);
        io->thread_count += code == 0;
    }
    pthread_attr_destroy(&attributes);
    if (io->thread_count == 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot start a thread: %s", strerror(code));
    return GL_OK;
}

/* Returns whether io_uring can be used. Containers often forbid it, and kernels before 5.6 have no
 * plain read. */
static bool open_ring(gl_table_io *io) {
    if (io_uring_queue_init(GL_IO_MOST_DEPTH, &io->ring, IORING_SETUP_COOP_TASKRUN) != 0 &&
        io_uring_queue_init(GL_IO_MOST_DEPTH, &io->ring, 0) != 0)
        return false;
    struct io_uring_probe *probe = io_uring_get_probe_ring(&io->ring);
    bool usable = probe && io_uring_opcode_supported(probe, IORING_OP_READ);
    io_uring_free_probe(probe);
    if (!usable)
        io_uring_queue_exit(&io->ring);
    return usable;
}

gl_status gl_table_io_create(size_t most_bytes, gl_table_io **out, gl_error *err) {
    gl_table_io *io = *out = gl_alloc(1, sizeof *io);
    pthread_mutex_init(&io->lock, NULL);
    pthread_cond_init(&io->has_work, NULL);
    pthread_cond_init(&io->has_results, NULL);
    const char *wanted = getenv("GRAMLINE_DISK_IO");
    bool only_threads = wanted && *wanted;
    if (only_threads && strcmp(wanted, "threads") != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "GRAMLINE_DISK_IO is \"%s\", but must be threads or unset", wanted);
    size_t stride = GL_ROUND_UP(most_bytes, GL_IO_ALIGNMENT);
    io->depth = (uint32_t)GL_MIN(GL_CEIL_DIV(BUFFER_BYTES, stride), GL_IO_MOST_DEPTH);
    io->buffers = aligned_alloc(GL_IO_ALIGNMENT, io->depth * stride);
    if (!io->buffers)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "no memory is left for reading table rows");
    for (uint32_t i = 0; i < io->depth; i++) {
        io->slots[i].buffer = io->buffers + i * stride;
        push(&io->idle, &io->slots[i]);
    }
    io->has_ring = !only_threads && open_ring(io);
    return io->has_ring ? GL_OK : start_threads(io, err);
}

const char *gl_table_io_method(const gl_table_io *io) {
    return io->has_ring ? "io_uring" : "threads";
}

/* Each of these two starts the reads of `batch`, waits, and fills it with reads that have ended. */
static void submit_to_ring(gl_table_io *io, slot_queue *batch) {
    while (batch->count > 0) {
        slot *item = pop(batch);
        struct io_uring_sqe *entry = io_uring_get_sqe(&io->ring);
        io_uring_prep_read(entry, item->read.descriptor, item->buffer, item->read.bytes,
                           item->read.offset);
        io_uring_sqe_set_data(entry, item);
    }
    int result = io_uring_submit_and_wait(&io->ring, 1);
    if (result < 0 && result != -EINTR && result != -EAGAIN && result != -EBUSY)
        io->broken = -result;
    struct io_uring_cqe *ended[GL_IO_MOST_DEPTH];
    unsigned count = io_uring_peek_batch_cqe(&io->ring, ended, GL_COUNT(ended));
    for (unsigned i = 0; i < count; i++) {
        slot *item = io_uring_cqe_get_data(ended[i]);
        item->result = ended[i]->res;
        push(batch, item);
    }
    io_uring_cq_advance(&io->ring, count);
}

static void submit_to_threads(gl_table_io *io, slot_queue *batch) {
    pthread_mutex_lock(&io->lock);
    while (batch->count > 0) {
        push(&io->waiting, pop(batch));
        pthread_cond_signal(&io->has_work);
    }
    while (io->finished.count == 0)
        pthread_cond_wait(&io->has_results, &io->lock);
    while (io->finished.count > 0)
        push(batch, pop(&io->finished));
    pthread_mutex_unlock(&io->lock);
}

static gl_status finish_read(gl_io_job *job, slot *item, gl_error *err) {
    /* A ring may give up on a read, or cut it short, where a plain call would not. */
    if (item->result < (ssize_t)item->read.needed)
        read_now(item);
    if (item->result >= (ssize_t)item->read.needed) {
        job->take(job->context, item->number, item->buffer);
        return GL_OK;
    }
    job->failed = item->number;
    return gl_fail(err, GL_DATA_LOSS, "%s",
                   item->result < 0 ? strerror((int)-item->result) : "the file ends too soon");
}

gl_status gl_table_io_run(gl_table_io *io, gl_io_job *job, gl_error *err) {
    gl_status status = GL_OK;
    slot_queue batch = {0};
    job->started = job->failed = 0;
    while (!io->broken) {
        while (status == GL_OK && job->started < job->count && io->idle.count > 0 &&
               !(job->yield && atomic_load_explicit(job->yield, memory_order_relaxed))) {
            slot *item = pop(&io->idle);
            item->number = job->started++;
            item->read = job->reads[item->number];
            push(&batch, item);
        }
        if (io->idle.count == io->depth)
            return status;
        (io->has_ring ? submit_to_ring : submit_to_threads)(io, &batch);
        while (batch.count > 0) {
            slot *item = pop(&batch);
            if (status == GL_OK)
                status = finish_read(job, item, err);
            push(&io->idle, item);
        }
    }
    return gl_fail(err, GL_INTERNAL, "io_uring failed: %s", strerror(io->broken));
}

void gl_table_io_destroy(gl_table_io *io) {
    if (!io)
        return;
    pthread_mutex_lock(&io->lock);
    io->stopping = true;
    pthread_cond_broadcast(&io->has_work);
    pthread_mutex_unlock(&io->lock);
    for (uint32_t i = 0; i < io->thread_count; i++)
        pthread_join(io->threads[i], NULL);
    if (io->has_ring)
        io_uring_queue_exit(&io->ring);
    pthread_cond_destroy(&io->has_work);
    pthread_cond_destroy(&io->has_results);
    pthread_mutex_destroy(&io->lock);
    if (!io->broken) /* or else the kernel may yet write to them */
        free(io->buffers);
    free(io);
}
