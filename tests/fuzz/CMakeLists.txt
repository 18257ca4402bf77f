option(GRAMLINE_FUZZ "Link the fuzz targets; tests/fuzz/run.sh gives the flags that they need" OFF)

# Every build compiles them, so that they follow the code that they test.
file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
add_library(gl_fuzzing STATIC fuzzer.c mutate.c mutate_json.c mutate_message.c overlay.c rig.c)
target_link_libraries(gl_fuzzing PUBLIC gl_launch)
target_compile_definitions(gl_fuzzing PUBLIC GL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
if(NOT GRAMLINE_FUZZ)
  add_library(gl_fuzz_targets OBJECT ${targets} reference_as_cpu.c)
  target_link_libraries(gl_fuzz_targets PRIVATE gl_fuzzing)
  return()
endif()

foreach(source ${targets})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE gl_fuzzing -fsanitize=fuzzer)
endforeach()

function(leave_out library pattern)
  get_target_property(sources ${library} SOURCES)
  list(FILTER sources EXCLUDE REGEX ${pattern})
  set_target_properties(${library} PROPERTIES SOURCES "${sources}")
endfunction()
leave_out(gl_launch "/launch/(commands|bench|transcribe|job)/")
leave_out(gl_coordinator "/coordinator/server/")
leave_out(gl_kernels "gl_cpu_|/kernels/cpu/")
target_sources(gl_kernels PRIVATE reference_as_cpu.c)

# Optimising the rest would take longer than it saves. These loop over weights, and their branches
# say as little of an input as the mutators' do.
set(untraced -fno-sanitize=fuzzer-no-link)
target_compile_options(gl_fuzzing PRIVATE ${untraced})
target_compile_options(gl_kernels PRIVATE ${untraced} -O1)
set(model ${PROJECT_SOURCE_DIR}/model/weights)
set_source_files_properties(${model}/tensor.c ${model}/quantize.c ${model}/loader.c
  TARGET_DIRECTORY gl_model PROPERTIES COMPILE_OPTIONS "${untraced};-O1")
