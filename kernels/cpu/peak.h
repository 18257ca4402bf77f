/* peak.h: loops that do nothing but multiply and add, one for each instruction that can. */
#ifndef GL_KERNELS_CPU_PEAK_H
#define GL_KERNELS_CPU_PEAK_H
#include "base/dtype.h"

enum { GL_MOST_PEAK_LOOPS = 12 };

/* Runs for about a millisecond, and returns its flops. */
typedef double gl_peak_loop(void);

/* Lists the loops of all this host's instructions that can multiply such values, whether or not the
 * kernels use them. Returns how many there are, which is at least one. */
size_t gl_list_peak_loops(gl_dtype dtype, gl_peak_loop *loops[GL_MOST_PEAK_LOOPS]);

#endif
