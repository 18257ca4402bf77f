gramline_test_program(table_bench table_bench.c gl_launch)

gramline_test_program(coordinator_bench coordinator_bench.c gl_launch)
add_test(NAME coordinator_bench_runs
         COMMAND coordinator_bench --sequences 64 --stages 2 --lanes 2 --tokens 2)
set_tests_properties(coordinator_bench_runs PROPERTIES TIMEOUT 300)

file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.c)
gramline_test_program(kernel_bench "${kernel_sources}" gl_kernels m)
add_test(NAME kernel_bench_runs COMMAND kernel_bench --device cpu --small)
set_tests_properties(kernel_bench_runs PROPERTIES TIMEOUT 300)

gramline_test_program(verify_bench verify_bench.c gl_launch)
add_test(NAME verify_bench_runs
         COMMAND verify_bench ${PROJECT_SOURCE_DIR}/tests/fixtures/longcat-odd --context 9 --rounds 1)
set_tests_properties(verify_bench_runs PROPERTIES TIMEOUT 300)
