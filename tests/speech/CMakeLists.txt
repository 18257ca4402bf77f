gramline_unit_test(test_transcripts.c gl_launch)
gramline_unit_test(test_allowance.c gl_coordinator)

add_executable(features features.c)
target_link_libraries(features PRIVATE gl_launch)
set_target_properties(features PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
# A program looks for the decoder beside itself.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
file(CREATE_LINK ../gramline-decode ${PROJECT_BINARY_DIR}/tests/gramline-decode SYMBOLIC)

add_executable(plain_decode plain_track.c)
target_link_libraries(plain_decode PRIVATE gl_decoder)
set_target_properties(plain_decode PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
