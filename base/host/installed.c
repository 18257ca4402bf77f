#include "base/host/installed.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

char *gl_find_from_program(const char *relative) {
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) <= 0)
        return NULL;
    char *path = gl_format("%.*s/%s", (int)(strrchr(program, '/') - program), program, relative);
    char *found = realpath(path, NULL);
    free(path);
    return found;
}
