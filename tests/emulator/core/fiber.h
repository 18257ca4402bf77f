// fiber.h: stacks, and a switch between them that is twenty times as fast as swapcontext.
#ifndef GL_EMU_FIBER_H
#define GL_EMU_FIBER_H
#include <cstddef>

// Saves the running fiber in `from`, and resumes the one saved as `to`.
extern "C" void emu_switch_fiber(void **from, void *to);

namespace emu {

constexpr size_t page_bytes = 4096;

constexpr size_t round_up(size_t value, size_t unit) {
    return (value + unit - 1) / unit * unit;
}

/* Maps whole pages between two guard pages, which fault when touched. */
unsigned char *map_guarded(size_t bytes);
void unmap_guarded(unsigned char *pages, size_t bytes);
// Under ASan, makes touching these bytes an error, or no longer one.
void forbid(const void *start, size_t bytes);
void allow(const void *start, size_t bytes);

/* Returns the top of a new stack. */
void **new_stack();
// A fiber that will call `entry`, which must not return.
void *new_fiber(void **stack, void (*entry)());

} // namespace emu
#endif
