#include "coordinator/audio/joined.h"

#include "base/memory.h"

enum { ID3_HEADER = 10, OGG_HEADER = 27, OGG_FIRST_PAGE = 2, LEAST_PART = 64 };

/* How each kind of file starts. A ? stands for any byte, and a % for a version from 2 to 4. */
enum { ID3, OGG, MP4, WAV };
#define MARK(bytes)                                                                                \
    { bytes, sizeof(bytes) - 1 }
static const gl_text MARKS[] = {
    [ID3] = MARK("ID3%\0\0"),
    [OGG] = MARK("OggS"),
    [MP4] = MARK("????ftyp"),
    [WAV] = MARK("RIFF????WAVE"),
    MARK("RIFX????WAVE"),
    MARK("RF64????WAVE"),
    MARK("RIFF????AVI "),
    MARK("FORM????AIF"),
    MARK("caff\0\1\0\0"),
    MARK("fLaC?\0\0\x22"),
    MARK("#!AMR\n"),
    MARK("FLV\1?\0\0\0\x09"),
    MARK("\x30\x26\xB2\x75\x8E\x66\xCF\x11"), /* Windows Media */
    MARK("#!AMR-WB\n"),
    MARK("\x1A\x45\xDF\xA3?\x42\x86"), /* Matroska, with a short size or a long one */
    MARK("\x1A\x45\xDF\xA3\1\0\0\0"),
};

/* Bytes past the end read as 0. */
static uint8_t byte_at(gl_text file, size_t at) {
    return at < file.size ? (uint8_t)file.bytes[at] : 0;
}

static uint64_t number_at(gl_text file, size_t at, int bytes, int bits_each) {
    uint64_t number = 0;
    for (int i = 0; i < bytes; i++)
        number = number << bits_each | byte_at(file, at + i);
    return number;
}

static bool has(gl_text file, size_t at, gl_text mark) {
    bool fits = at + mark.size <= file.size;
    for (size_t i = 0; fits && i < mark.size; i++) {
        char found = file.bytes[at + i], wanted = mark.bytes[i];
        fits = wanted == '%' ? found >= 2 && found <= 4 : wanted == '?' || wanted == found;
    }
    return fits;
}

static size_t find(gl_text file, size_t from, gl_text mark) {
    for (const char *at; (at = memmem(file.bytes + from, file.size - from, mark.bytes, 3));) {
        from = (size_t)(at - file.bytes) + 1;
        if (has(file, from - 1, mark))
            return from - 1;
    }
    return file.size;
}

/* FFmpeg takes a damaged box among a file's fragments for the proper end. */
static gl_status end_of_mp4(gl_text file, size_t *end, gl_error *err) {
    bool has_fragments = false;
    for (size_t at = 0, size; at < file.size; at += size) {
        if (at > 0 && has(file, at, MARKS[MP4])) {
            *end = at;
            break;
        }
        has_fragments |= has(file, at, (gl_text)MARK("????moof"));
        size = number_at(file, at, 4, 8);
        size = size == 1 ? number_at(file, at + 8, 8, 8) : size;
        if (size < 8 || size > file.size - at)
            return has_fragments ? gl_fail(err, GL_INVALID_ARGUMENT,
                                           "the MP4 file is cut short or damaged at byte %zu", at)
                                 : GL_OK;
    }
    return GL_OK;
}

/* Each stream of a file has a first page. FFmpeg takes half a page for the proper end. */
static gl_status end_of_ogg(gl_text file, size_t *end, gl_error *err) {
    bool has_begun = false;
    for (*end = 0; *end < file.size; *end = find(file, *end, MARKS[OGG])) {
        bool is_first = byte_at(file, *end + 5) & OGG_FIRST_PAGE;
        if (is_first && has_begun)
            break;
        has_begun = !is_first;
        size_t lengths = *end + OGG_HEADER, count = byte_at(file, lengths - 1);
        *end = lengths + count;
        for (size_t i = 0; i < count; i++)
            *end += byte_at(file, lengths + i);
        if (*end > file.size)
            return gl_fail(err, GL_INVALID_ARGUMENT, "the Ogg file is cut short within a page");
    }
    return GL_OK;
}

static const gl_text *mark_of(gl_text file) {
    for (const gl_text *mark = MARKS; mark < MARKS + GL_COUNT(MARKS); mark++)
        if (has(file, 0, *mark))
            return mark;
    return NULL;
}

bool gl_has_audio_header(gl_text bytes) {
    return has(bytes, 0, (gl_text)MARK("ID3%")) || mark_of(bytes);
}

static gl_text without_tags(gl_text file) {
    while (has(file, 0, (gl_text)MARK("ID3%"))) {
        size_t size = number_at(file, 6, 4, 7) + (byte_at(file, 5) & 0x10 ? 2 : 1) * ID3_HEADER;
        while (size < file.size && file.bytes[size] == 0)
            size++;
        if (size > file.size)
            break;
        file = gl_text_slice(file, size, file.size);
    }
    return file;
}

gl_status gl_joined_next(gl_text *rest, gl_text *part, gl_error *err) {
    gl_text file = without_tags(*rest);
    if (file.size == 0) { /* tags alone are for the decoder to refuse */
        *part = *rest;
        *rest = file;
        return GL_OK;
    }
    const gl_text *mark = mark_of(file);
    size_t end = file.size, riff_size = __builtin_bswap32(number_at(file, 4, 4, 8));
    if (mark == &MARKS[OGG])
        GL_TRY(end_of_ogg(file, &end, err));
    else if (mark == &MARKS[MP4])
        GL_TRY(end_of_mp4(file, &end, err));
    else if (mark)
        end = find(file, mark == &MARKS[WAV] && riff_size - 1 < end ? riff_size : 1, *mark);
    else if (byte_at(file, 0) == 0xFF && (byte_at(file, 1) & 6)) /* an MPEG layer, unlike AAC */
        end = find(file, 1, MARKS[ID3]);
    *part = gl_text_slice(file, 0, end);
    *rest = without_tags(gl_text_slice(file, end, file.size));
    /* A program that cannot seek back to its header may write it once more at the end. */
    if (rest->size < LEAST_PART)
        rest->size = 0;
    return GL_OK;
}
