file(GLOB sources CONFIGURE_DEPENDS *.c *.cu
  ${PROJECT_SOURCE_DIR}/parallel/transport/nccl_*.c ${PROJECT_SOURCE_DIR}/parallel/transport/nccl_*.cu)
add_library(gramline-cuda MODULE ${sources})
target_include_directories(gramline-cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(gramline-cuda PRIVATE gl_base CUDA::cudart CUDA::cublas CUDA::cublasLt
  ${NCCL_LIBRARY})
target_link_options(gramline-cuda PRIVATE LINKER:--as-needed)
