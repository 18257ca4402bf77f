/* profiler.h: short names for the methods and messages of profiler.proto. */
#ifndef GL_PROTO_PROFILER_H
#define GL_PROTO_PROFILER_H
#include "proto/profiler.pb-c.h"

#define GL_PROFILER_SERVICE "gramline.v1.Profiler"
#define GL_GET_DEPLOYMENT "/" GL_PROFILER_SERVICE "/GetDeployment"
#define GL_GET_STEP_TIMES "/" GL_PROFILER_SERVICE "/GetStepTimes"
#define GL_MEASURE_PEAKS "/" GL_PROFILER_SERVICE "/MeasurePeaks"
#define GL_GET_STEP_LIMIT "/" GL_PROFILER_SERVICE "/GetStepLimit"

enum { GL_STEPS_KEPT = 1 << 15, GL_MOST_SPAN_SHAPES = 1 << 16 };

typedef Gramline__V1__Deployment gl_deployment;
typedef Gramline__V1__GetStepTimesRequest gl_step_times_request;
typedef Gramline__V1__WorkerTimes gl_worker_times;
typedef Gramline__V1__StepTime gl_step_time;
typedef Gramline__V1__Peaks gl_peaks;
typedef Gramline__V1__GetStepLimitRequest gl_step_limit_request;
typedef Gramline__V1__StepLimit gl_step_limit;

#endif
