pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.5)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(gl_base STATIC ${sources})
target_link_libraries(gl_base PUBLIC Threads::Threads PkgConfig::HWLOC PkgConfig::JANSSON m
  PRIVATE PkgConfig::UTF8PROC PkgConfig::XXHASH)
