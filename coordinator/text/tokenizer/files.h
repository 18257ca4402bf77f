/* files.h: the files from which transformers' AutoTokenizer puts a tokenizer together. */
#ifndef GL_COORDINATOR_TEXT_TOKENIZER_FILES_H
#define GL_COORDINATOR_TEXT_TOKENIZER_FILES_H
#include <jansson.h>

#include "base/status.h"

/* The keys of a config that name a special token, in the order that transformers adds them. */
extern const char *const gl_standard_tokens[7];

/* *out is a string without a byte order mark, or NULL where there is no such file. */
gl_status gl_tokenizer_read_text(const char *folder, const char *name, json_t **out, gl_error *err);
/* Adds the fields of a JSON file, if there is one, to `object`. */
gl_status gl_tokenizer_read_fields(const char *folder, const char *name, json_t *object,
                                   gl_error *err);
/* Adds to `config` the fields of tokenizer_config.json, and those of special_tokens_map.json in a
 * checkpoint so old that transformers reads it. */
gl_status gl_tokenizer_read_config(const char *folder, json_t *config, gl_error *err);
/* The text of a token, which a config gives as a string or as an object; NULL if it has none. */
json_t *gl_token_content(json_t *token);
/* Returns a new object with the tokens that a config names, such as eos_token, each as the config
 * has it. */
json_t *gl_named_tokens(json_t *config);

/* Gives a tokenizer.json: the folder's own, or else one made of its vocab.json and merges.txt, with
 * all that the other files add or change. It also has the config's "eos_token", as text, and its
 * "split_special_tokens", and under "made_of" any other files' names. Where the folder has no
 * tokenizer, *out is NULL. Release *out after a failure too. */
gl_status gl_tokenizer_assemble(const char *folder, json_t **out, gl_error *err);
/* The folder's own tokenizer.json, or NULL where it has none. */
gl_status gl_tokenizer_read_json(const char *folder, json_t **out, gl_error *err);

#endif
