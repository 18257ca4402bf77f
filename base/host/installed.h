/* installed.h: finds Gramline's other files from where the program is, under any prefix. */
#ifndef GL_BASE_HOST_INSTALLED_H
#define GL_BASE_HOST_INSTALLED_H

/* Where an installation has them, from the program's folder. launch/package/ puts them there. */
#define GL_INSTALLED_MODULES "../lib/gramline/"
#define GL_INSTALLED_DATA "../share/gramline/"

/* The absolute path of a file given from the program's folder, or NULL if there is no such file.
 * The caller frees it. */
char *gl_find_from_program(const char *relative);

#endif
