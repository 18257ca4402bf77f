/* unknown_field.h: refuses a field by name, and suggests one only if it surely means the same. */
#ifndef GL_COORDINATOR_API_REQUEST_UNKNOWN_FIELD_H
#define GL_COORDINATOR_API_REQUEST_UNKNOWN_FIELD_H
#include <protobuf-c/protobuf-c.h>

#include "base/status.h"

/* The known names are the fields of `type`, which may be NULL, and the `others`. */
gl_status gl_refuse_unknown_field(const char *name, const ProtobufCMessageDescriptor *type,
                                  const char *const *others, size_t other_count, gl_error *err);

#endif
