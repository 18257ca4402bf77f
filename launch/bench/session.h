/* session.h: finds or starts what a benchmark runs on, and runs its cases there. */
#ifndef GL_LAUNCH_BENCH_SESSION_H
#define GL_LAUNCH_BENCH_SESSION_H
#include "launch/bench/cases.h"
#include "launch/bench/report/report.h"
#include "launch/job/described_machine.h"
#include "launch/job/job.h"
#include "proto/rpc/client.h"

typedef struct {
    gl_cluster_flags cluster;
    gl_machine_flags machine;
    gl_case_list cases;
    gl_request_source source;
    uint32_t runs;
    bool warm_up, limits;
    bool no_design;
    bool compare;   /* a simulation follows each measured run */
    double started; /* in gl_seconds, before the cluster was launched */
    gl_bench_report report;
} gl_session;

/* Each adds to the report, logs any failure, and returns an exit status. */
int gl_session_launched(gl_session *session, gl_launch *launch);
int gl_session_remote(gl_session *session, const gl_rpc_connection *server);
int gl_session_simulated(gl_session *session);

#endif
