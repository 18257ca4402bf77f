/* part.h: one of the files in a recording, which may be several joined end to end, as by cat.
 * FFmpeg would read the first of most kinds, and pass over the others in silence. */
#ifndef GL_COORDINATOR_AUDIO_DECODER_PART_H
#define GL_COORDINATOR_AUDIO_DECODER_PART_H
#include "coordinator/audio/decoder/formats.h"

/* FFmpeg is sure of a format when it gives it more than a file name's extension would. */
enum { GL_PROBE_BYTES = 16384, GL_PROBE_SURE = AVPROBE_SCORE_EXTENSION + 1 };

typedef struct {
    int64_t start, size; /* in the recording; the offsets below count from `start` */
} gl_part;

/* Reads `count` bytes, of which those past the part's end are 0. */
void gl_part_read(gl_part part, int64_t offset, void *out, int count);
/* Whether the bytes at `offset` are `mark`, which has up to 8 characters. */
bool gl_part_has(gl_part part, int64_t offset, const char *mark);
/* Reads an unsigned number of 32 bits. */
int64_t gl_part_number(gl_part part, int64_t offset, bool is_big_endian);
/* The format that FFmpeg sees in the bytes at `offset`, with at least this score, or NULL. */
const AVInputFormat *gl_part_probe(gl_part part, int64_t offset, int least_score);
/* What is left of `part` after any ID3 tags at its start, and the zeros that pad them. */
gl_part gl_part_skip_tags(gl_part part);
/* The first offset from `from` on at which another file starts, or else the part's size.
 * `within` is the format of the file that is there before it. */
int64_t gl_part_find_next(gl_part part, int64_t from, const gl_container_kind *within);

#endif
