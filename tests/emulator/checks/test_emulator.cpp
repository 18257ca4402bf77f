// Each program must pass as it is, in every order, and be caught once its mistake is planted.
#include <regex.h>
#include <string>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/emulator/checks/faults.h"

namespace {

constexpr int wrong_result = 3;

struct Outcome {
    int status;
    std::string errors;
};

Outcome run(const Fault &fault, bool planted, std::initializer_list<const char *> settings) {
    int ends[2];
    must(pipe(ends));
    fflush(stdout);
    pid_t child = fork();
    must(child < 0);
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        rlimit no_core = {};
        setrlimit(RLIMIT_CORE, &no_core);
        alarm(30);
        for (const char *setting : settings)
            if (setting)
                putenv(const_cast<char *>(setting));
        _exit(fault.run(planted) ? 0 : wrong_result);
    }
    close(ends[1]);
    Outcome outcome = {};
    char text[4096];
    for (ssize_t bytes = 0; (bytes = read(ends[0], text, sizeof text)) > 0;)
        outcome.errors.append(text, bytes);
    close(ends[0]);
    waitpid(child, &outcome.status, 0);
    return outcome;
}

bool says(const Outcome &outcome, const char *pattern) {
    regex_t compiled;
    must(regcomp(&compiled, pattern, REG_EXTENDED | REG_NOSUB));
    bool found = regexec(&compiled, outcome.errors.c_str(), 0, nullptr, 0) == 0;
    regfree(&compiled);
    return found;
}

bool expect(bool held, const Fault &fault, const char *otherwise, const Outcome &outcome) {
    if (!held)
        printf("FAIL %s: %s (wait status %#x)\n%s", fault.name, otherwise, outcome.status,
               outcome.errors.c_str());
    return held;
}

bool check(const Fault &fault) {
    for (const char *order : {"GRAMLINE_EMU_THREADS=forward", "GRAMLINE_EMU_THREADS=reversed",
                              "GRAMLINE_EMU_STREAMS=eager"}) {
        Outcome sound = run(fault, false, {order, fault.setting});
        if (!expect(sound.status == 0 && sound.errors.empty(), fault, "a false alarm", sound))
            return false;
    }
    Outcome faulty = run(fault, true, {fault.setting});
    bool caught = fault.report ? faulty.status != 0 && says(faulty, fault.report)
                               : faulty.status == W_EXITCODE(wrong_result, 0);
    return expect(caught, fault, "not caught as expected", faulty);
}

} // namespace

int main() {
    int passed = 0, failed = 0;
    for (const std::vector<Fault> &faults :
         {kernel_faults(), pipeline_faults(), stream_faults(), nccl_faults()})
        for (const Fault &fault : faults)
            ++(check(fault) ? passed : failed);
    printf("%d faults caught, %d checks failed\n", passed, failed);
    return failed != 0;
}
