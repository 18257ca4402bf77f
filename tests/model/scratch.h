/* scratch.h: a temporary folder for each test, and the files that model tests put in it. */
#ifndef GL_TESTS_MODEL_SCRATCH_H
#define GL_TESTS_MODEL_SCRATCH_H
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/memory.h"
#include "model/cost/costs.h"
#include "model/family.h"
#include "model/model.h"
#include "model/tables.h"
#include "model/tensors.h"

#define TINY GL_SOURCE_DIR "/tests/fixtures/longcat-tiny"
#define LITE GL_SOURCE_DIR "/model/longcat/configs/longcat-flash-lite.json"
#define CHAT GL_SOURCE_DIR "/model/longcat/configs/longcat-flash-chat.json"

/* The test runs in a new, empty folder. */
#define SCRATCH_TEST(test) cmocka_unit_test_setup_teardown(test, enter_scratch, leave_scratch)
int enter_scratch(void **state);
int leave_scratch(void **state);

/* Parses JSON that is written with single quotes. */
json_t *parse(const char *text);
void write_bytes(const char *path, const void *data, size_t bytes);
void write_text(const char *path, const char *text);
/* Writes config.json: the file `base`, with the fields of `changes` replaced. */
void write_config(const char *base, const char *changes);
void write_safetensors(const char *path, const json_t *header, const void *data, size_t bytes);

gl_model *open_model(const char *name, bool random_weights);
void expect_refusal(const char *name, bool random_weights, const char *message);
/* Fails on a NaN too. */
void expect_near(double value, double wanted, double tolerance);

#endif
