pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(gl_base STATIC ${sources})
target_link_libraries(gl_base PUBLIC Threads::Threads PkgConfig::JANSSON m PRIVATE PkgConfig::XXHASH)
