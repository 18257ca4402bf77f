if(NOT GRAMLINE_HAS_CUDA OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})

# Kernels call fmaf in their inner loops, which is a library call without these.
include(CheckCSourceRuns)
check_c_source_runs([[
  int main(void) { return !(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")); }
]] GRAMLINE_EMULATOR_AVX2)
if(GRAMLINE_EMULATOR_AVX2)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-mavx2;-mfma>")
endif()

# Sanitizers watch the product's code. Watching the emulator too would only slow it.
function(emulator_library name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(${name} STATIC ${sources})
  target_compile_options(${name} PRIVATE -O2 -fno-sanitize=all -fno-strict-aliasing)
  set_target_properties(${name} PROPERTIES UNWATCHED ON)
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()
emulator_library(gl_emulator core)
emulator_library(gl_cuda_doubles doubles gl_emulator Threads::Threads)

# Has the C++ compiler build the .cu files among TARGET's sources, against the twins.
function(emulate_kernels target)
  get_target_property(kernels ${target} SOURCES)
  list(FILTER kernels INCLUDE REGEX "\\.cu$")
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-strict-aliasing;-Wno-unknown-pragmas;-Wno-psabi>")
  target_include_directories(${target} BEFORE PRIVATE twins)
endfunction()

file(GLOB back_end CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/kernels/cuda/*.c ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu
  ${PROJECT_SOURCE_DIR}/parallel/transport/nccl_*.c ${PROJECT_SOURCE_DIR}/parallel/transport/nccl_*.cu)
add_library(gramline-cuda-emulated MODULE ${back_end})
emulate_kernels(gramline-cuda-emulated)
target_link_libraries(gramline-cuda-emulated PRIVATE gl_base gl_cuda_doubles)
target_link_options(gramline-cuda-emulated PRIVATE
  LINKER:--no-undefined,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

function(emulated_kernel_table name)
  add_test(NAME kernel_table_emulated_${name}
    COMMAND ${PROJECT_SOURCE_DIR}/tests/emulated-gpu $<TARGET_FILE:kernel_table> --device cuda)
  set_tests_properties(kernel_table_emulated_${name} PROPERTIES
    ENVIRONMENT "GRAMLINE_BUILD=${PROJECT_BINARY_DIR};${ARGN}" TIMEOUT 600)
endfunction()
emulated_kernel_table(forward GRAMLINE_EMU_THREADS=forward)
emulated_kernel_table(reversed GRAMLINE_EMU_THREADS=reversed GRAMLINE_EMU_STREAMS=eager)
emulated_kernel_table(sm80 GRAMLINE_EMU_CAPABILITY=8.0)
emulated_kernel_table(sm89 GRAMLINE_EMU_CAPABILITY=8.9)

add_library(gl_twin_probes STATIC checks/twin_probes.cpp)
emulate_kernels(gl_twin_probes)
target_link_libraries(gl_twin_probes PRIVATE gl_emulator)
set(tensor_maps ${PROJECT_SOURCE_DIR}/kernels/cuda/tma.c)
add_executable(ptx_check checks/ptx_check.cu ${tensor_maps})
target_link_libraries(ptx_check PRIVATE gl_twin_probes CUDA::cudart)
add_test(NAME ptx_check COMMAND ptx_check)
set_tests_properties(ptx_check PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 60)

add_executable(test_emulator checks/test_emulator.cpp checks/kernel_faults.cpp
  checks/pipeline_faults.cpp checks/stream_faults.cpp checks/nccl_faults.cpp ${tensor_maps})
emulate_kernels(test_emulator)
target_link_libraries(test_emulator PRIVATE gl_cuda_doubles)
add_test(NAME test_emulator COMMAND test_emulator)
set_tests_properties(test_emulator PROPERTIES TIMEOUT 300)

add_library(gl_thread_workers STATIC checks/thread_workers.c)
target_link_libraries(gl_thread_workers PUBLIC gl_kernels)
gramline_unit_test(checks/test_nccl_links.c gl_thread_workers)
gramline_unit_test(checks/test_nccl_exchanges.c gl_thread_workers)
set(emulated GRAMLINE_CUDA_MODULE=$<TARGET_FILE:gramline-cuda-emulated> GRAMLINE_CUDA_WGMMA=1)
set_tests_properties(test_nccl_exchanges PROPERTIES ENVIRONMENT "${emulated}")
set_tests_properties(test_nccl_links PROPERTIES ENVIRONMENT "${emulated};GRAMLINE_NCCL_DEVICE=0")
add_test(NAME test_nccl_abort_hangs COMMAND test_nccl_links names_the_stage_before)
set_tests_properties(test_nccl_abort_hangs PROPERTIES
  ENVIRONMENT "${emulated};GRAMLINE_NCCL_DEVICE=0;GRAMLINE_EMU_HANGING_RANK=3" TIMEOUT 300)

gramline_unit_test(checks/test_cuda_scratch.c gl_kernels)
set_tests_properties(test_cuda_scratch PROPERTIES
  ENVIRONMENT "${emulated};GRAMLINE_EMU_SMS=132")

gramline_unit_test(checks/test_cuda_attention.c gl_kernel_cases)
set_tests_properties(test_cuda_attention PROPERTIES ENVIRONMENT "${emulated}")
