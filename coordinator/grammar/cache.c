#include "coordinator/grammar/cache.h"

#include <openssl/sha.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host/cores.h"
#include "base/memory.h"
#include "coordinator/grammar/link.h"
#include "coordinator/grammar/protocol.h"

/* A caller may hold half of the places, of the bytes and of the compilers. */
enum { PLACES = 256, MOST_MIB = 2048, MOST_COMPILERS = 16 };
enum { WAIT_MILLISECONDS = 50, MOST_WAIT_SECONDS = 120 };

typedef enum { FREE, COMPILING, COMPILED, REFUSED } entry_state;

typedef struct {
    gl_grammar grammar; /* first, so that a holder's pointer is the entry's */
    gl_grammar_cache *cache;
    entry_state state;
    uint8_t key[SHA256_DIGEST_LENGTH], caller[SHA256_DIGEST_LENGTH];
    uint32_t holders;
    uint64_t last_use, bytes;
    gl_error refusal;
} entry;

struct gl_grammar_cache {
    gl_grammar_parent parent;
    uint32_t compilers;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    uint64_t uses;
    entry entries[PLACES];
};

gl_grammar_cache *gl_grammar_cache_create(const gl_tokenizer *tokenizer, uint32_t vocab) {
    gl_grammar_cache *cache = gl_alloc(1, sizeof *cache);
    cache->parent = (gl_grammar_parent){tokenizer, vocab, .lock = PTHREAD_MUTEX_INITIALIZER};
    uint32_t cores = gl_host_cores();
    cache->compilers = GL_MIN(GL_MAX(cores / 2, 4), MOST_COMPILERS);
    pthread_mutex_init(&cache->lock, NULL);
    pthread_cond_init(&cache->changed, NULL);
    return cache;
}

static void drop(entry *place) {
    if (place->state != FREE && place->grammar.socket >= 0)
        close(place->grammar.socket);
    free(place->grammar.queries.bytes);
    *place = (entry){0};
}

void gl_grammar_cache_destroy(gl_grammar_cache *cache) {
    if (!cache)
        return;
    for (size_t i = 0; i < PLACES; i++)
        drop(&cache->entries[i]);
    gl_grammar_parent_stop(&cache->parent);
    pthread_cond_destroy(&cache->changed);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

static entry *find(gl_grammar_cache *cache, const uint8_t *key) {
    for (entry *place = cache->entries; place < cache->entries + PLACES; place++) {
        if (place->state == FREE || place->grammar.broken ||
            memcmp(place->key, key, sizeof place->key) != 0)
            continue;
        /* An idle process that is readable has been killed. */
        if (place->state != COMPILED || place->holders > 0 ||
            !gl_grammar_is_readable(place->grammar.socket, 0))
            return place;
        drop(place);
    }
    return NULL;
}

typedef struct {
    uint64_t places, bytes, compilers;
} usage;

static void add_usage(usage *sum, const entry *place) {
    sum->places++;
    sum->bytes += place->bytes;
    sum->compilers += place->state == COMPILING;
}

/* Returns a free place, for which it drops the idle grammars that have gone unused the longest, or
 * NULL if the caller must wait. */
static entry *make_room(gl_grammar_cache *cache, const uint8_t *caller) {
    const uint64_t most_bytes = (uint64_t)MOST_MIB << 20;
    struct rlimit files; /* of which the server keeps a quarter from its connections */
    getrlimit(RLIMIT_NOFILE, &files);
    uint64_t places = GL_MIN(PLACES, files.rlim_cur / 8);
    for (;;) {
        usage all = {0}, own = {0};
        entry *empty = NULL, *oldest = NULL;
        for (entry *place = cache->entries; place < cache->entries + PLACES; place++) {
            if (place->state == FREE) {
                empty = place;
                continue;
            }
            add_usage(&all, place);
            if (place->holders == 0 && (!oldest || place->last_use < oldest->last_use))
                oldest = place;
            if (place->holders > 0 && memcmp(place->caller, caller, sizeof place->caller) == 0)
                add_usage(&own, place);
        }
        if (all.compilers >= cache->compilers || 2 * own.compilers >= cache->compilers ||
            2 * own.places >= places || 2 * own.bytes >= most_bytes)
            return NULL;
        if (all.places < places && all.bytes < most_bytes)
            return empty;
        if (!oldest)
            return NULL;
        drop(oldest);
    }
}

static gl_status check_patience(gl_grammar_request request, double since, gl_error *err) {
    if (request.cancelled && *request.cancelled)
        return gl_fail(err, GL_CANCELLED, "the request was cancelled");
    if (gl_seconds() - since > MOST_WAIT_SECONDS)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "the server is busy with other grammars, and did not get to it in %d s",
                       MOST_WAIT_SECONDS);
    return GL_OK;
}

/* A cancelled request still waits for its process, which would otherwise compile uncounted. */
static gl_status compile(entry *place, const char *format, uint64_t *bytes, gl_error *err) {
    GL_TRY(gl_grammar_fork(&place->cache->parent, &place->grammar.socket, err));
    int socket = place->grammar.socket;
    gl_compiled_message reply;
    if (!gl_grammar_send_sized(socket, gl_text_of_string(format), MOST_WAIT_SECONDS) ||
        !gl_grammar_receive(socket, &reply, sizeof reply, MOST_WAIT_SECONDS)) {
        place->grammar.broken = true; /* it may have been killed, so the refusal is not kept */
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "its compiler ended without an answer; it may be too large or too deep");
    }
    *bytes = reply.bytes;
    if (reply.error.status == GL_OK)
        return GL_OK;
    return gl_fail(err, GL_INVALID_ARGUMENT, "%.*s", (int)sizeof reply.error.message,
                   reply.error.message);
}

/* Call it with the lock, which it lets go of meanwhile. */
static gl_status fill(entry *place, const char *format, gl_error *err) {
    pthread_mutex_unlock(&place->cache->lock);
    uint64_t bytes = 0;
    gl_status status = compile(place, format, &bytes, err);
    pthread_mutex_lock(&place->cache->lock);
    pthread_cond_broadcast(&place->cache->changed);
    place->bytes = status == GL_OK ? bytes : 0;
    place->state = status == GL_OK ? COMPILED : REFUSED;
    if (status == GL_INVALID_ARGUMENT) {
        close(place->grammar.socket);
        place->grammar.socket = -1;
        place->holders = 0;
        place->refusal = *err;
    } else if (status != GL_OK) {
        drop(place);
    }
    return status;
}

static gl_status hold(gl_grammar_cache *cache, gl_grammar_request request, const uint8_t *key,
                      entry **out, gl_error *err) {
    for (double since = gl_seconds();;) {
        GL_TRY(check_patience(request, since, err));
        entry *place = *out = find(cache, key);
        if (place && place->state != COMPILING) {
            place->last_use = ++cache->uses;
            place->holders += place->state == COMPILED;
            *err = place->refusal;
            return err->status;
        }
        if (!place && (place = *out = make_room(cache, request.caller))) {
            *place = (entry){.grammar.socket = -1,
                             .cache = cache,
                             .state = COMPILING,
                             .holders = 1,
                             .last_use = ++cache->uses};
            memcpy(place->key, key, sizeof place->key);
            memcpy(place->caller, request.caller, sizeof place->caller);
            return fill(place, request.format, err);
        }
        struct timespec until = gl_timespec(gl_seconds() + WAIT_MILLISECONDS / 1e3);
        pthread_cond_clockwait(&cache->changed, &cache->lock, CLOCK_MONOTONIC, &until);
    }
}

gl_status gl_grammar_hold(gl_grammar_cache *cache, gl_grammar_request request, gl_grammar **out,
                          gl_error *err) {
    uint8_t parts[3][SHA256_DIGEST_LENGTH], key[SHA256_DIGEST_LENGTH];
    memcpy(parts[0], request.caller, sizeof parts[0]);
    if (!SHA256((const uint8_t *)request.salt.bytes, request.salt.size, parts[1]) ||
        !SHA256((const uint8_t *)request.format, strlen(request.format), parts[2]) ||
        !SHA256((const uint8_t *)parts, sizeof parts, key))
        abort(); /* OpenSSL is out of memory */
    entry *place = NULL;
    pthread_mutex_lock(&cache->lock);
    gl_status status = hold(cache, request, key, &place, err);
    pthread_mutex_unlock(&cache->lock);
    *out = status == GL_OK ? &place->grammar : NULL;
    return status;
}

void gl_grammar_release(gl_grammar *grammar) {
    entry *place = (entry *)grammar;
    gl_grammar_cache *cache = place->cache;
    pthread_mutex_lock(&cache->lock);
    if (--place->holders == 0) {
        if (grammar->broken)
            drop(place);
        pthread_cond_broadcast(&cache->changed);
    }
    pthread_mutex_unlock(&cache->lock);
}
