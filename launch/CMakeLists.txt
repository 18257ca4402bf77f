# The program carries this library inside itself, so that one copied file is all that a host needs.
add_library(gl_loopback MODULE job/preload/loopback.c)
target_compile_options(gl_loopback PRIVATE -fno-sanitize=all)
target_link_options(gl_loopback PRIVATE -fno-sanitize=all -s)
set_target_properties(gl_loopback PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(embedded ${PROJECT_BINARY_DIR}/generated/loopback_library.c)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DNAME=loopback_library -DINPUT=$<TARGET_FILE:gl_loopback>
          -DOUTPUT=${embedded} -P ${PROJECT_SOURCE_DIR}/proto/embed.cmake
  DEPENDS gl_loopback ${PROJECT_SOURCE_DIR}/proto/embed.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/(main|preload/loopback)\\.c$")
add_library(gl_launch STATIC ${sources} ${embedded})
# Only libcurl's headers are needed here, since hub/client.c loads it on demand.
pkg_check_modules(CURL REQUIRED libcurl>=7.85)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
target_include_directories(gl_launch SYSTEM PRIVATE ${CURL_INCLUDE_DIRS})
target_link_libraries(gl_launch PUBLIC gl_coordinator gl_worker PRIVATE PkgConfig::CRYPTO ${CMAKE_DL_LIBS})
add_executable(gramline main.c)
target_link_libraries(gramline PRIVATE gl_launch)
add_dependencies(gramline gramline-grammar)
