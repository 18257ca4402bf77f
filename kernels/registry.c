/* registry.c: chooses among the back ends, and opens one. CUDA is a module that is loaded at run
 * time, so that one program runs on hosts with and without NVIDIA's libraries. */
#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>

#include "base/host/installed.h"
#include "base/memory.h"
#include "kernels/backends.h"

#define CUDA_MODULE "libgramline-cuda.so"

/* These are values of the driver's CUresult. A build without CUDA lacks its header. */
enum { DRIVER_IS_A_STUB = 34, DRIVER_HAS_NO_DEVICE = 100 };

static const char *chosen_module(void) {
    const char *chosen = getenv("GRAMLINE_CUDA_MODULE");
    return chosen && *chosen ? chosen : NULL;
}

/* Looks beside the program, as in a build folder, then where it is installed, and then on the
 * library path. */
static char *cuda_module_path(void) {
    if (chosen_module())
        return gl_format("%s", chosen_module());
    char *found = gl_find_from_program(CUDA_MODULE);
    if (!found)
        found = gl_find_from_program(GL_INSTALLED_MODULES CUDA_MODULE);
    return found ? found : gl_format(CUDA_MODULE);
}

gl_status gl_cuda_module_symbol(const char *name, void **symbol, gl_error *err) {
    char *path = cuda_module_path();
    /* The module is never closed, because the CUDA libraries keep threads and exit handlers. */
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    free(path);
    *symbol = module ? dlsym(module, name) : NULL;
    if (*symbol)
        return GL_OK;
    gl_fail(err, GL_FAILED_PRECONDITION,
            "the CUDA back end cannot be loaded (%s); it needs CUDA 12 or 13, cuBLAS and NCCL, at "
            "build time too",
            dlerror());
    return GL_FAILED_PRECONDITION;
}

static bool has_device_file(void) {
    glob_t found;
    if (glob("/dev/nvidia[0-9]*", GLOB_NOSORT, NULL, &found) != 0)
        return false;
    globfree(&found);
    return true;
}

/* GL_NOT_FOUND means that the host has no GPU. The driver is asked and not the module, which may be
 * the very thing that is missing, and whose cuBLAS costs 0.2 s and 200 MiB to load. */
static gl_status ask_driver(gl_error *err) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (!driver && !has_device_file())
        return GL_NOT_FOUND;
    int (*start)(unsigned) = driver ? (int (*)(unsigned))dlsym(driver, "cuInit") : NULL;
    int (*count_devices)(int *) = start ? (int (*)(int *))dlsym(driver, "cuDeviceGetCount") : NULL;
    if (!count_devices)
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "the NVIDIA driver's library cannot be loaded (%s)", dlerror());
    int count = 0, result = start(0);
    if (result == 0)
        result = count_devices(&count);
    if (result == 0 || result == DRIVER_HAS_NO_DEVICE || result == DRIVER_IS_A_STUB)
        return count > 0 ? GL_OK : GL_NOT_FOUND;
    int (*describe)(int, const char **) =
        (int (*)(int, const char **))dlsym(driver, "cuGetErrorString");
    const char *cause = NULL;
    if (describe)
        describe(result, &cause);
    return gl_fail(err, GL_FAILED_PRECONDITION, "the NVIDIA driver does not start (error %d: %s)",
                   result, cause ? cause : "no description");
}

/* A module that the user has chosen may be the emulator, which needs no driver. */
static gl_status find_in_module(const char *name, void **symbol, gl_error *err) {
    if (!chosen_module() && ask_driver(err) == GL_FAILED_PRECONDITION)
        return GL_FAILED_PRECONDITION;
    return gl_cuda_module_symbol(name, symbol, err);
}

static gl_status offer_cpu(gl_status status, gl_error *err) {
    if (status == GL_OK)
        return GL_OK;
    gl_error cause = *err;
    status = status == GL_NOT_FOUND ? GL_FAILED_PRECONDITION : status;
    gl_fail(err, status, "%.460s; --device cpu runs without a GPU", cause.message);
    return status;
}

gl_status gl_count_gpus(uint32_t *count, gl_error *err) {
    void *symbol = NULL;
    *count = 0;
    GL_TRY(offer_cpu(find_in_module("gl_cuda_count_gpus", &symbol, err), err));
    return offer_cpu(((gl_count_gpus_fn *)symbol)(count, err), err);
}

static bool has_gpu(void) {
    /* Whoever has hidden the GPUs need not have a driver that works. */
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && (!*visible || *visible == '-'))
        return false;
    void *symbol = NULL;
    uint32_t count = 0;
    gl_error ignored;
    if (chosen_module() && gl_cuda_module_symbol("gl_cuda_count_gpus", &symbol, &ignored) == GL_OK)
        return ((gl_count_gpus_fn *)symbol)(&count, &ignored) != GL_NOT_FOUND;
    return ask_driver(&ignored) != GL_NOT_FOUND;
}

gl_device_kind gl_choose_device(gl_device_kind wanted) {
    if (wanted != GL_DEVICE_AUTO)
        return wanted;
    return has_gpu() ? GL_DEVICE_CUDA : GL_DEVICE_CPU;
}

gl_status gl_device_open(const gl_device_options *options, gl_device **out, gl_error *err) {
    *out = NULL;
    gl_device_kind kind = gl_choose_device(options->kind);
    if (kind == GL_DEVICE_REFERENCE)
        return gl_reference_open(options, out, err);
    if (kind == GL_DEVICE_CPU)
        return gl_cpu_open(options, out, err);
    void *symbol = NULL;
    GL_TRY(offer_cpu(find_in_module("gl_cuda_open", &symbol, err), err));
    return offer_cpu(((gl_open_device_fn *)symbol)(options, out, err), err);
}
