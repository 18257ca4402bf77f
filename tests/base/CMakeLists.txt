gramline_unit_test(test_pool.c gl_base)
gramline_unit_test(test_host_limits.c gl_base)
gramline_unit_test(test_numa.c gl_base)
