#include "launch/batch/input/checksum.h"

/* This is FNV-1a, with its offset folded in so that a sum can start from 0. */
uint32_t gl_checksum(uint32_t sum, gl_text bytes) {
    static const uint32_t OFFSET = 2166136261U, PRIME = 16777619U;
    sum ^= OFFSET;
    for (size_t i = 0; i < bytes.size; i++)
        sum = (sum ^ (uint8_t)bytes.bytes[i]) * PRIME;
    return sum ^ OFFSET;
}
