/* status.h: the one error model. A call returns a status and, on failure, fills a message. */
#ifndef GL_BASE_STATUS_H
#define GL_BASE_STATUS_H

/* The values are gRPC's, so a status crosses the wire unchanged. */
typedef enum {
    GL_OK = 0,
    GL_CANCELLED = 1,
    GL_INVALID_ARGUMENT = 3,
    GL_DEADLINE_EXCEEDED = 4,
    GL_NOT_FOUND = 5,
    GL_RESOURCE_EXHAUSTED = 8,
    GL_FAILED_PRECONDITION = 9,
    GL_UNIMPLEMENTED = 12,
    GL_INTERNAL = 13,
    GL_UNAVAILABLE = 14,
    GL_DATA_LOSS = 15,
    GL_UNAUTHENTICATED = 16,
} gl_status;

typedef struct {
    gl_status status;
    char message[512]; /* cut at a character boundary when too long */
} gl_error;

/* Fills `err` and returns `status`. */
gl_status gl_fail(gl_error *err, gl_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Puts "context: " before the message of a failure, and returns its status. */
gl_status gl_fail_within(gl_error *err, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* gRPC's name for any of its codes, such as "INVALID_ARGUMENT". */
const char *gl_status_name(int status);
/* The status with that name. A name that is none of gRPC's gives GL_INTERNAL. */
gl_status gl_status_named(const char *name);

#define GL_TRY(call)                                                                               \
    do {                                                                                           \
        gl_status tried_ = (call);                                                                 \
        if (tried_ != GL_OK)                                                                       \
            return tried_;                                                                         \
    } while (0)

#endif
