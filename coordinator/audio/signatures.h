/* signatures.h: the bytes near the start of an audio file that tell it from other data. */
#ifndef GL_COORDINATOR_AUDIO_SIGNATURES_H
#define GL_COORDINATOR_AUDIO_SIGNATURES_H
#include "base/memory.h"
#include "base/text.h"

typedef struct {
    size_t offset, size;
    const char *bytes;
} gl_signature;

/* The last two are Matroska's and Windows Media's. Bare MP3, AAC and MPEG-TS have none. */
static const gl_signature GL_SIGNATURES[] = {{0, 4, "RIFF"},
                                             {0, 4, "RIFX"},
                                             {0, 4, "RF64"},
                                             {0, 4, "FORM"},
                                             {0, 5, "caff\0"},
                                             {0, 4, "fLaC"},
                                             {4, 4, "ftyp"},
                                             {0, 6, "OggS\0\2"},
                                             {0, 5, "#!AMR"},
                                             {0, 6, "FLV\1\4\0"},
                                             {0, 6, "FLV\1\5\0"},
                                             {0, 4, "ID3\2"},
                                             {0, 4, "ID3\3"},
                                             {0, 4, "ID3\4"},
                                             {0, 4, "\x1A\x45\xDF\xA3"},
                                             {0, 4, "\x30\x26\xB2\x75"}};

static inline bool gl_has_audio_header(gl_text file) {
    for (const gl_signature *s = GL_SIGNATURES; s < GL_SIGNATURES + GL_COUNT(GL_SIGNATURES); s++)
        if (s->offset + s->size <= file.size && !memcmp(file.bytes + s->offset, s->bytes, s->size))
            return true;
    return false;
}

#endif
