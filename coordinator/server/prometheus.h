/* prometheus.h: an engine's figures in Prometheus's text format. */
#ifndef GL_COORDINATOR_SERVER_PROMETHEUS_H
#define GL_COORDINATOR_SERVER_PROMETHEUS_H
#include "coordinator/engine/engine.h"

#define GL_PROMETHEUS_TEXT "text/plain; version=0.0.4; charset=utf-8"

/* `engine` is NULL while the model loads. Any thread may call it. The caller frees the page. */
char *gl_metrics_page(const char *model_name, bool ready, gl_engine *engine);

#endif
