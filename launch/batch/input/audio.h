/* audio.h: reads the recordings that a user names. Only their bytes reach the coordinator. */
#ifndef GL_LAUNCH_BATCH_INPUT_AUDIO_H
#define GL_LAUNCH_BATCH_INPUT_AUDIO_H
#include "base/status.h"
#include "launch/batch/input/line.h"

/* This leaves 1 MiB of a message for the request's other fields. */
enum { GL_MAX_AUDIO_BYTES = GL_RPC_MAX_REQUEST_BYTES - (1 << 20) };

/* Reads a file, a pipe, or standard input for "-". On success the caller frees the data. */
gl_status gl_read_recording(const char *path, ProtobufCBinaryData *out, gl_error *err);
/* If a line has `audio`, puts the file's bytes in the place of its path. That counts from the batch
 * file's folder, or from the working directory if the batch is a pipe or "-". A file that cannot
 * be read breaks the line. */
void gl_batch_audio_load(gl_batch_line *line, const char *batch_path);

#endif
