/* svg.h: the shapes, text and axes that charts are made of. Units are pixels, and y points down. */
#ifndef GL_LAUNCH_BENCH_REPORT_SVG_H
#define GL_LAUNCH_BENCH_REPORT_SVG_H
#include <stdbool.h>
#include <stdio.h>

typedef struct {
    double x, y, width, height;
} gl_box;

/* Writes any bytes as text that is safe in HTML and XML, in an attribute too. */
void gl_write_escaped(FILE *to, const char *text);

void gl_svg_begin(FILE *to, double width, double height, const char *description);
void gl_svg_end(FILE *to);
/* `tip` shows on hovering, and may be NULL. */
void gl_svg_rect(FILE *to, gl_box box, const char *colour, const char *tip);
void gl_svg_line(FILE *to, double x1, double y1, double x2, double y2, const char *colour);

typedef enum {
    GL_TEXT_LEFT,
    GL_TEXT_CENTRED,
    GL_TEXT_RIGHT,
    GL_TEXT_HEADING,
    GL_TEXT_ON_COLOUR,
} gl_text_style;

/* `y` is the baseline. It escapes the text. */
void gl_svg_text(FILE *to, double x, double y, gl_text_style style, const char *format, ...)
    __attribute__((format(printf, 5, 6)));
/* A swatch and its name. Returns where the next one goes. */
double gl_svg_key(FILE *to, double x, double y, const char *colour, const char *name);

/* Maps values from `low` to `high` onto pixels from `start` to `end`. */
typedef struct {
    double low, high, start, end;
    bool logarithmic;
} gl_axis;

double gl_axis_place(gl_axis axis, double value);

enum { GL_MOST_TICKS = 16 };

/* Round values within the axis. Returns their count. */
unsigned gl_axis_ticks(gl_axis axis, double ticks[GL_MOST_TICKS]);

#endif
