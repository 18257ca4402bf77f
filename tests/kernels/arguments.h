/* arguments.h: what the command lines of the kernel table and the kernel benchmark share. */
#ifndef GL_TESTS_KERNELS_ARGUMENTS_H
#define GL_TESTS_KERNELS_ARGUMENTS_H
#include <fnmatch.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/device.h"

/* Returns GL_DEVICE_AUTO if the name is unknown. */
static inline gl_device_kind device_named(const char *name) {
    return strcmp(name, "cpu") == 0         ? GL_DEVICE_CPU
           : strcmp(name, "cuda") == 0      ? GL_DEVICE_CUDA
           : strcmp(name, "reference") == 0 ? GL_DEVICE_REFERENCE
                                            : GL_DEVICE_AUTO;
}

/* Whether one of the shell patterns, which end with NULL, occurs in `name`, or there are none. */
static inline bool is_selected(const char *name, char *const *patterns) {
    bool selected = !*patterns;
    for (; *patterns && !selected; patterns++) {
        char *anywhere = gl_format("*%s*", *patterns);
        selected = fnmatch(anywhere, name, 0) == 0;
        free(anywhere);
    }
    return selected;
}

#endif
