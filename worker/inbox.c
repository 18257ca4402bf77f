#include "worker/inbox.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"

/* The messages form one list, which each reader walks at its own pace. The last to pass an entry
 * frees it. */
typedef struct inbox_entry {
    struct inbox_entry *next;
    gl_to_worker *message;
    uint32_t holders; /* the readers that have not passed it */
} inbox_entry;

struct gl_inbox {
    gl_control *control;
    bool threaded;
    pthread_t thread;
    int socket, stop_fd; /* `alarm` wakes the thread to end it */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    inbox_entry *newest;
    inbox_entry *read[GL_READER_COUNT]; /* each reader's latest; at first an empty entry */
    bool shut;
    gl_error closed;
};

/* Waits for a change, and returns whether `deadline` is still ahead. */
static bool await_change(gl_inbox *inbox, double deadline) {
    if (isinf(deadline))
        return pthread_cond_wait(&inbox->changed, &inbox->lock) == 0;
    struct timespec until = {(time_t)deadline, (long)((deadline - floor(deadline)) * 1e9)};
    return pthread_cond_clockwait(&inbox->changed, &inbox->lock, CLOCK_MONOTONIC, &until) == 0;
}

static void deliver(gl_inbox *inbox, gl_to_worker *message) {
    inbox_entry *added = gl_alloc(1, sizeof *added);
    added->message = message;
    pthread_mutex_lock(&inbox->lock);
    added->holders = inbox->read[GL_READER_TABLE] ? 2 : 1;
    inbox->newest->next = added;
    inbox->newest = added;
    pthread_mutex_unlock(&inbox->lock);
    pthread_cond_broadcast(&inbox->changed);
}

static void note_close(gl_inbox *inbox, const gl_error *cause) {
    pthread_mutex_lock(&inbox->lock);
    inbox->closed = *cause;
    pthread_cond_broadcast(&inbox->changed);
    pthread_mutex_unlock(&inbox->lock);
}

static void *read_link(void *opaque) {
    gl_inbox *inbox = opaque;
    struct pollfd waits[] = {{.fd = inbox->socket, .events = POLLIN},
                             {.fd = inbox->stop_fd, .events = POLLIN}};
    while (!waits[1].revents) {
        gl_to_worker *message = NULL;
        gl_error cause;
        if (gl_control_try_receive(inbox->control, &message, &cause) != GL_OK) {
            note_close(inbox, &cause);
            break;
        }
        if (message)
            deliver(inbox, message);
        else
            poll(waits, GL_COUNT(waits), -1);
    }
    return NULL;
}

gl_status gl_inbox_open(gl_control *control, bool threaded, gl_inbox **out, gl_error *err) {
    gl_inbox *inbox = *out = gl_alloc(1, sizeof *inbox);
    inbox->control = control;
    inbox->socket = gl_control_socket(control);
    inbox->newest = inbox->read[GL_READER_STAGE] = gl_alloc(1, sizeof(inbox_entry));
    inbox->newest->holders = 1;
    pthread_mutex_init(&inbox->lock, NULL);
    pthread_cond_init(&inbox->changed, NULL);
    inbox->stop_fd = threaded ? eventfd(0, EFD_CLOEXEC) : -1;
    if (!threaded)
        return GL_OK;
    int code = inbox->stop_fd < 0 ? errno : pthread_create(&inbox->thread, NULL, read_link, inbox);
    inbox->threaded = code == 0;
    if (code != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot start a thread: %s", strerror(code));
    return GL_OK;
}

void gl_inbox_add_table_reader(gl_inbox *inbox) {
    pthread_mutex_lock(&inbox->lock);
    inbox->read[GL_READER_TABLE] = inbox->newest;
    inbox->newest->holders++;
    pthread_mutex_unlock(&inbox->lock);
}

/* Moves a reader on by one entry. */
static void pass_entry(gl_inbox *inbox, gl_reader reader) {
    inbox_entry *passed = inbox->read[reader];
    inbox->read[reader] = passed->next;
    if (--passed->holders == 0) {
        gl_control_free(passed->message);
        free(passed);
    }
}

static gl_status receive_directly(gl_inbox *inbox, double timeout_seconds, const gl_to_worker **out,
                                  gl_error *err) {
    if (inbox->read[GL_READER_STAGE]->next) { /* it has been peeked at */
        pass_entry(inbox, GL_READER_STAGE);
        *out = inbox->newest->message;
        return GL_OK;
    }
    gl_control_free(inbox->newest->message);
    int timeout_ms = isinf(timeout_seconds) ? -1 : (int)ceil(timeout_seconds * 1000);
    gl_status status = gl_control_receive(inbox->control, timeout_ms, &inbox->newest->message, err);
    *out = inbox->newest->message;
    return status;
}

static gl_status await_message(gl_inbox *inbox, gl_reader reader, double timeout_seconds,
                               bool peeks, const gl_to_worker **out, gl_error *err) {
    *out = NULL;
    gl_status status = GL_OK;
    double deadline = gl_seconds() + timeout_seconds;
    pthread_mutex_lock(&inbox->lock);
    while (!inbox->read[reader]->next && !inbox->shut && inbox->closed.status == GL_OK &&
           await_change(inbox, deadline))
        continue;
    if (inbox->shut) {
        status = gl_fail(err, GL_CANCELLED, "the worker is ending");
    } else if (inbox->read[reader]->next) {
        *out = inbox->read[reader]->next->message;
        if (!peeks)
            pass_entry(inbox, reader);
    } else if (inbox->closed.status != GL_OK) {
        *err = inbox->closed;
        status = err->status;
    }
    pthread_mutex_unlock(&inbox->lock);
    return status;
}

gl_status gl_inbox_next(gl_inbox *inbox, gl_reader reader, double timeout_seconds,
                        const gl_to_worker **out, gl_error *err) {
    return inbox->threaded ? await_message(inbox, reader, timeout_seconds, false, out, err)
                           : receive_directly(inbox, timeout_seconds, out, err);
}

gl_status gl_inbox_peek(gl_inbox *inbox, const gl_to_worker **out, gl_error *err) {
    if (!inbox->threaded && !inbox->read[GL_READER_STAGE]->next) {
        gl_to_worker *message = NULL;
        GL_TRY(gl_control_receive(inbox->control, -1, &message, err));
        deliver(inbox, message);
    }
    return await_message(inbox, GL_READER_STAGE, INFINITY, true, out, err);
}

void gl_inbox_shut(gl_inbox *inbox) {
    pthread_mutex_lock(&inbox->lock);
    inbox->shut = true;
    pthread_cond_broadcast(&inbox->changed);
    pthread_mutex_unlock(&inbox->lock);
}

bool gl_inbox_is_shut(gl_inbox *inbox) {
    pthread_mutex_lock(&inbox->lock);
    bool shut = inbox->shut;
    pthread_mutex_unlock(&inbox->lock);
    return shut;
}

void gl_inbox_close(gl_inbox *inbox) {
    if (!inbox)
        return;
    gl_inbox_shut(inbox);
    if (inbox->threaded) {
        eventfd_write(inbox->stop_fd, 1);
        pthread_join(inbox->thread, NULL);
    }
    if (inbox->stop_fd >= 0)
        close(inbox->stop_fd);
    for (gl_reader reader = 0; reader < GL_READER_COUNT; reader++)
        while (inbox->read[reader])
            pass_entry(inbox, reader);
    pthread_cond_destroy(&inbox->changed);
    pthread_mutex_destroy(&inbox->lock);
    free(inbox);
}
