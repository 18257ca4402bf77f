add_library(gl_kernel_cases STATIC trial.c judge.c cases.c dense_cases.c attention_cases.c
                                   expert_cases.c sample_cases.c steps.c gqa_cases.c
                                   recurrent_cases.c residual_cases.c conformer_cases.c
                                   transducer_cases.c fusion_cases.c draft_cases.c)
target_link_libraries(gl_kernel_cases PUBLIC gl_kernels m)

gramline_test_program(kernel_table kernel_table.c gl_kernel_cases)

foreach(path amx avx512 avx512f avx2 portable)
  add_test(NAME kernel_table_${path} COMMAND kernel_table --device cpu)
  set_tests_properties(kernel_table_${path} PROPERTIES ENVIRONMENT GRAMLINE_CPU=${path} TIMEOUT 300)
  if(NOT path STREQUAL portable) # not every host has the others' instructions
    set_tests_properties(kernel_table_${path} PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endforeach()
if(TARGET gl_kernels_amx)
  add_subdirectory(amx_twin)
endif()

gramline_unit_test(test_reference.c gl_kernels m)
gramline_unit_test(test_speech_rules.c gl_kernels)
gramline_unit_test(test_judge.c gl_kernel_cases)

gramline_unit_test(test_cpu_device.c gl_kernels)
gramline_unit_test(test_cpu_blocking.c gl_kernels m)
gramline_unit_test(test_quantized_products.c gl_kernels)
