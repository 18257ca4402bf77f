/* piece.h: a block's work on one piece of a long clip; see model/clip.h. */
#ifndef GL_MODEL_FAMILIES_PARAKEET_PIECE_H
#define GL_MODEL_FAMILIES_PARAKEET_PIECE_H
#include "model/families/parakeet/conformer.h"

/* Returns how many rows a piece needs in `qkv` and `mixed`, besides its own. */
uint32_t gl_piece_extra_rows(const gl_parakeet_config *config);
/* Returns the bytes that one block keeps from one piece to the next. */
size_t gl_piece_kept_bytes(const gl_parakeet_config *config, gl_dtype act);

typedef struct {
    gl_clip_part part;
    int64_t start; /* of the frames that enter the block */
    float *x;      /* that frame's row; the block's output starts as many rows before as it lags */
    void *qkv, *mixed, *kept;
    gl_positions positions;
} gl_piece;

void gl_run_piece(const gl_conformer *block, const gl_conformer_work *work, const gl_piece *piece);

#endif
