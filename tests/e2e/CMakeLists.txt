# Preloaded into mpirun too, which has no sanitizer's library.
add_library(tripwire MODULE tripwire.c)
target_compile_options(tripwire PRIVATE -fno-sanitize=all)
target_link_options(tripwire PRIVATE -fno-sanitize=all)
set_target_properties(tripwire PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
