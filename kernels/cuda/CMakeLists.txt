file(GLOB sources CONFIGURE_DEPENDS *.c *.cu
  ${PROJECT_SOURCE_DIR}/parallel/transport/nccl_*.c ${PROJECT_SOURCE_DIR}/parallel/transport/nccl_*.cu)

# Before sm_90 or CUDA 12.8, NCCL's code for GIN keeps a word on the stack.
set(gin_source ${PROJECT_SOURCE_DIR}/parallel/transport/nccl_all_to_all.cu)
list(REMOVE_ITEM sources ${gin_source})
add_library(gl_cuda_gin OBJECT ${gin_source})
set_target_properties(gl_cuda_gin PROPERTIES MAY_USE_STACK ON POSITION_INDEPENDENT_CODE ON)
target_include_directories(gl_cuda_gin SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(gl_cuda_gin PRIVATE gl_base CUDA::cudart)

add_library(gramline-cuda MODULE ${sources} $<TARGET_OBJECTS:gl_cuda_gin>)
target_include_directories(gramline-cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(gramline-cuda PRIVATE gl_base CUDA::cudart CUDA::cublas CUDA::cublasLt
  ${NCCL_LIBRARY})
target_link_options(gramline-cuda PRIVATE LINKER:--as-needed)
