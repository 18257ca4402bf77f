#include "tests/emulator/core/settings.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <unistd.h>

namespace emu {
namespace {

const char *variable(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

[[noreturn]] void reject(const char *name, const char *wanted) {
    report("%s is \"%s\", but must be %s", name, getenv(name), wanted);
    _exit(2);
}

// The place of the variable's value among `choices`; the first is the default.
int choice(const char *name, std::initializer_list<const char *> choices) {
    std::string value = variable(name, *choices.begin()), wanted = "one of:";
    auto found = std::find(choices.begin(), choices.end(), value);
    if (found != choices.end())
        return int(found - choices.begin());
    for (const char *one : choices)
        wanted.append(" ").append(one);
    reject(name, wanted.c_str());
}

size_t number(const char *name, const char *otherwise, size_t least, size_t most) {
    const char *text = variable(name, otherwise), *units = "KMG";
    char *end = nullptr;
    size_t value = strtoull(text, &end, 10);
    const char *unit = *end ? strchr(units, *end) : nullptr;
    int shift = unit ? 10 * int(unit - units + 1) : 0;
    if (end == text || end[unit != nullptr] || value > most >> shift || value << shift < least)
        reject(name, ("from " + std::to_string(least) + " to " + std::to_string(most)).c_str());
    return value << shift;
}

// As in CUDA, the list ends at its first invalid entry.
std::vector<int> visible_gpus(int count) {
    std::vector<int> gpus;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; !list && gpu < count; gpu++)
        gpus.push_back(gpu);
    while (list) {
        char *end = nullptr;
        long gpu = strtol(list, &end, 10);
        if (end == list || gpu < 0 || gpu >= count)
            break;
        if (std::count(gpus.begin(), gpus.end(), gpu))
            return {};
        gpus.push_back(int(gpu));
        list = *end == ',' ? end + 1 : nullptr;
    }
    return gpus;
}

Settings read_settings() {
    Settings read;
    read.no_driver = choice("GRAMLINE_EMU_NO_DRIVER", {"0", "1"});
    read.gpus = visible_gpus(int(number("GRAMLINE_EMU_DEVICES", "8", 0, 64)));
    read.memory = number("GRAMLINE_EMU_MEMORY", "4G", 1, size_t(192) << 30);
    read.driver_version = int(number("GRAMLINE_EMU_DRIVER", "99000", 1000, 99000));
    const int capabilities[] = {90, 80, 89, 120};
    read.capability =
        capabilities[choice("GRAMLINE_EMU_CAPABILITY", {"9.0", "8.0", "8.9", "12.0"})];
    const int architectures[] = {read.capability, 80, 90, 100};
    int built_for = choice("GRAMLINE_EMU_BUILT_FOR", {"best", "80", "90", "100"});
    read.built_for = architectures[built_for];
    read.has_wgmma = read.capability == 90 && !built_for;
    read.patience = int(number("GRAMLINE_EMU_PATIENCE", "60", 1, 3600));
    read.hanging_rank = int(number("GRAMLINE_EMU_HANGING_RANK", "1M", 0, 1 << 20));
    read.sms = int(number("GRAMLINE_EMU_SMS", "4", 1, 256));
    read.host_gpus = int(number("GRAMLINE_EMU_HOST_GPUS", "64", 1, 64));
    read.nccl_version = int(number("GRAMLINE_EMU_NCCL", "0", 0, 99999));
    read.defect =
        Defect(choice("GRAMLINE_EMU_FAULT", {"none", "wgmma", "wrong_stores", "lost_stores",
                                             "wrong_puts", "lost_puts", "stuck_window"}));
    read.reversed = choice("GRAMLINE_EMU_THREADS", {"forward", "reversed"});
    read.eager_streams = choice("GRAMLINE_EMU_STREAMS", {"lazy", "eager"});
    return read;
}

} // namespace

// This and the emulator's other state is never destroyed: threads may outlive main.
const Settings &settings() {
    static const Settings &kept = *new Settings(read_settings());
    return kept;
}

void report(const char *format, ...) { // NOLINT(cert-dcl50-cpp): the format is checked
    char line[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    fprintf(stderr, "emulated GPU: %s\n", line);
}

} // namespace emu
