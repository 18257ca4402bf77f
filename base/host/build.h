/* build.h: which build of Gramline this process runs. */
#ifndef GL_BASE_HOST_BUILD_H
#define GL_BASE_HOST_BUILD_H

typedef struct {
    char text[96]; /* the version, and the linker's hash of the file if it left one */
} gl_build_id;

/* Gives the id of the loaded library whose path contains `library`, or for NULL the program's. */
gl_build_id gl_find_build_id(const char *library);

#endif
