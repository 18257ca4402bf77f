/* Hostfiles, and how many workers go on when hosts are gone. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"
#include "launch/job/hosts.h"
#include "tests/support/testing.h"

static gl_hosts parse(const char *text) {
    int file = memfd_create("hosts", 0);
    char path[32];
    dprintf(file, "%s", text);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    gl_hosts hosts;
    gl_error err;
    assert_int_equal(gl_hosts_read(path, &hosts, &err), GL_OK);
    close(file);
    return hosts;
}

static void the_hosts_that_are_left_take_their_share(void **state) {
    (void)state;
    static const struct {
        const char *text;
        uint32_t workers, without_first;
    } cases[] = {
        {"a slots=8\nb slots=8\n", 16, 8},
        {"a slots=8\nb slots=8\nspare slots=8", 16, 16},
        {"# rack 1\n\n  a\tslots = 4 # slots=9\r\nb max_slots=9 slots=2\n", 6, 2},
        {"a\nb\nc\n", 6, 4},
        {"a slots=1\nb slots=1\n", 8, 4},
        {"a slots=2\n^b slots=2\n", 2, 0},
    };
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        gl_hosts hosts = parse(cases[i].text);
        assert_string_equal(hosts.items[0].name, "a");
        assert_int_equal(gl_hosts_room(&hosts, cases[i].workers), cases[i].workers);
        hosts.items[0].gone = true;
        assert_int_equal(gl_hosts_room(&hosts, cases[i].workers), cases[i].without_first);
        gl_hosts_free(&hosts);
    }
}

static void a_host_that_is_gone_is_not_written(void **state) {
    (void)state;
    gl_hosts hosts = parse("far slots=2\nlocalhost slots=3 # here\n");
    assert_true(gl_hosts_reach_out(&hosts));
    hosts.items[0].gone = true;
    assert_false(gl_hosts_reach_out(&hosts));
    gl_hostfile file;
    gl_error err;
    char text[64] = "";
    assert_int_equal(gl_hostfile_write(&hosts, &file, &err), GL_OK);
    assert_true(pread(file.descriptor, text, sizeof text - 1, 0) > 0);
    assert_string_equal(text, "localhost slots=3 \n");
    close(file.descriptor);
    gl_hosts_free(&hosts);
}

static void a_long_comment_names_no_host(void **state) {
    (void)state;
    char *text = gl_format("a #%5000s\n", "b");
    gl_hosts hosts = parse(text);
    assert_int_equal(hosts.count, 1);
    gl_hosts_free(&hosts);
    free(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_hosts_that_are_left_take_their_share),
        cmocka_unit_test(a_host_that_is_gone_is_not_written),
        cmocka_unit_test(a_long_comment_names_no_host),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
