# The AMX path's own source, compiled against software twins of its instructions. A program that
# links these objects gets them in place of the library's, and takes the AMX path on any host.
get_target_property(sources gl_kernels_amx SOURCES)
set(device ${PROJECT_SOURCE_DIR}/kernels/cpu/device.c)
add_library(gl_amx_twin OBJECT ${sources} ${device} tiles.c vectors.c)
target_include_directories(gl_amx_twin PRIVATE .)
target_compile_definitions(gl_amx_twin PRIVATE GL_AMX)
# Vectors of this size take the compiler minutes to optimise.
target_compile_options(gl_amx_twin PRIVATE -Wno-psabi -Og)
# The sanitizers still see every load and store of a tile, since those call memcpy.
set_source_files_properties(tiles.c vectors.c PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
set_source_files_properties(${device} PROPERTIES COMPILE_DEFINITIONS
                                                 gl_find_cpu_features=gl_twin_cpu_features)
target_link_libraries(gl_amx_twin PUBLIC gl_kernels m)

gramline_test_program(kernel_table_amx_twin ../kernel_table.c gl_amx_twin gl_kernel_cases)
add_test(NAME kernel_table_amx_twin COMMAND kernel_table_amx_twin --device cpu)
set_tests_properties(kernel_table_amx_twin PROPERTIES ENVIRONMENT GRAMLINE_CPU=amx TIMEOUT 300)
foreach(name test_quantized_products test_cpu_blocking)
  gramline_test_program(${name}_amx_twin ../${name}.c gl_amx_twin PkgConfig::CMOCKA)
  add_test(NAME ${name}_amx_twin COMMAND ${name}_amx_twin)
  set_tests_properties(${name}_amx_twin PROPERTIES TIMEOUT 300)
endforeach()

# It stands beside the program, because it looks there for the audio decoder.
add_executable(gramline-amx-twin ${PROJECT_SOURCE_DIR}/launch/main.c)
target_link_libraries(gramline-amx-twin PRIVATE gl_amx_twin gl_launch)
