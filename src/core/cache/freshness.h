/* May this fact answer this request? */
#pragma once

#include "cache/listing.h"

/* The coarsest timestamps in use: two changes this far apart cannot share one. */
#define STILL_TIME (2 * SECOND)

/* How long what is read about this node may be used, as the ac* options say. */
uint64_t node_cache_time(const struct core *core, const struct node *node);
uint64_t node_attr_lifetime(const struct core *core, const struct node *node, uint64_t now);
/* Whether any change after `tick` must have moved the ctime, if the backend's clock is right. */
bool node_was_still(struct core *core, const struct attr *attr, uint64_t tick);
/* As node_attr_lifetime(), for a process that is reading the node's directory since `began`. */
uint64_t pass_attr_lifetime(struct core *core, const struct node *node, uint64_t began,
                            uint64_t now);

void dir_note_version(struct core *core, struct dir *dir, const struct attr *attr, uint64_t sent);
/* The directory's change stamp differs from the one known. */
void dir_learn_version(struct core *core, struct dir *dir, const struct attr *attr, uint64_t sent,
                       bool own_change);
/* A call that was overtaken shows the current stamp too, so what it brings is not in doubt. */
void dir_learn_version_earlier(struct dir *dir, uint64_t sent);
/* How much longer the entry may answer lookups, whether it is live or absent. */
uint64_t dir_name_lifetime(struct core *core, const struct dir *dir, const struct entry *entry,
                           uint64_t now);
/* How long the kernel may use a live entry without a lookup. */
uint64_t entry_timeout(struct core *core, const struct dir *dir, const struct entry *entry,
                       uint64_t now);
/* Whether a lookup that comes now must be answered by the backend, however new the entry is. */
bool entry_needs_backend(const struct entry *entry, uint64_t now);
/* The backend has just answered a lookup of it. */
void entry_review_volatile(const struct dir *dir, struct entry *entry, uint64_t now);
/* Whether the current stamp had been seen for long enough at `tick` that a change would move it. */
bool dir_seen_still(const struct dir *dir, uint64_t tick);
bool dir_is_complete(const struct dir *dir);

void listing_note_version(struct core *core, struct listing *listing, const struct attr *attr);
/* Whether an unchanged directory would prove the listing current. */
bool listing_is_trusted(const struct listing *listing, uint64_t now);

/* The oldest of the backend's answers that may still be used. */
uint64_t rights_usable_since(struct core *core, const struct dir *dir);
/* The rights, if they are known and recent; otherwise none. */
unsigned rights_known(struct core *core, struct dir *dir, const struct credentials *credentials);
