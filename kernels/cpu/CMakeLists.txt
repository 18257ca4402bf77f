file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(gl_kernels PRIVATE ${sources})

# simd/ is compiled once for each instruction set, and device.c chooses among them at run time.
file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS simd/*.c)
function(add_cpu_path name)
  add_kernels(${name} ${simd_sources})
  string(TOUPPER ${name} capitals)
  target_compile_definitions(gl_kernels_${name} PRIVATE GL_${capitals})
  target_compile_options(gl_kernels_${name} PRIVATE ${ARGN})
endfunction()

add_cpu_path(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_path(avx2 -mavx2 -mfma)
  add_cpu_path(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mavx512vnni -mfma)
endif()
