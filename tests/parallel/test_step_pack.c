/* The writer of steps, against protobuf-c. Messages are filled through their descriptors, so a new
 * field that the writer lacks fails here. */
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "parallel/control/step_pack.h"
#include "tests/support/testing.h"

enum { ITEMS = 3 };

static ProtobufCMessage *fill(const ProtobufCMessageDescriptor *type, uint64_t *dice);

/* Numbers have every length from 0 to 32 bits. */
static void fill_item(const ProtobufCFieldDescriptor *field, void *items, size_t index,
                      uint64_t *dice) {
    uint64_t random = gl_random(++*dice, 0);
    uint32_t number = (uint32_t)(random >> 32 >> random % 33);
    if (field->type == PROTOBUF_C_TYPE_MESSAGE)
        ((ProtobufCMessage **)items)[index] = fill(field->descriptor, dice);
    else if (field->type == PROTOBUF_C_TYPE_BYTES)
        ((ProtobufCBinaryData *)items)[index] =
            (ProtobufCBinaryData){sizeof random, memcpy(gl_alloc(1, 8), &random, sizeof random)};
    else if (field->type == PROTOBUF_C_TYPE_UINT64 || field->type == PROTOBUF_C_TYPE_FIXED64)
        ((uint64_t *)items)[index] = random;
    else
        memcpy((uint32_t *)items + index, &number, sizeof number);
}

static ProtobufCMessage *fill(const ProtobufCMessageDescriptor *type, uint64_t *dice) {
    char *message = gl_alloc(1, type->sizeof_message);
    protobuf_c_message_init(type, message);
    for (size_t i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        void *items = message + field->offset;
        size_t count = 1;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            count = *(size_t *)(message + field->quantifier_offset) = 1 + ++*dice % ITEMS;
            items = *(void **)items = gl_alloc(count, sizeof(ProtobufCBinaryData));
        }
        for (size_t j = 0; j < count; j++)
            fill_item(field, items, j, dice);
    }
    return (ProtobufCMessage *)message;
}

static void expect_equal(const ProtobufCMessage *left, const ProtobufCMessage *right) {
    size_t size = protobuf_c_message_get_packed_size(left);
    assert_int_equal(protobuf_c_message_get_packed_size(right), size);
    uint8_t *bytes = gl_alloc(2, size);
    protobuf_c_message_pack(left, bytes);
    protobuf_c_message_pack(right, bytes + size);
    assert_memory_equal(bytes, bytes + size, size);
    free(bytes);
}

static void expect_brief(const Gramline__Control__Lane *got, const Gramline__Control__Lane *sent) {
    assert_int_equal(got->n_spans, sent->n_spans);
    for (size_t i = 0; i < sent->n_spans; i++) {
        Gramline__Control__Span brief = *sent->spans[i];
        brief.n_pages = brief.n_snapshots = 0;
        brief.scored_top_logprobs = brief.state_slot = 0;
        brief.follows = brief.next_token = 0;
        brief.sampling = NULL;
        expect_equal(&got->spans[i]->base, &brief.base);
    }
}

static void expect_size(const Gramline__Control__Lane *got, const Gramline__Control__Lane *sent) {
    gl_lane_size size = gl_size_of_lane(got), expected = gl_size_of_lane(sent);
    assert_memory_equal(&size, &expected, sizeof size);
    assert_int_equal(size.sequences, sent->n_spans);
    assert_int_equal(got->n_spans + got->n_state_copies, 0);
}

static void expect_step(gl_packed_step *packed, size_t lane, const Gramline__Control__Step *sent) {
    struct iovec parts[GL_STEP_PARTS];
    gl_packed_step_parts(packed, lane, parts);
    uint8_t *bytes = gl_alloc(packed->capacity, 1), *end = bytes;
    for (int i = 0; i < GL_STEP_PARTS; i++)
        end = mempcpy(end, parts[i].iov_base, parts[i].iov_len);
    Gramline__Control__ToWorker *message =
        gramline__control__to_worker__unpack(NULL, (size_t)(end - bytes), bytes);
    assert_non_null(message);
    Gramline__Control__Step got = *message->step;
    assert_int_equal(got.n_lanes, sent->n_lanes);
    for (size_t i = 0; i < got.n_lanes; i++)
        if (i == lane)
            expect_equal(&got.lanes[i]->base, &sent->lanes[i]->base);
        else
            (packed->only_sizes ? expect_size : expect_brief)(got.lanes[i], sent->lanes[i]);
    got.lanes = sent->lanes;
    expect_equal(&got.base, &sent->base);
    gramline__control__to_worker__free_unpacked(message, NULL);
    free(bytes);
}

static void a_worker_gets_its_lane_whole_and_the_others_in_brief(void **state) {
    (void)state;
    gl_packed_step packed = {0};
    for (uint64_t seed = 0; seed < 200; seed++) {
        Gramline__Control__Step *step = (Gramline__Control__Step *)fill(
            &gramline__control__step__descriptor, &(uint64_t){seed << 20});
        for (size_t i = 0; i < step->n_lanes; i++) { /* only the writer fills in a lane's size */
            Gramline__Control__Lane *lane = step->lanes[i];
            lane->rows = lane->sequences = lane->prompts = lane->loras = 0;
        }
        packed.only_sizes = seed % 2;
        gl_step_pack(&packed, step);
        for (size_t lane = 0; lane < step->n_lanes; lane++)
            expect_step(&packed, lane, step);
        gramline__control__step__free_unpacked(step, NULL);
    }
    gl_packed_step_free(&packed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_worker_gets_its_lane_whole_and_the_others_in_brief),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
