# Sets GRAMLINE_HAS_CUDA if CUDA 12 or later and NCCL are here, and then turns the CUDA language on.
if(NOT GRAMLINE_CUDA)
  return()
endif()
find_package(CUDAToolkit QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME ENV NCCL_ROOT
  PATH_SUFFIXES include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2
  HINTS ${CUDAToolkit_LIBRARY_DIR} ENV NCCL_HOME ENV NCCL_ROOT PATH_SUFFIXES lib)

set(lacking "")
if(NOT CUDAToolkit_FOUND)
  set(lacking "no CUDA toolkit was found; -DCUDAToolkit_ROOT names its folder")
elseif(CUDAToolkit_VERSION VERSION_LESS 12)
  set(lacking "the CUDA toolkit is ${CUDAToolkit_VERSION}, and 12.0 or later is needed")
elseif(NOT TARGET CUDA::cublas)
  set(lacking "the CUDA toolkit has no cuBLAS")
elseif(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  set(lacking "NCCL was not found; the variable NCCL_HOME names its folder")
endif()
if(lacking)
  if(GRAMLINE_CUDA STREQUAL "REQUIRED")
    message(FATAL_ERROR "The CUDA back end is required, but ${lacking}")
  elseif(CUDAToolkit_FOUND) # whoever has a toolkit most likely wants the back end
    message(WARNING "Building without the CUDA back end: ${lacking}")
  else()
    message(STATUS "Building without the CUDA back end: ${lacking}")
  endif()
  return()
endif()

# The newest is also kept as PTX, which the driver compiles for any later GPU.
if(CUDAToolkit_VERSION VERSION_LESS 12.8)
  set(every_gpu 80-real 90a-real 90-virtual)
else()
  set(every_gpu 80-real 90a-real 100)
endif()
if(NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES ${every_gpu} CACHE STRING "GPUs to build for")
endif()

set(GRAMLINE_HAS_CUDA ON)
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
# Line tables would double the module. For a profiler, configure with CUDAFLAGS=-lineinfo.
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -Xfatbin=-compress-all")
enable_language(CUDA)

set(wanted ${CMAKE_CUDA_ARCHITECTURES})
if(wanted MATCHES "^all") # which would begin with GPUs that lack BF16
  set(wanted ${every_gpu})
elseif(wanted STREQUAL "native")
  set(wanted ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  if(NOT wanted MATCHES "^[0-9]")
    message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES is native, but this host shows no GPU. Name the "
      "GPUs to build for, such as 90.")
  endif()
endif()
foreach(architecture IN LISTS wanted)
  if(NOT architecture MATCHES "^([89]|[1-9][0-9])[0-9]([^0-9]|$)")
    message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES comes to \"${architecture}\", but the kernels "
      "need a GPU of 80 or later. Name such GPUs, or give -DGRAMLINE_CUDA=OFF.")
  endif()
endforeach()
# Only sm_90a has wgmma, without which long prompts take a slower kernel.
list(TRANSFORM wanted REPLACE "^90$" "90a-real;90-virtual")
list(TRANSFORM wanted REPLACE "^90-real$" "90a-real")
set(CMAKE_CUDA_ARCHITECTURES ${wanted})

if(GRAMLINE_WERROR)
  set(no_stack "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:MAY_USE_STACK>>>:,-warn-lmem-usage>")
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-warn-spills${no_stack},-Werror>")
endif()
if(CUDAToolkit_VERSION VERSION_LESS 13) # it calls a variable unused that a braced list uses
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-diag-suppress=177>")
endif()
