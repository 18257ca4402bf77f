#include "coordinator/audio/decoder/part.h"

#include <libavutil/intreadwrite.h>

#include "coordinator/audio/decoder/link.h"
#include "coordinator/audio/signatures.h"

enum { ID3_HEADER = 10, ID3_HAS_FOOTER = 0x10, WINDOW = 1 << 16, LONGEST_SIGNATURE = 8 };

void gl_part_read(gl_part part, int64_t offset, void *out, int count) {
    int64_t present = GL_MAX(GL_MIN(count, part.size - offset), 0);
    if (present > 0)
        gl_link_fetch(part.start + offset, out, present);
    memset((char *)out + present, 0, count - present);
}

bool gl_part_has(gl_part part, int64_t offset, const char *mark) {
    char bytes[LONGEST_SIGNATURE];
    gl_part_read(part, offset, bytes, sizeof bytes);
    return memcmp(bytes, mark, strlen(mark)) == 0;
}

int64_t gl_part_number(gl_part part, int64_t offset, bool is_big_endian) {
    uint8_t bytes[4];
    gl_part_read(part, offset, bytes, sizeof bytes);
    return is_big_endian ? AV_RB32(bytes) : AV_RL32(bytes);
}

const AVInputFormat *gl_part_probe(gl_part part, int64_t offset, int least_score) {
    unsigned char bytes[GL_PROBE_BYTES + AVPROBE_PADDING_SIZE] = {0};
    AVProbeData probe = {"", bytes, (int)GL_MIN(part.size - offset, GL_PROBE_BYTES), NULL};
    gl_part_read(part, offset, bytes, GL_PROBE_BYTES);
    return av_probe_input_format2(&probe, 1, &(int){least_score - 1});
}

gl_part gl_part_skip_tags(gl_part part) {
    for (bool follows_tag = false;; follows_tag = true) {
        uint8_t h[256];
        gl_part_read(part, 0, h, sizeof h);
        int64_t size = 0;
        if (memcmp(h, "ID3", 3) == 0 && h[4] == 0)
            size = (h[6] << 21 | h[7] << 14 | h[8] << 7 | h[9]) +
                   (h[5] & ID3_HAS_FOOTER ? 2 : 1) * ID3_HEADER;
        while (follows_tag && size < GL_MIN(part.size, (int64_t)sizeof h) && !h[0] && !h[size])
            size++;
        if (size == 0 || size > part.size)
            return part;
        part = (gl_part){part.start + size, part.size - size};
    }
}

/* A signature also turns up by chance, so FFmpeg must agree. That is not enough for MP4, whose
 * first box must also be short, nor for AVI, which goes on in an AVIX chunk after each gigabyte. */
static bool starts_file(gl_part part, int64_t at, const gl_container_kind *within) {
    gl_part rest = gl_part_skip_tags((gl_part){part.start + at, part.size - at});
    const gl_container_kind *kind = gl_container_kind_of(gl_part_probe(rest, 0, GL_PROBE_SURE));
    if (kind && strcmp(kind->demuxer, "mov") == 0)
        return gl_part_number(rest, 0, true) <= UINT16_MAX;
    if (gl_part_has(rest, 8, "AVIX"))
        return false;
    return rest.size == 0 || (kind && !(kind == within && kind->is_stream));
}

int64_t gl_part_find_next(gl_part part, int64_t from, const gl_container_kind *within) {
    static char bytes[WINDOW + LONGEST_SIGNATURE];
    int64_t next = part.size;
    for (; from < next; from += WINDOW) {
        int size = (int)GL_MIN(part.size - from, (int64_t)sizeof bytes);
        gl_part_read(part, from, bytes, size);
        for (const gl_signature *s = GL_SIGNATURES; s < GL_SIGNATURES + GL_COUNT(GL_SIGNATURES);
             s++)
            for (char *hit = bytes; (hit = memmem(hit, bytes + size - hit, s->bytes, s->size));
                 hit++) {
                int64_t at = hit - bytes - (int64_t)s->offset;
                if (at >= 0 && at < WINDOW && from + at < next &&
                    starts_file(part, from + at, within))
                    next = from + at;
            }
    }
    return next;
}
