#include "launch/bench/report/svg.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <utf8proc.h>

static const double LETTER_WIDTH = 6.8, WANTED_TICKS = 7;

void gl_write_escaped(FILE *to, const char *text) {
    for (const char *end = text + strlen(text); text < end;) {
        utf8proc_int32_t letter;
        utf8proc_ssize_t size =
            utf8proc_iterate((const utf8proc_uint8_t *)text, end - text, &letter);
        if (size < 1 || letter < ' ' || letter == 0xFFFE || letter == 0xFFFF)
            fputs("&#xFFFD;", to);
        else if (letter < 128 && strchr("&<>\"'", letter))
            fprintf(to, "&#%d;", letter);
        else
            fwrite(text, 1, (size_t)size, to);
        text += size < 1 ? 1 : size;
    }
}

void gl_svg_begin(FILE *to, double width, double height, const char *description) {
    fprintf(to,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 %.0f %.0f\" width=\"%.0f\" "
            "height=\"%.0f\" font-family=\"system-ui,Helvetica,Arial,sans-serif\" font-size=\"12\" "
            "fill=\"#4a5261\" role=\"img\" aria-label=\"",
            width, height, width, height);
    gl_write_escaped(to, description);
    fputs("\">\n", to);
    gl_svg_rect(to, (gl_box){0, 0, width, height}, "#fff", NULL);
}

void gl_svg_end(FILE *to) {
    fputs("</svg>\n", to);
}

void gl_svg_rect(FILE *to, gl_box box, const char *colour, const char *tip) {
    fprintf(to, "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" fill=\"%s\"", box.x,
            box.y, box.width, box.height, colour);
    if (!tip) {
        fputs("/>\n", to);
        return;
    }
    fputs("><title>", to);
    gl_write_escaped(to, tip);
    fputs("</title></rect>\n", to);
}

void gl_svg_line(FILE *to, double x1, double y1, double x2, double y2, const char *colour) {
    fprintf(to, "<path d=\"M%.1f %.1fL%.1f %.1f\" stroke=\"%s\"/>\n", x1, y1, x2, y2, colour);
}

void gl_svg_text(FILE *to, double x, double y, gl_text_style style, const char *format, ...) {
    static const char *const ATTRIBUTES[] = {
        [GL_TEXT_LEFT] = "",
        [GL_TEXT_CENTRED] = " text-anchor=\"middle\"",
        [GL_TEXT_RIGHT] = " text-anchor=\"end\"",
        [GL_TEXT_ON_COLOUR] = " text-anchor=\"middle\" fill=\"#fff\" pointer-events=\"none\"",
        [GL_TEXT_HEADING] = " font-size=\"14\" font-weight=\"600\" fill=\"#1b2230\"",
    };
    char text[512];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    fprintf(to, "<text x=\"%.1f\" y=\"%.1f\"%s>", x, y, ATTRIBUTES[style]);
    gl_write_escaped(to, text);
    fputs("</text>\n", to);
}

double gl_svg_key(FILE *to, double x, double y, const char *colour, const char *name) {
    gl_svg_rect(to, (gl_box){x, y - 10, 11, 11}, colour, NULL);
    gl_svg_text(to, x + 16, y, GL_TEXT_LEFT, "%s", name);
    return x + 36 + LETTER_WIDTH * (double)strlen(name);
}

double gl_axis_place(gl_axis axis, double value) {
    double part = axis.logarithmic ? log(value / axis.low) / log(axis.high / axis.low)
                                   : (value - axis.low) / (axis.high - axis.low);
    return axis.start + part * (axis.end - axis.start);
}

static unsigned linear_ticks(gl_axis axis, double ticks[GL_MOST_TICKS]) {
    double least = (axis.high - axis.low) / WANTED_TICKS, unit = pow(10, floor(log10(least)));
    double step = unit * (least <= 2 * unit ? 2 : least <= 5 * unit ? 5 : 10);
    double first = ceil(axis.low / step);
    unsigned count = 0;
    for (; count < GL_MOST_TICKS && (first + count) * step <= axis.high; count++)
        ticks[count] = (first + count) * step + 0.0; /* never -0 */
    return count;
}

unsigned gl_axis_ticks(gl_axis axis, double ticks[GL_MOST_TICKS]) {
    if (!axis.logarithmic)
        return linear_ticks(axis, ticks);
    static const double MULTIPLES[] = {1, 2, 5};
    unsigned count = 0, per_decade = axis.high / axis.low > 1000 ? 1 : 3;
    for (int power = (int)floor(log10(axis.low)); pow(10, power) <= axis.high; power++)
        for (unsigned i = 0; i < per_decade && count < GL_MOST_TICKS; i++) {
            double value = MULTIPLES[i] * pow(10, power);
            if (value >= axis.low && value <= axis.high)
                ticks[count++] = value;
        }
    return count;
}
