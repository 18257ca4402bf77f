gramline_unit_test(test_layout.c gl_coordinator)
gramline_unit_test(test_control.c gl_parallel)
gramline_unit_test(test_step_pack.c gl_parallel)
gramline_unit_test(test_experts.c gl_parallel)
