/* quota.h: an amount that threads share, such as bytes of memory or places in a queue.
 * Every call accepts NULL, which has no limit. */
#ifndef GL_BASE_QUOTA_H
#define GL_BASE_QUOTA_H
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t most;
    _Atomic uint64_t used;
    _Atomic uint64_t given; /* the sum of all that was given back; the quota's owner may reset it */
} gl_quota;

/* Takes nothing, and returns false, if that would leave less than `spare` for others. */
static inline bool gl_quota_take(gl_quota *quota, uint64_t amount, uint64_t spare) {
    if (!quota)
        return true;
    for (uint64_t used = quota->used; used + amount + spare <= quota->most;)
        if (atomic_compare_exchange_weak(&quota->used, &used, used + amount))
            return true;
    return false;
}

/* Takes the amount even beyond the limit. */
static inline void gl_quota_force(gl_quota *quota, uint64_t amount) {
    if (quota)
        quota->used += amount;
}

static inline void gl_quota_give(gl_quota *quota, uint64_t amount) {
    if (quota && amount > 0) {
        quota->used -= amount;
        quota->given += amount;
    }
}

static inline uint64_t gl_quota_left(const gl_quota *quota) {
    if (!quota)
        return UINT64_MAX;
    uint64_t used = quota->used;
    return used < quota->most ? quota->most - used : 0;
}

/* What one owner holds of a quota, as it grows and shrinks. It has no lock. */
typedef struct {
    gl_quota *quota;
    uint64_t allowance; /* this much is counted elsewhere, and is never refused */
    uint64_t amount;
} gl_share;

static inline uint64_t gl_share_beyond_allowance(const gl_share *share, uint64_t amount) {
    return amount > share->allowance ? amount - share->allowance : 0;
}

/* Changes nothing, and returns false, if growing would leave less than `spare` for others. */
static inline bool gl_share_resize(gl_share *share, uint64_t amount, uint64_t spare) {
    uint64_t old = gl_share_beyond_allowance(share, share->amount);
    uint64_t new = gl_share_beyond_allowance(share, amount);
    if (new <= old)
        gl_quota_give(share->quota, old - new);
    else if (!gl_quota_take(share->quota, new - old, spare))
        return false;
    share->amount = amount;
    return true;
}

/* Resizes the share even beyond the limit. */
static inline void gl_share_force(gl_share *share, uint64_t amount) {
    uint64_t old = gl_share_beyond_allowance(share, share->amount);
    uint64_t new = gl_share_beyond_allowance(share, amount);
    if (new <= old)
        gl_quota_give(share->quota, old - new);
    else
        gl_quota_force(share->quota, new - old);
    share->amount = amount;
}

#endif
