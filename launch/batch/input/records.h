/* records.h: cuts a batch's text into records: lines, indented objects, or an array's items.
 * It does not parse them, so a broken record harms no other, and an array may have any length. */
#ifndef GL_LAUNCH_BATCH_INPUT_RECORDS_H
#define GL_LAUNCH_BATCH_INPUT_RECORDS_H
#include <stdbool.h>

#include "base/text.h"

/* A record that is longer than this fails alone. */
enum { GL_MAX_LINE_BYTES = 32 << 20 };

typedef struct {
    gl_text text;    /* it stops growing soon after it is too long */
    uint64_t line;   /* where it starts, from 1 */
    uint64_t number; /* the line that it would have in JSON Lines */
    enum { GL_RECORD_LINE, GL_RECORD_OBJECT, GL_RECORD_ITEM, GL_RECORD_MISSING_END } kind;
} gl_record;

/* Starts zeroed. The owner frees `text.bytes`. */
typedef struct {
    enum { GL_BETWEEN_RECORDS, GL_AFTER_OPENER, GL_WITHIN_RECORD } place;
    gl_record record;
    gl_text_buffer text;
    uint64_t line_breaks, items; /* so far */
    uint64_t folded_breaks;      /* the line breaks so far that lay within objects */
    bool in_array, has_lines;
    char last_byte;

    /* These describe the record that is being read. */
    char opener, last_token;
    int64_t braces, brackets;
    bool quoted, escaped;
} gl_record_reader;

/* Consumes *unread up to the end of a record, and returns whether it reached one.
 * The record lasts until the next call. */
bool gl_record_reader_next(gl_record_reader *records, gl_text *unread, gl_record *record);
/* At the end of the text: call it until it has no more records. */
bool gl_record_reader_finish(gl_record_reader *records, gl_record *record);

#endif
