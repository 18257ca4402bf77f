#include "tests/emulator/doubles/log.h"

#include <cstdio>
#include <cstdlib>
#include <cxxabi.h>
#include <dlfcn.h>
#include <elf.h>
#include <fstream>
#include <map>
#include <string>
#include <unistd.h>
#include <vector>

#include "tests/emulator/core/settings.h"
#include "tests/emulator/doubles/communicator.h"
#include "tests/emulator/doubles/graph.h"

namespace emu {
namespace {

// Workers share the file, which each appends to a whole line at a time.
FILE *open_log(const char *variable) {
    const char *path = getenv(variable);
    if (!path || !*path)
        return nullptr;
    FILE *file = fopen(path, "ae");
    if (!file)
        fatal("%s names %s, which cannot be written", variable, path);
    return file;
}

FILE *log_file() {
    static FILE *file = open_log("GRAMLINE_EMU_LOG");
    return file;
}

template <typename T>
std::vector<T> read_array(std::ifstream &file, uint64_t offset, uint64_t bytes) {
    std::vector<T> values(bytes / sizeof(T));
    file.seekg(std::streamoff(offset));
    file.read(reinterpret_cast<char *>(values.data()), std::streamsize(values.size() * sizeof(T)));
    return values;
}

// Kernels are local symbols, which dladdr cannot name, so this reads the file's whole table.
std::string look_up(const void *function) {
    Dl_info place;
    if (!dladdr(function, &place))
        return "unknown";
    std::ifstream file(place.dli_fname, std::ios::binary);
    Elf64_Ehdr header = read_array<Elf64_Ehdr>(file, 0, sizeof header)[0];
    auto sections =
        read_array<Elf64_Shdr>(file, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
    for (const Elf64_Shdr &section : sections) {
        if (section.sh_type != SHT_SYMTAB)
            continue;
        const Elf64_Shdr &strings = sections[section.sh_link];
        auto names = read_array<char>(file, strings.sh_offset, strings.sh_size);
        for (auto &symbol : read_array<Elf64_Sym>(file, section.sh_offset, section.sh_size)) {
            if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC ||
                symbol.st_value != uintptr_t(function) - uintptr_t(place.dli_fbase))
                continue;
            char *plain = abi::__cxa_demangle(&names[symbol.st_name], nullptr, nullptr, nullptr);
            std::string name = plain ? plain : &names[symbol.st_name];
            free(plain);
            return name;
        }
    }
    return "unknown";
}

void write_line(const Stream *stream, const char *kind, uint64_t graph, const std::string &rest) {
    static auto &numbers = *new std::map<const Stream *, size_t>;
    size_t number = numbers.try_emplace(stream, numbers.size()).first->second;
    fprintf(log_file(),
            R"({"pid": %d, "stream": %zu, "priority": %d, "graph": %zu, "kind": "%s"%s})", getpid(),
            number, stream->priority, size_t(graph), kind, rest.c_str());
    fputc('\n', log_file());
    fflush(log_file());
}

std::string describe_kernel(const void *function, uint64_t blocks, unsigned threads) {
    static auto &names = *new std::map<const void *, std::string>;
    std::string &name = names[function];
    if (name.empty())
        name = look_up(function);
    return R"(, "name": ")" + name + R"(", "blocks": )" + std::to_string(blocks) +
           R"(, "threads": )" + std::to_string(threads);
}

} // namespace

void log_kernel(const Stream *stream, const void *function, const Kernel &kernel) {
    uint64_t blocks = uint64_t(kernel.grid.x) * kernel.grid.y * kernel.grid.z;
    if (log_file())
        write_line(stream, "kernel", graph_recorded_on(stream),
                   describe_kernel(function, blocks, kernel.threads));
}

void log_busy_blocks(const Stream *stream, const void *function, const Grid &grid) {
    if (log_file() && grid.copying_blocks)
        write_line(stream, "busy", 0,
                   describe_kernel(function, grid.copying_blocks, grid.kernel.threads));
}

void log_work(const Stream *stream, const char *kind, uint64_t size) {
    if (log_file())
        write_line(stream, kind, graph_recorded_on(stream), R"(, "size": )" + std::to_string(size));
}

void log_traffic(const Identity &from, const Identity &to, const char *way, uint64_t bytes) {
    static FILE *file = open_log("GRAMLINE_EMU_TRAFFIC");
    if (!file)
        return;
    fprintf(
        file,
        R"({"from": %d, "to": %d, "from_host": "%s", "to_host": "%s", "way": "%s", "bytes": %zu})"
        "\n",
        from.worker, to.worker, from.host, to.host, way, size_t(bytes));
    fflush(file);
}

void log_replay(const Stream *stream, uint64_t graph) {
    if (log_file())
        write_line(stream, "replay", 0, R"(, "size": )" + std::to_string(graph));
}

} // namespace emu
