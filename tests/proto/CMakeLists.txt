gramline_unit_test(test_rpc.c gl_coordinator)
