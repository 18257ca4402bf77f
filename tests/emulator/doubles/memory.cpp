#include "tests/emulator/doubles/memory.h"

#include <csignal>
#include <cstring>
#include <map>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/emulator/core/fiber.h"
#include "tests/emulator/core/grid.h"
#include "tests/emulator/doubles/loading.h"
#include "tests/emulator/doubles/log.h"
#include "tests/emulator/doubles/stream.h"

namespace emu {
namespace {

constexpr uintptr_t device_tag = uintptr_t(0x0DE5) << 48, unreachable_tag = uintptr_t(0x0BAD) << 48;
constexpr size_t alignment = 256, pattern_bytes = 4 << 20;

// The key is the address that the program was given.
std::map<uintptr_t, Allocation> &allocations() {
    static auto &kept = *new std::map<uintptr_t, Allocation>;
    return kept;
}

unsigned char *untagged(const void *pointer) {
    return reinterpret_cast<unsigned char *>(uintptr_t(pointer) & ~device_tag);
}

struct sigaction earlier_handlers[NSIG];

// Returns to fault again, into the handler that was there before.
void explain_fault(int signal, siginfo_t *info, void *) {
    if (info->si_code == SI_KERNEL)
        report_from_thread("a bad address; the host cannot follow a device pointer, nor a kernel "
                           "a pointer to pageable or freed memory");
    else if (allocation_of(static_cast<char *>(info->si_addr) + device_tag, 1))
        report_from_thread("a write to device memory before await_inputs");
    else
        report_from_thread("an address out of bounds");
    sigaction(signal, &earlier_handlers[signal], nullptr);
}

// Returns a file of 0xFF. Private mappings of it cost nothing until they are written.
int set_up() {
    struct sigaction handler = {};
    handler.sa_sigaction = explain_fault;
    handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int signal : {SIGSEGV, SIGBUS})
        sigaction(signal, &handler, &earlier_handlers[signal]);
    std::vector<unsigned char> pattern(16 * page_bytes, 0xFF);
    int file = memfd_create("emulated-gpu", MFD_CLOEXEC);
    for (size_t at = 0; at < pattern_bytes; at += pattern.size())
        if (write(file, pattern.data(), pattern.size()) != ssize_t(pattern.size()))
            fatal("the host has no memory for a device");
    return file;
}

size_t free_bytes(int device) {
    size_t left = settings().memory;
    for (const auto &entry : allocations())
        if (entry.second.device == device)
            left -= round_up(entry.second.bytes, alignment);
    return left;
}

cudaError_t allocate(void **out, size_t bytes, int device, const char *call) {
    EMU_TRY(check_driver());
    EMU_TRY(check_not_capturing(call));
    synchronize_context(call);
    *out = nullptr;
    if (!bytes)
        return cudaSuccess;
    if (device >= 0 && bytes > free_bytes(device) / alignment * alignment)
        return fail(cudaErrorMemoryAllocation);
    static const int pattern = set_up();
    size_t span = round_up(bytes, page_bytes), padded = round_up(bytes, alignment);
    unsigned char *pages = map_guarded(span), *start = pages + span - padded;
    for (size_t at = 0; at < span; at += pattern_bytes)
        if (mmap(pages + at, std::min(pattern_bytes, span - at), PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, pattern, 0) == MAP_FAILED)
            fatal("the host cannot map %zu bytes", bytes);
    forbid(pages, start - pages);
    forbid(start + bytes, padded - bytes);
    uintptr_t given = uintptr_t(start) | (device >= 0 ? device_tag : 0);
    allocations()[given] = {start, bytes, device};
    *out = reinterpret_cast<void *>(given);
    return cudaSuccess;
}

cudaError_t release(void *pointer, bool pinned, const char *call) {
    EMU_TRY(check_not_capturing(call));
    if (!pointer)
        return cudaSuccess;
    auto found = allocations().find(uintptr_t(pointer));
    if (found == allocations().end() || (found->second.device < 0) != pinned)
        return refuse(cudaErrorInvalidValue, "%s of %p, which is not its to free", call, pointer);
    synchronize_context(call);
    finish_device();
    const Allocation &freed = found->second;
    allow(freed.pages(), freed.start - freed.pages());
    allow(freed.start + freed.bytes, round_up(freed.bytes, alignment) - freed.bytes);
    unmap_guarded(freed.pages(), freed.page_span());
    allocations().erase(found);
    return cudaSuccess;
}

// Stricter than CUDA, whose copies of pageable memory block the host.
cudaError_t check_side(const void *pointer, size_t bytes, bool host, int device, const char *side) {
    const Allocation *held = allocation_of(pointer, bytes);
    if (held && held->device == (host ? -1 : device))
        return cudaSuccess;
    return refuse(cudaErrorInvalidValue, "the %s, %zu bytes at %p, is not within one %s", side,
                  bytes, pointer, host ? "pinned allocation" : "allocation of the stream's device");
}

} // namespace

unsigned char *Allocation::pages() const {
    return start - uintptr_t(start) % page_bytes;
}

size_t Allocation::page_span() const {
    return round_up(bytes, page_bytes);
}

void Allocation::set_writable(bool writable) const {
    mprotect(pages(), page_span(), writable ? PROT_READ | PROT_WRITE : PROT_READ);
}

const Allocation *allocation_of(const void *pointer, size_t bytes) {
    auto found = allocations().upper_bound(uintptr_t(pointer));
    if (found == allocations().begin())
        return nullptr;
    --found;
    size_t offset = uintptr_t(pointer) - found->first, size = found->second.bytes;
    return offset <= size && bytes <= size - offset ? &found->second : nullptr;
}

unsigned char *on_device(const void *pointer, size_t bytes, int device) {
    const Allocation *held = allocation_of(pointer, bytes);
    return held && held->device == device ? untagged(pointer) : nullptr;
}

void *for_kernel(void *pointer, int device) {
    const Allocation *held = allocation_of(pointer, 0);
    if (!pointer || (held && (held->device == device || held->device < 0)))
        return untagged(pointer);
    return untagged(pointer) + unreachable_tag;
}

} // namespace emu

using namespace emu;

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    Lock lock;
    EMU_TRY(check_driver());
    *free = free_bytes(current_device());
    *total = settings().memory;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    Lock lock;
    return allocate(devPtr, size, current_device(), "cudaMalloc");
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned) {
    Lock lock;
    return allocate(pHost, size, -1, "cudaHostAlloc");
}

cudaError_t cudaMallocHost(void **ptr, size_t size) {
    return cudaHostAlloc(ptr, size, cudaHostAllocDefault);
}

cudaError_t cudaFree(void *devPtr) {
    Lock lock;
    return release(devPtr, false, "cudaFree");
}

cudaError_t cudaFreeHost(void *ptr) {
    Lock lock;
    return release(ptr, true, "cudaFreeHost");
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    Lock lock;
    EMU_TRY(check_stream(stream));
    if (!count)
        return cudaSuccess;
    auto is_host = [kind](const void *pointer, cudaMemcpyKind if_kind) {
        return kind == cudaMemcpyDefault ? pointer == untagged(pointer) : kind == if_kind;
    };
    int device = stream->device;
    EMU_TRY(check_side(dst, count, is_host(dst, cudaMemcpyDeviceToHost), device, "destination"));
    EMU_TRY(check_side(src, count, is_host(src, cudaMemcpyHostToDevice), device, "source"));
    unsigned char *to = untagged(dst), *from = untagged(src);
    if (to < from + count && from < to + count)
        return refuse(cudaErrorInvalidValue, "a copy's source and destination overlap");
    log_work(stream,
             is_host(src, cudaMemcpyHostToDevice)   ? "upload"
             : is_host(dst, cudaMemcpyDeviceToHost) ? "download"
                                                    : "copy",
             count);
    return submit_action(stream, [=] { memcpy(to, from, count); });
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    Lock lock;
    EMU_TRY(check_stream(stream));
    if (!count)
        return cudaSuccess;
    EMU_TRY(check_side(devPtr, count, false, stream->device, "destination"));
    log_work(stream, "memset", count);
    return submit_action(stream, [=] { memset(untagged(devPtr), value, count); });
}
