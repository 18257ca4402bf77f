pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET libprotobuf-c)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET openssl)
pkg_check_modules(ZLIB REQUIRED IMPORTED_TARGET zlib)
find_library(GRPC_LIBRARY grpc REQUIRED)
find_library(GPR_LIBRARY gpr REQUIRED)
find_program(PROTOC protoc REQUIRED)
find_program(PROTOC_GEN_C protoc-gen-c REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
file(GLOB protos CONFIGURE_DEPENDS *.proto)
set(generated ${PROJECT_BINARY_DIR}/generated)

# protobuf-c ends a string at its first NUL. So the C binding sees users' text as `bytes`, which is
# the same on the wire. That is `text`, `arguments`, and every string of a Request or a Message but
# `attention` and `name`. Fields of those names in other messages go with them.
file(READ inference.proto text)
string(REGEX MATCH "\nmessage Request {.*\nmessage Message {[^}]*}" text "${text}")
string(REGEX MATCHALL "string [a-z0-9_]+ =" users_text "${text}")
list(TRANSFORM users_text REPLACE "string (.*) =" "\\1")
list(REMOVE_ITEM users_text attention name)
list(APPEND users_text text arguments)
list(JOIN users_text "|" users_text)
foreach(proto ${protos})
  get_filename_component(name ${proto} NAME_WE)
  file(READ ${proto} text)
  string(REGEX REPLACE "string (${users_text}) =" "bytes \\1 =" text "${text}")
  # A public file imports another by its bare name.
  string(REGEX REPLACE "import \"([a-z_]+\\.proto)" "import \"proto/\\1" text "${text}")
  file(GENERATE OUTPUT ${generated}/proto/${name}.proto CONTENT "${text}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${proto})
  add_custom_command(
    OUTPUT ${generated}/proto/${name}.pb-c.c ${generated}/proto/${name}.pb-c.h
    COMMAND ${PROTOC} --plugin=${PROTOC_GEN_C} -I${generated} --c_out=${generated}
            ${generated}/proto/${name}.proto
    DEPENDS ${generated}/proto/${name}.proto)
  list(APPEND sources ${generated}/proto/${name}.pb-c.c)
endforeach()

# Reflection describes the public files as they are written.
file(READ reflection.proto text)
string(REPLACE "package grpc.reflection.v1;" "package grpc.reflection.v1alpha;" text "${text}")
file(GENERATE OUTPUT ${generated}/alpha/reflection_v1alpha.proto CONTENT "${text}")
file(GLOB public RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.proto)
list(REMOVE_ITEM public control.proto outline.proto)
list(APPEND public ${generated}/alpha/reflection_v1alpha.proto)
add_custom_command(
  OUTPUT ${generated}/proto/descriptor_set.c
  COMMAND ${PROTOC} -I. -I${generated}/alpha --include_source_info
          -o${generated}/proto/descriptor_set.bin ${public}
  COMMAND ${CMAKE_COMMAND} -DNAME=descriptor_set -DINPUT=${generated}/proto/descriptor_set.bin
          -DOUTPUT=${generated}/proto/descriptor_set.c -P embed.cmake
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS ${public} embed.cmake)
list(APPEND sources ${generated}/proto/descriptor_set.c)

add_library(gl_proto STATIC ${sources})
target_include_directories(gl_proto SYSTEM PUBLIC ${generated})
target_link_libraries(gl_proto PUBLIC gl_base PkgConfig::PROTOBUF_C PkgConfig::CRYPTO
  PkgConfig::ZLIB ${GRPC_LIBRARY} ${GPR_LIBRARY})
