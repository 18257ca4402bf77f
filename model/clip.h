/* clip.h: what one step does of a recording: all of it, or a piece.
 *
 * With a local mask a layer can finish a frame once it has seen a few later ones. So a long
 * recording passes through the pipeline in pieces, each layer lagging behind the one before, and
 * a stage keeps only the frames that its layers still need. */
#ifndef GL_MODEL_CLIP_H
#define GL_MODEL_CLIP_H
#include "kernels/key_mask.h"
#include "model/speech.h"

enum {
    GL_MAX_CLIPS = 256,         /* in one step */
    GL_MOST_FULL_FRAMES = 8192, /* a longer clip gets a local mask, unless it asks for another */
    GL_MOST_PIECE_WINDOW = 512, /* left + right */
};

typedef struct {
    uint32_t mel_frames; /* of the whole clip */
    gl_key_mask mask;
    /* These are the frames that enter the first layer. The last pieces start past the clip's end,
     * while later layers catch up. Both are 0 for a whole clip. */
    uint32_t piece_start, piece_frames;
} gl_clip_part;

typedef struct {
    uint32_t first, count;
} gl_frame_range;

static inline gl_key_mask gl_default_mask(uint32_t frames) {
    return frames > GL_MOST_FULL_FRAMES ? (gl_key_mask){GL_MASK_LOCAL, 128, 128}
                                        : (gl_key_mask){GL_MASK_FULL, 0, 0};
}

static inline bool gl_allows_pieces(gl_key_mask mask) {
    return mask.kind == GL_MASK_LOCAL && (uint64_t)mask.left + mask.right <= GL_MOST_PIECE_WINDOW;
}

/* Returns where a piece starts once it has passed this many layers. That may be before the clip
 * does. */
static inline int64_t gl_piece_start(const gl_speech_info *speech, gl_clip_part part,
                                     uint32_t layers) {
    return part.piece_start - (int64_t)layers * (part.mask.right + speech->filter_reach);
}

/* Returns those of the frames from `first` to before `end` that the clip has. */
static inline gl_frame_range gl_frames_within(gl_clip_part part, int64_t first, int64_t end) {
    int64_t frames = gl_frames_of(part.mel_frames);
    first = first < 0 ? 0 : first;
    end = end > frames ? frames : end;
    return first < end ? (gl_frame_range){(uint32_t)first, (uint32_t)(end - first)}
                       : (gl_frame_range){0, 0};
}

/* Returns the frames that come out of this many layers in the part's step. */
static inline gl_frame_range gl_frames_after(const gl_speech_info *speech, gl_clip_part part,
                                             uint32_t layers) {
    if (part.piece_frames == 0)
        return (gl_frame_range){0, gl_frames_of(part.mel_frames)};
    int64_t start = gl_piece_start(speech, part, layers);
    return gl_frames_within(part, start, start + part.piece_frames);
}

/* Returns the mel frames from which `frames` are made: frame t reads those from 8t - 7 to 8t +
 * 7. */
static inline gl_frame_range gl_mel_frames_for(gl_clip_part part, gl_frame_range frames) {
    if (frames.count == 0)
        return frames;
    uint32_t first = frames.first ? (frames.first - 1) * GL_SUBSAMPLING + 1 : 0;
    uint32_t end = (frames.first + frames.count) * GL_SUBSAMPLING;
    return (gl_frame_range){first, (end < part.mel_frames ? end : part.mel_frames) - first};
}

#endif
