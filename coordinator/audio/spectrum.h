/* spectrum.h: log-mel energies of eight frames at a time, one in each vector lane. */
#ifndef GL_COORDINATOR_AUDIO_SPECTRUM_H
#define GL_COORDINATOR_AUDIO_SPECTRUM_H
#include <stdint.h>

enum { GL_HOP = 160, GL_WINDOW = 400, GL_SPECTRUM_FRAMES = 8 };
/* Those frames cover this many samples. */
enum { GL_SPECTRUM_SPAN = (GL_SPECTRUM_FRAMES - 1) * GL_HOP + GL_WINDOW };

/* Holds the mel filters. It never changes, and is released with free. */
typedef struct gl_spectrum gl_spectrum;

/* `bins` is a multiple of 8. */
gl_spectrum *gl_spectrum_create(uint32_t bins);
/* Reads GL_SPECTRUM_SPAN pre-emphasised samples, and writes [GL_SPECTRUM_FRAMES][bins]. The bits
 * depend neither on a frame's lane nor on the instruction set. */
void gl_spectrum_compute(const gl_spectrum *spectrum, const float *samples, float *out);

#endif
