set(xgrammar ${PROJECT_SOURCE_DIR}/build-xgrammar)
# This does nothing once launch/setup.sh has run.
execute_process(COMMAND ${PROJECT_SOURCE_DIR}/launch/xgrammar.sh COMMAND_ERROR_IS_FATAL ANY)

add_executable(gramline-grammar main.c xgrammar.cpp)
set_target_properties(gramline-grammar PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
target_include_directories(gramline-grammar SYSTEM PRIVATE ${xgrammar}/include)
target_link_libraries(gramline-grammar PRIVATE ${xgrammar}/libxgrammar.a Threads::Threads)
# The library has no sanitizers, and their allocators do not work within the limit of memory.
set_target_properties(gramline-grammar PROPERTIES UNWATCHED ON LINK_OPTIONS "")
target_compile_options(gramline-grammar PRIVATE -fno-sanitize=all)
