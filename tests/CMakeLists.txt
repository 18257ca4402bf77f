pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# Builds SOURCE as a program in the build's tests folder, linked to the remaining arguments.
function(gramline_test_program name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE GL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

# Builds SOURCE as a cmocka program linked to the remaining arguments, and registers it.
function(gramline_unit_test source)
  get_filename_component(name ${source} NAME_WE)
  gramline_test_program(${name} ${source} PkgConfig::CMOCKA ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
