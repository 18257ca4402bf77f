/* json.h: JSON files, and the typed fields of their objects. */
#ifndef GL_BASE_JSON_H
#define GL_BASE_JSON_H
#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

/* Reads a file that holds one object, in JSON as Python writes it: NaN and the infinities arrive as
 * strings. A missing file is GL_NOT_FOUND. Release with json_decref. */
gl_status gl_json_load(const char *path, json_t **out, gl_error *err);
/* NULL where the field is absent or null, or `object` is no object. */
json_t *gl_json_field(const json_t *object, const char *key);

/* These fail, naming the key, unless the field is there and within [low, high]. */
gl_status gl_json_count(const json_t *object, const char *key, uint32_t low, uint32_t high,
                        uint32_t *out, gl_error *err);
gl_status gl_json_number(const json_t *object, const char *key, double low, double high,
                         double *out, gl_error *err);

/* These leave *out alone where the field is absent. */
gl_status gl_json_optional_number(const json_t *object, const char *key, double low, double high,
                                  double *out, gl_error *err);
gl_status gl_json_optional_flag(const json_t *object, const char *key, bool *out, gl_error *err);

#endif
