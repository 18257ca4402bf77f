add_library(scheduler_world STATIC scheduler/fake_grid.c scheduler/world.c)
target_link_libraries(scheduler_world PUBLIC gl_coordinator gl_worker PkgConfig::CMOCKA)
gramline_unit_test(scheduler/test_scheduler.c scheduler_world)
gramline_unit_test(scheduler/test_step_shapes.c scheduler_world)
gramline_unit_test(scheduler/test_prefix_cache.c scheduler_world)
gramline_unit_test(scheduler/test_drafting.c scheduler_world)
gramline_unit_test(scheduler/test_clip_steps.c gl_coordinator)
gramline_unit_test(api/test_request_check.c gl_coordinator)
gramline_unit_test(text/test_reply.c gl_coordinator)
gramline_unit_test(audio/test_memory_budget.c gl_coordinator)

# Tests in tests/e2e drive these programs, and compare them with Hugging Face's libraries.
gramline_test_program(tokenize text/tokenize.c gl_coordinator)
gramline_test_program(prompts text/prompts.c gl_coordinator)
gramline_test_program(features audio/features.c gl_launch)
# A program looks for the decoder beside itself.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
file(CREATE_LINK ../gramline-decode ${PROJECT_BINARY_DIR}/tests/gramline-decode SYMBOLIC)

# The GPU bundle carries this in the place of the decoder, since it has no room for FFmpeg.
gramline_test_program(plain_decode audio/plain_track.c gl_decoder)
