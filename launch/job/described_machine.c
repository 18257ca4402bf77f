#include "launch/job/described_machine.h"

#include "base/host/cores.h"
#include "base/host/free_memory.h"
#include "base/memory.h"
#include "kernels/device.h"
#include "parallel/planner/link_memory.h"

enum { USUAL_GPUS_PER_HOST = 8, LEAST_MEMORY_BYTES = 16 << 10 };
static const uint64_t ENOUGH_BYTES = UINT64_C(1) << 60;

static gl_status describe_gpus(const gl_machine_flags *flags, gl_machine *machine, gl_error *err) {
    if (!flags->gpu && !flags->memory)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "no device is opened, so --device cuda needs --gpu or --memory");
    if (flags->gpu)
        GL_TRY(gl_find_gpu(flags->gpu, &machine->gpu, err));
    machine->device_bytes = flags->memory ? flags->memory : machine->gpu->memory_bytes;
    machine->host_bytes = flags->host_memory;
    machine->per_host = machine->gpu ? machine->gpu->per_host : USUAL_GPUS_PER_HOST;
    return GL_OK;
}

static gl_status describe_cpus(const gl_machine_flags *flags, gl_machine *machine, gl_error *err) {
    if (flags->gpu)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--gpu does not go with --device cpu");
    if (flags->memory && flags->host_memory)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "with --device cpu, --memory and --host-memory are the same; give one");
    machine->host_bytes = flags->memory        ? flags->memory
                          : flags->host_memory ? flags->host_memory
                                               : gl_host_free_bytes();
    return GL_OK;
}

static gl_status check_unit(const char *flag, uint64_t bytes, gl_error *err) {
    if (bytes > 0 && bytes < LEAST_MEMORY_BYTES)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is only %u bytes; give a unit, as in 48G",
                       flag, (unsigned)bytes);
    return GL_OK;
}

gl_status gl_describe_machine(const gl_machine_flags *flags, int device, uint32_t workers,
                              gl_machine *out, gl_error *err) {
    bool gpus = device == GL_DEVICE_AUTO ? flags->gpu || flags->memory : device == GL_DEVICE_CUDA;
    *out = (gl_machine){.gpus = gpus, .per_host = workers};
    GL_TRY(check_unit("--memory", flags->memory, err));
    GL_TRY(check_unit("--host-memory", flags->host_memory, err));
    GL_TRY((gpus ? describe_gpus : describe_cpus)(flags, out, err));
    out->per_host = GL_MIN(flags->per_host ? flags->per_host : out->per_host, workers);
    out->workers = gl_alloc(workers, sizeof *out->workers);
    for (uint32_t rank = 0; rank < workers; rank++)
        out->workers[rank] = (gl_layout_worker){
            rank / out->per_host, out->host_bytes ? out->host_bytes : ENOUGH_BYTES,
            gl_usable_gpu_bytes(out->device_bytes), gl_nccl_channels(out->gpu)};
    return GL_OK;
}

gl_planned_workers gl_machine_workers(const gl_machine *machine, uint32_t count, uint32_t threads) {
    return (gl_planned_workers){machine->workers, count, machine->gpu,
                                threads ? threads : GL_MAX(gl_host_cores() / machine->per_host, 1)};
}
