file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(gl_worker STATIC ${sources})
pkg_check_modules(URING REQUIRED IMPORTED_TARGET liburing)
target_link_libraries(gl_worker PUBLIC gl_model gl_parallel gl_kernels PRIVATE PkgConfig::URING)
