/* features BINS FILE: writes the file's features as float32, and logs how long they took. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/audio/features.h"
#include "launch/batch/input/audio.h"

int main(int argc, char **argv) {
    gl_feature_options options = {.bins = argc == 3 ? (uint32_t)strtoul(argv[1], NULL, 10) : 0,
                                  .preemphasis = 0.97F,
                                  .most_seconds = 3 * 3600};
    if (options.bins == 0 || options.bins % 8 != 0) {
        gl_log("usage: features BINS FILE, with a multiple of 8 bins");
        return 2;
    }
    ProtobufCBinaryData file;
    gl_features features = {0};
    gl_error err;
    gl_status status = gl_read_recording(argv[2], &file, &err);
    double began = gl_seconds();
    if (status == GL_OK)
        status =
            gl_features_compute((gl_text){(char *)file.data, file.len}, &options, &features, &err);
    double elapsed = gl_seconds() - began, seconds = features.times.seconds;
    if (status == GL_OK)
        gl_log("%.4f s of audio, heard from %.4f s, in %.4f s: %.0f times real time", seconds,
               features.times.lead, elapsed, seconds / elapsed);
    else
        gl_log("%s", err.message);
    if (features.values)
        fwrite(features.values, options.bins * sizeof(float), features.frames, stdout);
    free(features.values);
    free(file.data);
    return status != GL_OK;
}
