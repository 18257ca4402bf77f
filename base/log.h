/* log.h: lines on standard error. */
#ifndef GL_BASE_LOG_H
#define GL_BASE_LOG_H

typedef enum { GL_LOG_TEXT, GL_LOG_JSON } gl_log_format;

/* Call these two before starting threads. The name is this process's, such as "worker 3". */
void gl_log_set_name(const char *name);
void gl_log_set_format(gl_log_format format);
/* Writes one whole line. Control characters become '?', or escapes in JSON, so foreign text cannot
 * forge a line. It allocates nothing. */
void gl_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
