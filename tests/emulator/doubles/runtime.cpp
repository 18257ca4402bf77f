// The lock, devices and errors.
#include "tests/emulator/doubles/runtime.h"

#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <string_view>
#include <unistd.h>
#include <utility>

#include "tests/emulator/doubles/loading.h"

namespace emu {
namespace {

// Tickets serve threads in the order in which they came.
struct Tickets {
    std::mutex mutex;
    std::condition_variable changed;
    uint64_t issued = 0, serving = 0;

    void take() {
        std::unique_lock<std::mutex> held(mutex);
        uint64_t mine = issued++;
        changed.wait(held, [&] { return serving == mine; });
    }

    void give() {
        std::lock_guard<std::mutex> held(mutex);
        serving++;
        changed.notify_all();
    }
};

Tickets &tickets() {
    static Tickets &kept = *new Tickets;
    return kept;
}

thread_local int device_of_thread;
thread_local cudaError_t last_error;

cudaError_t check_device(int device) {
    EMU_TRY(check_driver());
    if (device < 0 || size_t(device) >= settings().gpus.size())
        return fail(cudaErrorInvalidDevice);
    return cudaSuccess;
}

cudaDeviceProp properties_of(int device) {
    const Settings &machine = settings();
    cudaDeviceProp is = {};
    snprintf(is.name, sizeof is.name, "Emulated GPU (sm_%d)", machine.capability);
    is.major = machine.capability / 10;
    is.minor = machine.capability % 10;
    is.multiProcessorCount = machine.sms;
    is.totalGlobalMem = machine.memory;
    is.l2CacheSize = 1 << 20;
    is.warpSize = 32;
    is.maxThreadsPerBlock = 1024;
    is.maxThreadsPerMultiProcessor = 2048;
    is.sharedMemPerBlock = 48 << 10;
    is.sharedMemPerBlockOptin = machine.shared_limit();
    is.reservedSharedMemPerBlock = 1024;
    is.sharedMemPerMultiprocessor = is.sharedMemPerBlockOptin + is.reservedSharedMemPerBlock;
    is.pciBusID = machine.gpus[device];
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    const size_t uuid[] = {std::hash<std::string_view>()(host), size_t(is.pciBusID)};
    memcpy(is.uuid.bytes, uuid, sizeof uuid);
    return is;
}

} // namespace

Lock::Lock(bool needs_context) {
    tickets().take();
    if (needs_context)
        await_context();
}

Lock::~Lock() {
    tickets().give();
}

void yield_lock(unsigned sleep_microseconds) {
    tickets().give();
    if (sleep_microseconds)
        usleep(sleep_microseconds);
    tickets().take();
}

int current_device() {
    return device_of_thread;
}

cudaError_t check_driver() {
    if (settings().no_driver || settings().driver_version / 1000 < CUDART_VERSION / 1000)
        return fail(cudaErrorInsufficientDriver);
    return settings().gpus.empty() ? fail(cudaErrorNoDevice) : cudaSuccess;
}

cudaError_t fail(cudaError_t code) {
    return last_error = code;
}

} // namespace emu

using namespace emu;

// Like the real one, it leaves the count unwritten when it fails.
cudaError_t cudaGetDeviceCount(int *count) {
    EMU_TRY(check_driver());
    *count = int(settings().gpus.size());
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    *driverVersion = settings().no_driver ? 0 : settings().driver_version;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    EMU_TRY(check_device(device));
    device_of_thread = device;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    EMU_TRY(check_driver());
    *device = device_of_thread;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device) {
    EMU_TRY(check_device(device));
    *prop = properties_of(device);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attr, int device) {
    EMU_TRY(check_device(device));
    cudaDeviceProp is = properties_of(device);
    const std::pair<cudaDeviceAttr, size_t> known[] = {
        {cudaDevAttrComputeCapabilityMajor, is.major},
        {cudaDevAttrComputeCapabilityMinor, is.minor},
        {cudaDevAttrMultiProcessorCount, is.multiProcessorCount},
        {cudaDevAttrL2CacheSize, is.l2CacheSize},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, is.sharedMemPerBlockOptin},
        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, is.sharedMemPerMultiprocessor},
    };
    for (auto [name, amount] : known) {
        if (name == attr) {
            *value = int(amount);
            return cudaSuccess;
        }
    }
    return refuse(cudaErrorInvalidValue, "device attribute %d is not emulated", int(attr));
}

cudaError_t cudaGetLastError() {
    return std::exchange(last_error, cudaSuccess);
}

const char *cudaGetErrorString(cudaError_t error) {
    const std::pair<cudaError_t, const char *> texts[] = {
        {cudaSuccess, "no error"},
        {cudaErrorInvalidValue, "invalid argument"},
        {cudaErrorMemoryAllocation, "out of memory"},
        {cudaErrorInvalidConfiguration, "invalid configuration argument"},
        {cudaErrorInsufficientDriver,
         "CUDA driver version is insufficient for CUDA runtime version"},
        {cudaErrorNoDevice, "no CUDA-capable device is detected"},
        {cudaErrorInvalidDevice, "invalid device ordinal"},
        {cudaErrorInvalidResourceHandle, "invalid resource handle"},
        {cudaErrorNoKernelImageForDevice,
         "no kernel image is available for execution on the device"},
        {cudaErrorNotReady, "device not ready"},
    };
    for (auto [code, text] : texts)
        if (code == error)
            return text;
    return "refused by the emulated GPU, which has printed why";
}
