pkg_check_modules(SOXR REQUIRED IMPORTED_TARGET soxr)
pkg_check_modules(CODECS REQUIRED IMPORTED_TARGET libavformat>=59.27 libavcodec libavutil sndfile)

# -O2 vectorises no loop of unknown length.
set_source_files_properties(sound.c track.c PROPERTIES COMPILE_OPTIONS -O3)
# This is all of the program but the codecs, which the GPU bundle does without.
add_library(gl_decoder OBJECT link.c main.c sound.c)
target_link_libraries(gl_decoder PUBLIC gl_base PkgConfig::SOXR)
add_executable(gramline-decode container.c formats.c part.c rare.c track.c)
target_link_libraries(gramline-decode PRIVATE gl_decoder PkgConfig::CODECS)
