/* A stand-in for libcuda.so.1 that only says what it is. MOCK_ variables give its answers. */
#include <stdlib.h>

static int answer(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

int cuInit(unsigned flags) {
    (void)flags;
    return answer("MOCK_INIT", 0);
}

int cuDeviceGetCount(int *count) {
    *count = answer("MOCK_DEVICES", 1);
    return 0;
}

int cuDriverGetVersion(int *version) {
    *version = 11040;
    return 0;
}

int cuGetErrorString(int error, const char **text) {
    (void)error;
    *text = "the mock's description";
    return 0;
}
