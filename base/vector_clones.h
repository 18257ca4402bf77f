/* vector_clones.h: compiles a plain loop once for each width of x86 vectors. */
#ifndef GL_BASE_VECTOR_CLONES_H
#define GL_BASE_VECTOR_CLONES_H

/* ThreadSanitizer cannot run the code that picks a clone, and clang 14 hides the clones of a
 * function from other files. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define GL_WIDEST_VECTORS __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define GL_WIDEST_VECTORS
#endif

#endif
