/* wire.h: writes protobuf's wire format directly, for the two messages that are made for each
 * token. protobuf-c interprets a message's descriptor twice over, which takes ten times as long.
 * Each call writes at `at`, where the caller has made room, and returns the new end. */
#ifndef GL_PROTO_WIRE_H
#define GL_PROTO_WIRE_H
#include <assert.h>
#include <stdint.h>
#include <string.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "fixed-width fields are copied as they are");

/* Field numbers are under 16, so that a key is one byte. With a number or a length it takes at most
 * GL_WIRE_FIELD_BYTES. */
enum { GL_WIRE_VARINT = 0, GL_WIRE_FIXED64 = 1, GL_WIRE_LENGTH = 2, GL_WIRE_FIXED32 = 5 };
enum { GL_WIRE_FIELD_BYTES = 6 };

static inline uint8_t *gl_wire_varint(uint8_t *at, uint32_t value) {
    for (; value >= 0x80; value >>= 7)
        *at++ = (uint8_t)(value | 0x80);
    *at = (uint8_t)value;
    return at + 1;
}

static inline uint8_t *gl_wire_key(uint8_t *at, int field, int type) {
    *at = (uint8_t)(field << 3 | type);
    return at + 1;
}

static inline uint8_t *gl_wire_number(uint8_t *at, int field, uint32_t value) {
    return value ? gl_wire_varint(gl_wire_key(at, field, GL_WIRE_VARINT), value) : at;
}

/* Writes a float or a fixed32. As in proto3, a zero is left out. */
static inline uint8_t *gl_wire_fixed(uint8_t *at, int field, const void *value) {
    if (memcmp(value, &(uint32_t){0}, 4) == 0)
        return at;
    return (uint8_t *)memcpy(gl_wire_key(at, field, GL_WIRE_FIXED32), value, 4) + 4;
}

/* This takes the room of two fields. */
static inline uint8_t *gl_wire_fixed64(uint8_t *at, int field, uint64_t value) {
    return (uint8_t *)memcpy(gl_wire_key(at, field, GL_WIRE_FIXED64), &value, 8) + 8;
}

/* Writes text, a packed message, or a list of fixed-width values. */
static inline uint8_t *gl_wire_bytes(uint8_t *at, int field, const void *bytes, size_t size) {
    if (size == 0)
        return at;
    at = gl_wire_varint(gl_wire_key(at, field, GL_WIRE_LENGTH), (uint32_t)size);
    return (uint8_t *)memcpy(at, bytes, size) + size;
}

/* Starts a field whose length is not known yet. */
static inline uint8_t *gl_wire_open(uint8_t *at, int field) {
    gl_wire_key(at, field, GL_WIRE_LENGTH);
    return at + GL_WIRE_FIELD_BYTES;
}

/* Gives such a field its length, padded to five bytes as the format allows. `body` is what
 * gl_wire_open returned. */
static inline void gl_wire_close(uint8_t *body, size_t size) {
    for (int i = 0; i < 5; i++)
        body[i - 5] = (uint8_t)((size >> 7 * i & 0x7F) | (i < 4 ? 0x80 : 0));
}

#endif
