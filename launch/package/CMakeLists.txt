# What `cmake --install` copies, and the Debian packages that `cpack` makes of it.
# The program finds its files by the relative paths in base/host/installed.h, so the folders are fixed.
set(root ${PROJECT_SOURCE_DIR})
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME program)

install(TARGETS gramline DESTINATION bin)
install(TARGETS gramline-decode gramline-grammar DESTINATION lib/gramline)
install(DIRECTORY ${root}/launch/demo/ DESTINATION share/gramline/demo PATTERN *.py EXCLUDE
  PATTERN __pycache__ EXCLUDE)
install(PROGRAMS ${root}/launch/slurm.sh DESTINATION share/gramline)
install(DIRECTORY ${root}/launch/deploy DESTINATION share/gramline)
file(GLOB configs CONFIGURE_DEPENDS ${root}/model/*/configs/*.json)
install(FILES ${configs} DESTINATION share/gramline/configs)
file(GLOB protos CONFIGURE_DEPENDS ${root}/proto/*.proto)
list(FILTER protos EXCLUDE REGEX "/(control|outline)\\.proto$") # no client speaks these
install(FILES ${protos} DESTINATION share/gramline/proto)
install(DIRECTORY ${root}/docs DESTINATION share/doc/gramline)
install(FILES ${root}/README.md ${root}/CHANGELOG.md DESTINATION share/doc/gramline)
install(FILES ${root}/LICENSE DESTINATION share/doc/gramline RENAME copyright)

install(FILES ${root}/build-xgrammar/NOTICE DESTINATION share/doc/gramline RENAME NOTICE.xgrammar)

# The program prints these from its option tables each time that it is installed.
set(man ${CMAKE_CURRENT_BINARY_DIR}/gramline.1.gz)
set(completion ${CMAKE_CURRENT_BINARY_DIR}/gramline)
install(CODE "
  execute_process(COMMAND \"$<TARGET_FILE:gramline>\" --help=man COMMAND gzip -9n
    OUTPUT_FILE \"${man}\" COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND \"$<TARGET_FILE:gramline>\" --help=bash
    OUTPUT_FILE \"${completion}\" COMMAND_ERROR_IS_FATAL ANY)")
install(FILES ${man} DESTINATION share/man/man1)
install(FILES ${completion} DESTINATION share/bash-completion/completions)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_PACKAGE_CONTACT "Gramline's maintainers" CACHE STRING "The packages' Maintainer field")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "inference cluster for language and speech models")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_COMPONENTS_ALL program)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PROGRAM_PACKAGE_NAME gramline)
set(CPACK_DEBIAN_PROGRAM_DESCRIPTION
  "Serves models over gRPC from a grid of MPI workers, on CPUs or NVIDIA GPUs.")
set(CPACK_DEBIAN_PROGRAM_PACKAGE_SHLIBDEPS ON)
# It runs mpirun, and loads libcurl on demand.
set(CPACK_DEBIAN_PROGRAM_PACKAGE_DEPENDS "openmpi-bin, libcurl4, ca-certificates")
set(CPACK_DEBIAN_PROGRAM_PACKAGE_SUGGESTS gramline-cuda)

# A package of its own, so that a host with no GPU needs nothing of NVIDIA's. Their libraries are
# only recommended, since they often come from somewhere other than a package.
if(GRAMLINE_HAS_CUDA)
  set_target_properties(gramline-cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS gramline-cuda DESTINATION lib/gramline COMPONENT cuda)
  list(APPEND CPACK_COMPONENTS_ALL cuda)
  set(toolkit ${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR})
  set(CPACK_DEBIAN_CUDA_PACKAGE_NAME gramline-cuda)
  set(CPACK_DEBIAN_CUDA_DESCRIPTION
    "The CUDA back end, which needs CUDA ${CUDAToolkit_VERSION_MAJOR}, cuBLAS and NCCL.")
  set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "gramline (= ${PROJECT_VERSION}), libstdc++6")
  set(CPACK_DEBIAN_CUDA_PACKAGE_RECOMMENDS "cuda-cudart-${toolkit}, libcublas-${toolkit}, libnccl2")
endif()
include(CPack)
