#include "launch/job/expert_file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"

enum { FORMAT = 1, SAVE_SECONDS = 10 };
/* Sums of such counts stay far within 63 bits. */
static const double MOST_LOAD = 0x1p60;

struct gl_expert_saver {
    const gl_expert_loads *loads;
    char *path;
    uint64_t *before;
    sem_t stop;
    pthread_t thread;
};

static gl_status read_counts(const json_t *file, const gl_expert_loads *shape, uint64_t *counts,
                             gl_error *err) {
    const json_t *format = gl_json_field(file, "format"), *layers = gl_json_field(file, "loads");
    if (!json_is_array(layers))
        return gl_fail(err, GL_INVALID_ARGUMENT, "it has no list named 'loads'");
    if (format && json_number_value(format) != FORMAT)
        return gl_fail(err, GL_INVALID_ARGUMENT, "its 'format' is not %d", FORMAT);
    if (json_array_size(layers) != shape->layers)
        return gl_fail(err, GL_INVALID_ARGUMENT, "it has %zu layers, but the model has %u",
                       json_array_size(layers), shape->layers);
    for (size_t i = 0; i < shape->layers; i++) {
        const json_t *layer = json_array_get(layers, i);
        if (json_array_size(layer) != shape->experts)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "loads[%zu] has %zu experts, but the model has %u", i,
                           json_array_size(layer), shape->experts);
        for (size_t j = 0; j < shape->experts; j++) {
            const json_t *number = json_array_get(layer, j);
            double load = json_is_number(number) ? json_number_value(number) : -1;
            if (!(load >= 0 && load <= MOST_LOAD && load == (double)(uint64_t)load))
                return gl_fail(err, GL_INVALID_ARGUMENT, "loads[%zu][%zu] is not a count", i, j);
            *counts++ = (uint64_t)load;
        }
    }
    return GL_OK;
}

static gl_status read_file(const char *path, const gl_expert_loads *shape, uint64_t *counts,
                           gl_error *err) {
    if (shape->experts == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the model has no experts");
    json_t *file;
    GL_TRY(gl_json_load(path, &file, err));
    gl_status status = read_counts(file, shape, counts, err);
    json_decref(file);
    return status == GL_OK ? GL_OK : gl_fail_within(err, "%s", path);
}

gl_status gl_read_expert_loads(const char *path, gl_expert_loads *loads, gl_error *err) {
    if (read_file(path, loads, loads->given, err) != GL_OK)
        return gl_fail_within(err, "--expert-loads");
    return GL_OK;
}

static json_t *to_json(const gl_expert_saver *saver) {
    const gl_expert_loads *loads = saver->loads;
    json_t *layers = json_array();
    for (size_t i = 0, at = 0; i < loads->layers; i++) {
        json_t *layer = json_array();
        for (size_t j = 0; j < loads->experts; j++, at++) {
            uint64_t load = saver->before[at] + loads->counted[at];
            json_array_append_new(layer, json_integer((json_int_t)load));
        }
        json_array_append_new(layers, layer);
    }
    return json_pack("{s:i, s:o}", "format", FORMAT, "loads", layers);
}

/* The new file takes the old one's place only once it is whole. Only its owner may read it, since
 * routing tells something of the text. */
static gl_status save(const gl_expert_saver *saver, gl_error *err) {
    json_t *file = to_json(saver);
    char *text = json_dumps(file, 0), *draft = gl_format("%s.XXXXXX", saver->path);
    int descriptor = mkostemp(draft, O_CLOEXEC);
    bool saved = descriptor >= 0 && dprintf(descriptor, "%s\n", text) > 0 &&
                 fsync(descriptor) == 0 && rename(draft, saver->path) == 0;
    if (!saved)
        gl_fail(err, GL_FAILED_PRECONDITION, "--save-expert-loads: cannot write %s: %s",
                saver->path, strerror(errno));
    if (descriptor >= 0) {
        close(descriptor);
        if (!saved)
            unlink(draft);
    }
    free(draft);
    free(text);
    json_decref(file);
    return saved ? GL_OK : err->status;
}

static void *keep_saving(void *context) {
    gl_expert_saver *saver = context;
    for (bool failing = false;;) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_sec += SAVE_SECONDS;
        if (sem_clockwait(&saver->stop, CLOCK_MONOTONIC, &until) == 0)
            return NULL;
        gl_error err;
        bool failed = save(saver, &err) != GL_OK;
        if (failed && !failing)
            gl_log("%s", err.message);
        failing = failed;
    }
}

static gl_status begin_saving(gl_expert_saver *saver, gl_error *err) {
    /* An empty file, such as mktemp leaves, has nothing to lose. */
    struct stat file;
    bool empty = stat(saver->path, &file) == 0 && S_ISREG(file.st_mode) && file.st_size == 0;
    gl_status status = empty && saver->loads->experts > 0
                           ? GL_OK
                           : read_file(saver->path, saver->loads, saver->before, err);
    if (status != GL_OK && status != GL_NOT_FOUND)
        return gl_fail_within(err, "--save-expert-loads");
    GL_TRY(save(saver, err));
    int code = pthread_create(&saver->thread, NULL, keep_saving, saver);
    if (code != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot start a thread: %s", strerror(code));
    return GL_OK;
}

static void free_saver(gl_expert_saver *saver) {
    sem_destroy(&saver->stop);
    free(saver->before);
    free(saver->path);
    free(saver);
}

gl_status gl_expert_saver_start(const char *path, const gl_expert_loads *loads,
                                gl_expert_saver **out, gl_error *err) {
    gl_expert_saver *saver = gl_alloc(1, sizeof *saver);
    char *target = realpath(path, NULL); /* a link stays one */
    saver->loads = loads;
    saver->path = target ? target : gl_format("%s", path);
    saver->before = gl_alloc((size_t)loads->layers * loads->experts, sizeof *saver->before);
    sem_init(&saver->stop, 0, 0);
    gl_status status = begin_saving(saver, err);
    *out = status == GL_OK ? saver : NULL;
    if (status != GL_OK)
        free_saver(saver);
    return status;
}

gl_status gl_expert_saver_stop(gl_expert_saver *saver, gl_error *err) {
    if (!saver)
        return GL_OK;
    sem_post(&saver->stop);
    pthread_join(saver->thread, NULL);
    gl_status status = save(saver, err);
    free_saver(saver);
    return status;
}
