#include "model/families/parakeet/piece.h"

#include "base/memory.h"

enum { MOST_KEPT_KEYS = GL_MOST_PIECE_WINDOW + GL_CLIP_GRAIN };

uint32_t gl_piece_extra_rows(const gl_parakeet_config *config) {
    return GL_MAX(MOST_KEPT_KEYS, config->taps);
}

size_t gl_piece_kept_bytes(const gl_parakeet_config *config, gl_dtype act) {
    size_t reach = config->speech.filter_reach, size = gl_dtype_size(act);
    return config->width * ((GL_MOST_PIECE_WINDOW + reach) * sizeof(float) +
                            (3 * (size_t)MOST_KEPT_KEYS + 4 * reach) * size);
}

/* A strip is a buffer whose rows are consecutive frames. */
typedef struct {
    char *rows;
    int64_t first; /* the frame of row 0 */
    size_t row_bytes;
} strip;

static void *at(strip buffer, int64_t frame) {
    return buffer.rows + (frame - buffer.first) * (int64_t)buffer.row_bytes;
}

typedef struct {
    gl_device *device;
    gl_clip_part part;
    char *kept; /* the next to use */
} carrier;

/* Puts the last piece's last `count` frames before this one's, which begin at `start`, and keeps
 * what are now the last. Frames outside the clip are moved too, and never read. */
static void carry(carrier *self, strip buffer, int64_t start, uint32_t count) {
    gl_device *device = self->device;
    size_t bytes = count * buffer.row_bytes;
    if (bytes == 0)
        return;
    device->copy(device, GL_STREAM_MAIN, at(buffer, start - count), self->kept, bytes);
    device->copy(device, GL_STREAM_MAIN, self->kept,
                 at(buffer, start + self->part.piece_frames - count), bytes);
    self->kept += bytes;
}

static gl_frame_range piece_from(gl_clip_part part, int64_t start) {
    return gl_frames_within(part, start, start + part.piece_frames);
}

/* Returns the frames from `first` to `after` past the end of `frames`, as a clip of their own. */
static gl_clip_span surroundings(gl_clip_part part, strip buffer, int64_t first,
                                 gl_frame_range frames, uint32_t after) {
    gl_frame_range seen =
        gl_frames_within(part, first, (int64_t)frames.first + frames.count + after);
    return (gl_clip_span){
        .first_row = (uint32_t)(seen.first - buffer.first), .rows = seen.count, .mask = part.mask};
}

void gl_run_piece(const gl_conformer *block, const gl_conformer_work *work, const gl_piece *piece) {
    gl_clip_part part = piece->part;
    uint32_t left = part.mask.left, right = part.mask.right;
    uint32_t reach = work->config->speech.filter_reach, keys = left + right + GL_CLIP_GRAIN;
    int64_t entering = piece->start, attending = entering - right, leaving = attending - reach;
    if (entering + part.piece_frames <= 0 || leaving >= gl_frames_of(part.mel_frames))
        return;
    size_t row = work->config->width * gl_dtype_size(work->device->dtype);
    strip x = {(char *)piece->x, entering, work->config->width * sizeof(float)};
    carrier carried = {work->device, part, piece->kept};

    strip qkv = {piece->qkv, entering - keys, 3 * row}, mixed = {piece->mixed, qkv.first, row};
    gl_frame_range frames = piece_from(part, entering);
    if (frames.count > 0)
        gl_conformer_open(block, work, at(x, frames.first), at(qkv, frames.first), frames.count);
    carry(&carried, x, entering, right);
    carry(&carried, qkv, entering, keys);

    strip glu = {piece->qkv, leaving - reach, 2 * row};
    frames = piece_from(part, attending);
    if (frames.count > 0) {
        /* Starting at a whole grain, attention gives the bits that the whole clip would. */
        uint32_t first = frames.first - GL_MIN(frames.first, left);
        gl_clip_span clip = surroundings(part, qkv, first - first % GL_CLIP_GRAIN, frames, right);
        gl_conformer_attend(block, work, mixed.rows, qkv.rows, piece->positions, &clip, 1);
        gl_conformer_gate(block, work, at(x, frames.first), at(mixed, frames.first),
                          at(glu, frames.first), frames.count);
    }
    carry(&carried, x, attending, reach);
    carry(&carried, glu, attending, 2 * reach);

    mixed.first = glu.first;
    frames = piece_from(part, leaving);
    if (frames.count > 0) {
        gl_clip_span clip = surroundings(part, glu, (int64_t)frames.first - reach, frames, reach);
        gl_conformer_convolve(block, work, mixed.rows, glu.rows, &clip, 1);
        gl_conformer_close(block, work, at(x, frames.first), at(mixed, frames.first), frames.count);
    }
}
