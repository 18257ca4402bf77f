find_package(MPI REQUIRED COMPONENTS C)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/nccl_[^/]*$") # part of the CUDA module
add_library(gl_parallel STATIC ${sources})
target_link_libraries(gl_parallel PUBLIC gl_base gl_proto gl_kernels PRIVATE MPI::MPI_C)
