/* rig.h: a coordinator and one worker in this process, joined by a pair of sockets. */
#ifndef GL_TESTS_FUZZ_RIG_H
#define GL_TESTS_FUZZ_RIG_H
#include "coordinator/api/request/check.h"

typedef struct {
    const gl_model *model;
    const gl_tokenizer *tokenizer;
    const gl_chat *chat;
    gl_api_request defaults;
    void (*work)(int socket); /* on a thread of its own; it closes the socket */
    void (*use)(gl_engine *engine, const gl_api_request *defaults);
} fuzz_rig;

typedef enum { FUZZ_NOT_LOADED, FUZZ_WORKER_FAILED, FUZZ_SERVED } fuzz_outcome;

fuzz_outcome fuzz_rig_run(const fuzz_rig *rig);
/* The worker that ships, on the reference kernels. */
void fuzz_work(int socket);
/* Takes a few short requests through, whatever the model. */
void fuzz_send_requests(gl_engine *engine, const gl_api_request *defaults);

/* Opens and plans a model, and serves it if it is small. */
void fuzz_use_model(const char *folder, const gl_model_options *options);
/* Whether a path stays under the folder that it starts from. */
bool fuzz_stays_inside(const char *path);

#endif
