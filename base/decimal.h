/* decimal.h: floats as text. */
#ifndef GL_BASE_DECIMAL_H
#define GL_BASE_DECIMAL_H
#include <float.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    char text[24];
} gl_decimal;

/* Writes few digits, which still read back as `value`, whether they are parsed as a float or as a
 * double. */
static inline gl_decimal gl_decimal_of(float value) {
    gl_decimal decimal;
    for (int digits = FLT_DIG; digits <= FLT_DECIMAL_DIG; digits++) {
        snprintf(decimal.text, sizeof decimal.text, "%.*g", digits, value);
        if (strtof(decimal.text, NULL) == value && (float)strtod(decimal.text, NULL) == value)
            break;
    }
    return decimal;
}

#endif
