/* The control link, over loopback. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "parallel/control/rendezvous.h"
#include "tests/support/testing.h"

enum { RANK = 7, BIG = 3 << 20, SECRET_AT = 33 };

typedef struct {
    gl_ticket ticket;
    gl_control *link;
    gl_error err;
    atomic_bool done;
} caller;

static void *call(void *context) {
    caller *c = context;
    gl_control_connect(&c->ticket, RANK, &c->link, &c->err);
    c->done = true;
    return NULL;
}

/* Returns the coordinator's end, or NULL if the caller is not let in. */
static gl_control *meet(gl_rendezvous *place, caller *c) {
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, call, c), 0);
    gl_control *link = NULL;
    gl_from_worker *message = NULL;
    for (int turns_after = 0; !link && turns_after < 3; turns_after += c->done)
        link = gl_rendezvous_accept(place, 20, &message);
    pthread_join(thread, NULL);
    if (link)
        assert_int_equal(message->join->rank, RANK);
    gl_control_free(message);
    return link;
}

static void only_the_right_ticket_opens_a_link(void **state) {
    (void)state;
    gl_rendezvous *place;
    caller right = {0}, wrong_secret = {0}, wrong_job = {0};
    gl_error err;
    assert_int_equal(gl_rendezvous_open(false, &place, &right.ticket, &err), GL_OK);
    assert_string_equal(strrchr(right.ticket.text, ' '), " 127.0.0.1");
    wrong_secret.ticket = wrong_job.ticket = right.ticket;
    wrong_secret.ticket.text[SECRET_AT] = wrong_job.ticket.text[0] = 'x';

    gl_to_worker *message;
    assert_null(meet(place, &wrong_secret));
    assert_int_equal(gl_control_receive(wrong_secret.link, -1, &message, &err), GL_UNAVAILABLE);
    assert_null(meet(place, &wrong_job));
    assert_contains(wrong_job.err.message, "cannot reach the coordinator");

    gl_control *link = meet(place, &right);
    assert_non_null(link);
    assert_false(gl_control_await_close(right.link, 0));
    gl_control_close(link);
    assert_true(gl_control_await_close(right.link, 20000));
    gl_control_close(right.link);
    gl_control_close(wrong_secret.link);
    gl_rendezvous_close(place);
}

/* Sends a huge result before it reads anything, then reports how long the model's name was. */
static void *talk_before_listening(void *context) {
    gl_control *link = context;
    Gramline__Control__StepResult result = GRAMLINE__CONTROL__STEP_RESULT__INIT;
    result.n_logprobs = BIG;
    result.logprobs = gl_alloc(BIG, sizeof(float));
    result.logprobs[BIG - 1] = -1.5F;
    gl_from_worker message = GRAMLINE__CONTROL__FROM_WORKER__INIT;
    message.kind_case = GRAMLINE__CONTROL__FROM_WORKER__KIND_RESULT;
    message.result = &result;
    gl_to_worker *received = NULL;
    gl_error err;
    if (gl_control_send(link, &message, &err) == GL_OK &&
        gl_control_receive(link, -1, &received, &err) == GL_OK)
        gl_fail(&err, GL_NOT_FOUND, "%zu", strlen(received->setup->model));
    gl_control_send_failure(link, &err);
    gl_control_free(received);
    gl_control_close(link);
    free(result.logprobs);
    return NULL;
}

static gl_from_worker *await_message(gl_control *link) {
    for (;;) {
        gl_from_worker *message;
        gl_error err;
        if (gl_control_collect(link, &message, &err) != GL_OK || message)
            return message;
        struct pollfd interest = gl_control_interest(link);
        assert_int_equal(gl_control_poll(&interest, 1, 0, 20000), 1);
    }
}

static void huge_messages_cross_and_a_final_failure_arrives(void **state) {
    (void)state;
    gl_rendezvous *place;
    caller worker = {0};
    gl_error err;
    assert_int_equal(gl_rendezvous_open(false, &place, &worker.ticket, &err), GL_OK);
    gl_control *link = meet(place, &worker);
    gl_rendezvous_close(place);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, talk_before_listening, worker.link), 0);

    Gramline__Control__Setup setup = GRAMLINE__CONTROL__SETUP__INIT;
    setup.model = memset(gl_alloc(12000001, 1), 'm', 12000000);
    gl_to_worker message = GRAMLINE__CONTROL__TO_WORKER__INIT;
    message.kind_case = GRAMLINE__CONTROL__TO_WORKER__KIND_SETUP;
    message.setup = &setup;
    uint32_t failed;
    assert_int_equal(gl_control_post(&link, 1, &message, &failed, &err), GL_OK);
    free(setup.model);

    gl_from_worker *first = await_message(link), *second = await_message(link);
    assert_true(first && first->result->n_logprobs == BIG &&
                first->result->logprobs[BIG - 1] == -1.5F);
    assert_true(second && strcmp(second->failure->message, "12000000") == 0);
    assert_null(await_message(link));
    gl_control_free(first);
    gl_control_free(second);
    pthread_join(thread, NULL);
    gl_control_close(link);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_right_ticket_opens_a_link),
        cmocka_unit_test(huge_messages_cross_and_a_final_failure_arrives),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
