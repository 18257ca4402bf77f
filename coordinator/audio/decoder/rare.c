#include "coordinator/audio/decoder/rare.h"

#include <sndfile.h>
#include <stdio.h>

#include "base/memory.h"
#include "coordinator/audio/decoder_protocol.h"

typedef struct {
    gl_part part;
    sf_count_t position;
    SF_INFO info;
    float samples[GL_DECODER_SAMPLES]; /* channels interleaved */
} source;

static sf_count_t size_of(void *context) {
    return ((source *)context)->part.size;
}

static sf_count_t tell(void *context) {
    return ((source *)context)->position;
}

static sf_count_t seek(sf_count_t offset, int whence, void *context) {
    source *s = context;
    sf_count_t from = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? s->position : s->part.size, to;
    return __builtin_add_overflow(from, offset, &to) || to < 0 ? -1 : (s->position = to);
}

static sf_count_t read_bytes(void *out, sf_count_t count, void *context) {
    source *s = context;
    count = GL_MIN(count, s->part.size - s->position);
    if (count <= 0)
        return 0;
    gl_part_read(s->part, s->position, out, (int)count);
    s->position += count;
    return count;
}

static void read_channel(const void *context, uint32_t channel, size_t first, size_t count,
                         float *out) {
    const source *s = context;
    for (size_t i = 0; i < count; i++)
        out[i] = s->samples[(first + i) * (size_t)s->info.channels + channel];
}

gl_status gl_rare_decode(gl_part part, const char *name, gl_sound *sound, gl_error *err) {
    SF_VIRTUAL_IO io = {.get_filelen = size_of, .seek = seek, .read = read_bytes, .tell = tell};
    source s = {.part = part};
    SNDFILE *file = sf_open_virtual(&io, SFM_READ, &s.info, &s);
    gl_status status = GL_OK;
    for (sf_count_t got = 1; file && got > 0 && status == GL_OK && !sf_error(file);) {
        got = sf_readf_float(file, s.samples, GL_DECODER_SAMPLES / s.info.channels);
        status = gl_sound_add(sound, (uint32_t)s.info.samplerate, (uint32_t)s.info.channels,
                              (size_t)GL_MAX(got, 0), read_channel, &s, err);
    }
    if (!file || sf_error(file))
        status = gl_fail(err, GL_INVALID_ARGUMENT, "the %s file cannot be read: %s", name,
                         sf_strerror(file));
    if (file)
        sf_close(file);
    return status;
}
