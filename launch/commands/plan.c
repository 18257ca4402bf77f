/* plan.c: shows where a model would go, and whether it fits, without starting a worker. */
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/options.h"
#include "launch/commands/commands.h"
#include "launch/commands/plan_report.h"
#include "launch/job/cluster_flags.h"

static bool fits_quantized(gl_cluster_flags flags, const gl_machine *machine) {
    gl_model *model;
    gl_error ignored;
    flags.weights.quantize = GL_QUANTIZE_INT8;
    if (gl_open_model_to_plan(&flags, &model, &ignored) != GL_OK)
        return false;
    gl_deploy_options options = gl_deploy_options_of(&flags);
    gl_sizing sizing =
        gl_fit_sizing(model, machine->gpus, &options, machine->workers, flags.workers);
    gl_layout_request request = gl_sizing_request(&sizing);
    request.workers = machine->workers;
    request.worker_count = flags.workers;
    gl_layout layout;
    gl_layout_find_fit(&request, &layout);
    gl_sizing_free(&sizing);
    gl_model_close(model);
    return layout.fits;
}

static gl_status print_choice(const gl_cluster_flags *flags, const gl_planning *planning,
                              const gl_machine *machine, bool as_json, gl_error *err) {
    const gl_layout_request *request = &planning->request;
    GL_TRY(gl_layout_check_grid(request, err));
    gl_plan plan = {machine, planning->sizing, &request->speeds,
                    .layout = gl_layout_choose(request)};
    if (!plan.layout.fits) {
        plan.verdict = gl_layout_explain(request, &plan.layout);
        plan.fits_quantized = fits_quantized(*flags, machine);
    }
    (as_json ? gl_plan_print_json : gl_plan_print_text)(&plan);
    free(plan.layout.shares);
    return GL_OK;
}

static gl_status print_plan(const gl_cluster_flags *flags, const gl_model *model,
                            const gl_machine *machine, bool as_json, gl_error *err) {
    gl_deploy_options options = gl_deploy_options_of(flags);
    GL_TRY(gl_check_options(model, &options, err));
    gl_sizing sizing =
        gl_fit_sizing(model, machine->gpus, &options, machine->workers, flags->workers);
    if (sizing.model != model)
        gl_log("leaving out the draft layer: %s", sizing.no_draft_layer);
    gl_planning *planning = gl_planning_create(
        &sizing, gl_machine_workers(machine, flags->workers, flags->device.threads));
    gl_status status = print_choice(flags, planning, machine, as_json, err);
    gl_planning_destroy(planning);
    gl_sizing_free(&sizing);
    return status;
}

static gl_status plan(gl_cluster_flags *flags, const gl_machine_flags *machine_flags, bool as_json,
                      gl_error *err) {
    if (flags->hostfile)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "plan asks no host; describe them with --per-host and --host-memory");
    flags->workers = gl_workers_or_stages(flags);
    GL_TRY(gl_check_workers(flags, err));
    gl_machine machine;
    GL_TRY(gl_describe_machine(machine_flags, flags->device.device, flags->workers, &machine, err));
    gl_model *model = NULL;
    gl_status status = gl_open_model_to_plan(flags, &model, err);
    if (status == GL_OK)
        status = print_plan(flags, model, &machine, as_json, err);
    gl_model_close(model);
    free(machine.workers);
    return status;
}

int gl_plan_main(int argc, char **argv) {
    gl_cluster_flags flags = {0};
    gl_machine_flags machine = {0};
    bool as_json = false;
    const gl_option options[] = {
        GL_MACHINE_OPTIONS(machine),
        {"--json", NULL, "print one line of JSON", .flag = &as_json},
        GL_CLUSTER_OPTIONS(flags),
    };
    const gl_command command = {
        "Shows whether a model fits, and what each worker of `serve` would hold. It needs only\n"
        "config.json and opens no device. Without --gpu or --memory it plans for this host's CPU.\n"
        "There is one lane unless --workers says otherwise.",
        "gramline plan model/longcat/configs/longcat-flash-lite.json --gpu h100\n"
        "gramline plan model/longcat/configs/longcat-flash-chat.json --gpu h100 --workers 32",
        options, GL_COUNT(options)};
    int exit_status;
    if (!gl_parse_options(&command, argc, argv, &exit_status))
        return exit_status;
    gl_error err;
    return plan(&flags, &machine, as_json, &err) == GL_OK ? GL_EXIT_OK : gl_failed_to_start(&err);
}
