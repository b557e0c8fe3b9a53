/* May this fact answer this request? */
#pragma once

#include "cache/listing.h"
#include "cache/xattrs.h"

/* The coarsest timestamps in use: two changes this far apart cannot share one. */
#define STILL_TIME (2 * SECOND)
/*
 * No lookup is answered from anything older. It may be for a name that is awaited, or for one that
 * is in the way, where the kernel makes EEXIST of the answer.
 */
#define LOOKUP_TIME SECOND
/* What was read ahead serves a walk for this long, and not after a pause of this long. */
#define WALK_TIME (3 * SECOND)
#define WALK_PAUSE (100 * MILLISECOND)

/* How long what is read about this node may be used, as the ac* options say. */
static inline uint64_t node_cache_time(const struct core *core, const struct core_node *node)
{
    uint64_t least = node_is_dir(node) ? core->config.acdirmin : core->config.acregmin;
    uint64_t most = node_is_dir(node) ? core->config.acdirmax : core->config.acregmax;

    return least > most >> node->quiet_checks ? most : least << node->quiet_checks;
}

uint64_t node_attr_lifetime(const struct core *core, const struct core_node *node, uint64_t now);
/* Whether the attributes were read at `since` or later, and nothing has outdated them. */
bool node_attr_is_since(const struct core_node *node, uint64_t since);
/* The kernel takes the size even from attributes that it may not keep, and appends there. */
bool node_size_is_unsure(const struct core_node *node);
/* As node_attr_lifetime(), for a process that is reading the node's directory since `began`. */
uint64_t pass_attr_lifetime(struct core *core, const struct core_node *node, uint64_t began,
                            uint64_t now);

/* Whether a live or absent entry may answer a lookup that came at `began`. */
bool entry_may_answer(const struct core *core, const struct core_dir *dir,
                      const struct core_entry *entry, uint64_t began, bool needs_backend);
/* Whether the backend has shown this name and its file's attributes within LOOKUP_TIME. */
bool entry_was_seen_lately(const struct core_entry *entry, uint64_t began);
/* How long the kernel may use a live entry without a lookup. */
uint64_t entry_timeout(struct core *core, const struct core_dir *dir,
                       const struct core_entry *entry, uint64_t now);
/* Why the backend must answer a lookup that comes now, however new the entry is; or NULL. */
const char *entry_needs_backend(const struct core *core, const struct core_entry *entry,
                                uint64_t now);
/* The backend has just answered a lookup of it. */
void entry_review_volatile(const struct core_dir *dir, struct core_entry *entry, uint64_t now);
/* Whether the current stamp had been seen for long enough at `tick` that a change would move it. */
bool dir_seen_still(const struct core_dir *dir, uint64_t tick);
bool dir_is_complete(const struct core_dir *dir);
/* Whether the backend has vouched for that within LOOKUP_TIME of `began`. */
bool dir_was_whole_lately(const struct core_dir *dir, uint64_t began);
/* The index held every name at `tick`, when the directory had these attributes. */
void dir_note_whole(struct core_dir *dir, const struct backend_attr *version, uint64_t tick);
/* A change is about to be sent, and has come back. Its stamps tell whether another came between. */
void dir_expect_change(struct core_dir *dir);
void dir_carry_stamp(struct core *core, struct core_dir *dir, const struct backend_stamp *before,
                     const struct backend_attr *after, uint64_t sent);
/*
 * For a name that a request from `began` removes: whether it may be another file's by now, while an
 * open that followed it could still reach the old one.
 */
bool entry_may_be_replaced(const struct core *core, const struct core_dir *dir,
                           const struct core_entry *entry, uint64_t began);
/* Whether a whole index could tell that a name is missing there. */
bool dir_could_lack_names(const struct core *core, const struct core_dir *dir);
/* If a whole index may tell this lookup that the name is missing, the tick of that. Otherwise 0. */
uint64_t dir_lacks_name(const struct core *core, const struct core_dir *dir, const char *name,
                        uint64_t began);

void listing_note_version(struct core *core, struct core_listing *listing,
                          const struct backend_attr *attr);
/* Whether an unchanged directory would prove the listing current. */
bool listing_is_trusted(const struct core_listing *listing, uint64_t now);

/* The oldest of the backend's answers that may still be used. */
uint64_t rights_usable_since(struct core *core, const struct core_node *node);
/* The rights, if they are known and recent; otherwise none. */
unsigned rights_known(struct core *core, const struct core_node *node,
                      const struct backend_credentials *credentials);

/* The oldest word on a file's rights that may let through an open that came at `began`. */
uint64_t open_rights_usable_since(struct core *core, const struct core_node *node, uint64_t began);
/* The same, if the file turns out to be unchanged. */
uint64_t file_rights_hold_since(struct core *core, const struct core_node *node);

/* Whether a file's contents, once they are here, may serve an open that came at `opened`. */
bool contents_may_serve(struct core *core, const struct core_node *node,
                        const struct backend_credentials *credentials, uint64_t opened);
/* Whether the text that is cached for a link may answer a request that came at `began`. */
bool link_text_may_answer(struct core *core, const struct core_node *node, uint64_t began);

/* Whether the answer, once it is here, may serve a request that came at `began`. */
bool xattr_may_answer(struct core *core, const struct core_xattr_answer *answer, uint64_t began);
/* Whether what is known of the default ACL may serve a request that came at `began`. */
bool default_acl_is_known(const struct core *core, const struct core_dir *dir, uint64_t began);

/* Whether its directory has been seen unchanged at `since` or later. */
bool listing_holds_since(const struct core_listing *listing, uint64_t since);

enum core_verdict {
    LISTING_STALE,
    LISTING_CURRENT,
    LISTING_NEEDS_STAMP, /* the directory's present attributes will tell */
    LISTING_NEEDS_PAGE,  /* the stamp in its first page will */
};

/* Whether the listing may serve a pass that came at `began`, and must see all before `since`. */
enum core_verdict listing_verdict(const struct core_dir *dir, uint64_t since, uint64_t began);

/* Whether what was read for a walker may still serve it, given when it last resumed. */
bool visit_may_serve(const struct core_visit *visit, uint64_t resumed_at, uint64_t lifetime,
                     uint64_t now);

/*
 * For how much of their lifetime the kernel may keep attributes. It shows them to anybody, so where
 * users need tickets, it has to ask each time.
 */
uint64_t attr_timeout(const struct core *core, const struct core_node *node, uint64_t lifetime);
uint64_t listed_attr_timeout(const struct core *core, const struct core_node *node,
                             uint64_t lifetime, uint32_t slot);
