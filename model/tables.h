/* tables.h: a model's n-gram tables: which layer reads which, and how a layer gets its rows.
 *
 * A token reads one row of each table. The rows of all tables are numbered through the stored
 * tensors ("parts"), whose bounds need not be those of the tables. */
#ifndef GL_MODEL_TABLES_H
#define GL_MODEL_TABLES_H
#include "model/family.h"

/* A worker serves rows that are on its device this many at a time. */
enum { GL_TABLE_GATHER_ROWS = 8192 };
/* A worker uses this much memory to read rows from disk, besides its cache of them. */
enum { GL_TABLE_READ_BYTES = 16 << 20 };

/* A range is the tables [first, first + count). */
typedef struct {
    uint32_t first, count;
} gl_table_range;

/* Returns the tables that layers [first_layer, end_layer) read. */
gl_table_range gl_tables_of_layers(const gl_model_info *info, uint32_t first_layer,
                                   uint32_t end_layer);

/* Queues on MAIN the copying of a layer's rows, side by side, into `out`: act [tokens, the layer's
 * tables * table_width]. An FP8 table's scale is applied. */
void gl_gather_table_rows(const gl_step_tables *tables, gl_device *device, uint32_t layer,
                          void *out);

/* Returns the dtype in which workers hold rows when devices compute in `act`. */
gl_dtype gl_model_table_dtype(const gl_model *model, gl_dtype act);
/* Returns whether a checkpoint's unquantized rows become FP8 as they are read. */
bool gl_tables_are_quantized(const gl_model *model);
/* Converts stored elements, at any alignment, to the `dtype` in which workers hold them. */
void gl_convert_table_elements(const gl_model *model, gl_stored_type type, const void *raw,
                               size_t count, gl_dtype dtype, void *out);
/* Reads and converts elements from the checkpoint, or makes random ones. Any thread may call it. */
gl_status gl_read_table_elements(const gl_model *model, const gl_tensor *part, uint64_t first,
                                 size_t count, gl_dtype dtype, void *out, gl_error *err);

/* Fills the model's `tables` while it is being opened. Its checkpoint is not yet checked. */
gl_status gl_open_tables(gl_model *model, gl_error *err);
/* Visits the tables' stored tensors, and their scales if they have any. */
gl_status gl_list_table_tensors(const gl_model *model, gl_visit_tensor_fn *visit, void *context,
                                gl_error *err);

#endif
