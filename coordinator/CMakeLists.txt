pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET libmicrohttpd)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/(audio/decoder|grammar/process)/") # programs of their own
# -O2 vectorises no loop of unknown length.
set_source_files_properties(audio/features.c PROPERTIES COMPILE_OPTIONS -O3)
add_library(gl_coordinator STATIC ${sources})
target_link_libraries(gl_coordinator PUBLIC gl_base gl_proto PkgConfig::PCRE2 PkgConfig::UTF8PROC
  $<TARGET_NAME_IF_EXISTS:gl_model> $<TARGET_NAME_IF_EXISTS:gl_parallel>
  PRIVATE PkgConfig::MICROHTTPD)

add_subdirectory(audio/decoder)
add_subdirectory(grammar/process)
add_dependencies(gl_coordinator gramline-decode)
