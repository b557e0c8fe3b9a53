/*
 * The one place that decides whether something cached may answer a request: attributes, names,
 * missing names, listings, rights and contents. Nothing is believed for longer than the ac* options
 * allow, counted from when its call was sent. Names and attributes age separately.
 */
#include "freshness.h"

#include "cache/attr.h"
#include "cache/contents.h"
#include "cache/grant.h"
#include "cache/names.h"
#include "cache/special_names.h"

/* After this long without a replacement, a name is cached like any other again. */
#define CALM_TIME SECOND
#define LONG_LISTING 256
#define GLIMPSE (100 * MILLISECOND)

uint64_t node_attr_lifetime(const struct core *core, const struct core_node *node, uint64_t now)
{
    if ((node->flags & NODE_ATTR_EXPIRED) || node_removals(node) > 0)
        return 0;
    if (!node_is_dir(node) && node->use && node->use->passthrough_writers > 0)
        return 0;
    return time_left(node->attr_tick, node_cache_time(core, node), now);
}

/* Attributes that were good when a pass began last through it, up to ac*max. */
uint64_t pass_attr_lifetime(struct core *core, const struct core_node *node, uint64_t began,
                            uint64_t now)
{
    uint64_t lifetime = node_attr_lifetime(core, node, now);
    uint64_t most = node_is_dir(node) ? core->config.acdirmax : core->config.acregmax;

    if (lifetime >= SECOND || began == now || node_attr_lifetime(core, node, began) == 0)
        return lifetime;
    return min_u64(SECOND, time_left(node->attr_tick, most, now));
}

bool dir_seen_still(const struct core_dir *dir, uint64_t tick)
{
    return tick >= dir->version_seen + STILL_TIME;
}

/* When the entry was last known to be right, or 0 if it is in doubt. */
static uint64_t confirmed_at(const struct core *core, const struct core_dir *dir,
                             const struct core_entry *entry)
{
    const struct core_node *node = dir->node;
    bool is_vouched_for = entry->tick >= max_u64(dir->version_asked, dir->still_from) &&
                          !(node->flags & NODE_ATTR_EXPIRED);

    if ((entry->flags & ENTRY_SUSPECT) || entry->tick < dir->doubted_at ||
        core->config.lookup_cache == LOOKUP_CACHE_NONE)
        return 0;
    return is_vouched_for ? max_u64(entry->tick, node->attr_tick) : entry->tick;
}

static bool may_answer_lookup(const struct core *core, const struct core_dir *dir,
                              uint64_t confirmed, uint64_t began)
{
    return confirmed && confirmed + min_u64(LOOKUP_TIME, node_cache_time(core, dir->node)) > began;
}

bool entry_may_answer(const struct core *core, const struct core_dir *dir,
                      const struct core_entry *entry, uint64_t began, bool needs_backend)
{
    if (entry->tick >= began && !(entry->flags & ENTRY_SUSPECT))
        return true;
    if (entry->state == ENTRY_ABSENT &&
        (core->config.lookup_cache != LOOKUP_CACHE_ALL || core->backend->ignores_case ||
         (dir->listing && entry->tick < dir->listing->started)))
        return false;
    return !needs_backend && may_answer_lookup(core, dir, confirmed_at(core, dir, entry), began);
}

bool entry_was_seen_lately(const struct core_entry *entry, uint64_t began)
{
    uint64_t since = began - LOOKUP_TIME;

    return entry->tick > since && node_attr_is_since(entry->node, since);
}

static struct backend_stamp stamp_of(const struct backend_attr *attr)
{
    return (struct backend_stamp){.known = attr->mode != 0,
                                  .change = attr->change,
                                  .mtime = attr->mtime,
                                  .ctime = attr->ctime};
}

static bool is_same_stamp(struct backend_stamp a, struct backend_stamp b)
{
    if (!a.known || !b.known)
        return false;
    if (a.change || b.change)
        return a.change == b.change;
    return file_time_compare(a.mtime, b.mtime) == 0 && file_time_compare(a.ctime, b.ctime) == 0;
}

void dir_note_whole(struct core_dir *dir, const struct backend_attr *version, uint64_t tick)
{
    dir->whole_as = stamp_of(version);
    dir->whole_at = version->mode ? tick : 0;
}

static uint64_t only_ours_since(const struct core_dir *dir)
{
    return is_same_stamp(stamp_of(&dir->node->attr), dir->ours_as) ? dir->ours_since
                                                                   : dir->version_asked;
}

void dir_expect_change(struct core_dir *dir)
{
    dir->ours_since = only_ours_since(dir);
    dir->ours_as = stamp_of(&dir->node->attr);
}

/* A listing outlives a change made here only if no other can have come with it, or with nocto. */
static void carry_listing(struct core *core, struct core_listing *listing,
                          const struct backend_stamp *before, const struct backend_attr *after)
{
    uint64_t now = core_tick(core);

    if ((!before->is_atomic && core->config.close_to_open) || listing->fetching ||
        !listing_is_trusted(listing, now) || !is_same_stamp(*before, stamp_of(&listing->version)) ||
        !after->mode || (before->is_atomic && is_same_stamp(*before, stamp_of(after)))) {
        listing->is_outdated = true;
        return;
    }
    listing->version = *after;
    listing->carried_at = now;
    listing->trusted_until = min_u64(listing->trusted_until, now + core->config.acdirmin);
}

void dir_carry_stamp(struct core *core, struct core_dir *dir, const struct backend_stamp *before,
                     const struct backend_attr *after, uint64_t sent)
{
    if (dir->listing)
        carry_listing(core, dir->listing, before, after);
    /* With no other change of ours in flight, a gap in the stamps is another client's work. */
    if (is_same_stamp(*before, dir->whole_as))
        dir_note_whole(dir, after, sent);
    else if (before->known && dir->whole_as.known && dir->changes_in_flight == 1)
        dir_note_whole(dir, &(struct backend_attr){0}, 0);
    else
        dir->whole_as.known = false;
    if (!is_same_stamp(*before, dir->ours_as))
        dir->ours_since = core_tick(core);
    if (before->known && !is_same_stamp(*before, dir->ours_as) && dir->changes_in_flight == 1)
        dir->default_acl.doubted_at = core_tick(core);
    dir->ours_as = stamp_of(after);
    core->gives_stamps |= before->known;
}

bool entry_may_be_replaced(const struct core *core, const struct core_dir *dir,
                           const struct core_entry *entry, uint64_t began)
{
    const struct core_node *node = entry_node(entry);

    /* A file that is left with no name and no holder refuses every open anyway. */
    if (!node || node_is_dir(node) || !(node_has_several_names(node) || node_is_open(node)) ||
        !core->config.close_to_open || !entry_is_unchecked(core, entry))
        return false;
    if (core->gives_stamps && entry->tick < only_ours_since(dir))
        return true;
    /* The kernel tries an open only twice. So after one refusal, a lookup avoids a second. */
    return (!core->gives_stamps || (node->flags & NODE_HAS_MISLED)) && entry->tick < began;
}

bool dir_could_lack_names(const struct core *core, const struct core_dir *dir)
{
    return core->config.lookup_cache == LOOKUP_CACHE_ALL && core->backend->cheap_attrs &&
           !core->backend->ignores_case && !(dir->node->flags & NODE_IN_SNAPSHOT);
}

uint64_t dir_lacks_name(const struct core *core, const struct core_dir *dir, const char *name,
                        uint64_t began)
{
    const struct core_node *node = dir->node;
    const struct core_entry *entry = dir_find(dir, name);
    uint64_t confirmed = dir->whole_at;

    /* Another client's change can hide behind ours, so a name that is polled for is asked about. */
    if (entry &&
        (entry->state != ENTRY_ABSENT || (entry->flags & (ENTRY_SUSPECT | ENTRY_VOLATILE)) ||
         (entry->tick >= dir->complete_at && !(entry->flags & ENTRY_REMOVED_HERE))))
        return 0;
    if (!dir->is_familiar || !dir_is_complete(dir) || !dir_could_lack_names(core, dir) ||
        name_is_snapshot(name))
        return 0;
    /* A rename to the name must know whether the fetch in flight is to list it. */
    if (dir->listing && dir->listing->fetching && confirmed <= dir->listing->started)
        return 0;
    if (listing_holds_since(dir->listing, node->attr_tick) && !dir->listing->fetching &&
        !dir->listing->carried_at)
        confirmed = max_u64(confirmed, node->attr_tick);
    return may_answer_lookup(core, dir, confirmed, began) ? confirmed : 0;
}

bool dir_is_complete(const struct core_dir *dir)
{
    return dir->complete_at != 0 && dir->complete_at >= dir->doubted_at;
}

bool dir_was_whole_lately(const struct core_dir *dir, uint64_t began)
{
    return dir_is_complete(dir) && max_u64(dir->complete_at, dir->whole_at) + LOOKUP_TIME > began;
}

/*
 * A stamp proves later that nothing has changed only if a change just after the fetch began could
 * not have shared it. Having watched it stand still shows that. So does its age by our clock, if
 * the server's is not behind; in case it is, that is believed only for a while.
 */
void listing_note_version(struct core *core, struct core_listing *listing,
                          const struct backend_attr *attr)
{
    const struct core_dir *dir = listing->dir;

    listing->version = attr->mode ? *attr : dir->node->attr;
    if (attr_same_version(&listing->version, &dir->node->attr) &&
        dir_seen_still(dir, listing->started))
        listing->trusted_until = UINT64_MAX;
    else if (node_was_still(core, &listing->version, listing->started))
        listing->trusted_until = listing->started + 60 * SECOND;
}

bool listing_is_trusted(const struct core_listing *listing, uint64_t now)
{
    return listing && !listing->error && !listing->is_outdated && listing->trusted_until > now;
}

uint64_t rights_usable_since(struct core *core, const struct core_node *node)
{
    uint64_t now = core_tick(core), cache_time = node_cache_time(core, node);

    return max_u64(node_grants(node) ? node_grants(node)->doubted_at : 0,
                   now > cache_time ? now - cache_time : 1);
}

unsigned rights_known(struct core *core, const struct core_node *node,
                      const struct backend_credentials *credentials)
{
    const struct core_grant *grant = grant_find(node, credentials);

    return grant && grant->answered >= rights_usable_since(core, node) ? grant->rights : 0;
}

uint64_t file_rights_hold_since(struct core *core, const struct core_node *node)
{
    uint64_t now = core_tick(core), most = core->config.acregmax;

    return max_u64(node_grants(node) ? node_grants(node)->doubted_at : 0,
                   now > most ? now - most : 1);
}

/* A change to a file's mode or ACL moves its version, so attributes vouch for older rights. */
uint64_t open_rights_usable_since(struct core *core, const struct core_node *node, uint64_t began)
{
    bool is_confirmed =
        node_attr_is_since(node, began) ||
        (!core->config.close_to_open && node_attr_lifetime(core, node, core_tick(core)) > 0);

    return is_confirmed ? min_u64(file_rights_hold_since(core, node), began) : began;
}

bool contents_may_serve(struct core *core, const struct core_node *node,
                        const struct backend_credentials *credentials, uint64_t opened)
{
    const struct core_contents *contents = node_contents(node);

    return contents && credentials_equal(contents->credentials, credentials) &&
           (contents->asked >= opened || !core->config.close_to_open) &&
           node_attr_lifetime(core, node, core_tick(core)) > 0;
}

bool link_text_may_answer(struct core *core, const struct core_node *node, uint64_t began)
{
    return node_contents(node)->asked >= began || node_attr_is_since(node, began) ||
           node_attr_lifetime(core, node, core_tick(core)) > 0;
}

/* Attributes vouch for an older answer, if no change can have shared their timestamp. */
bool xattr_may_answer(struct core *core, const struct core_xattr_answer *answer, uint64_t began)
{
    const struct core_node *node = answer->node;
    uint64_t most = node_is_dir(node) ? core->config.acdirmax : core->config.acregmax;

    return answer->asked + node_cache_time(core, node) > began ||
           (answer->asked + most > began && node_attr_lifetime(core, node, began) > 0 &&
            node_was_still(core, &node->attr, answer->asked));
}

/* It outlives our own changes to the directory's names, or each create would ask again. */
bool default_acl_is_known(const struct core *core, const struct core_dir *dir, uint64_t began)
{
    uint64_t asked = dir->default_acl.asked;

    return asked >= began || (asked > 0 && asked >= dir->default_acl.doubted_at &&
                              asked + node_cache_time(core, dir->node) > began);
}

/* Without `default_permissions`, only a lookup can keep a user out of such a directory. */
static bool is_closed_to_some(const struct core *core, const struct core_node *dir)
{
    const uint32_t search_bits = S_IXUSR | S_IXGRP | S_IXOTH;

    if (!core->config.server_permissions || core->config.serves_one_user)
        return false;
    while (dir && (dir->attr.mode & search_bits) == search_bits)
        dir = dir->parent;
    return dir != NULL;
}

uint64_t entry_timeout(struct core *core, const struct core_dir *dir,
                       const struct core_entry *entry, uint64_t now)
{
    const struct core_node *node = entry->node;

    /* The kernel would keep other spellings of a name that is removed. */
    if (core->backend->ignores_case || (entry->flags & ENTRY_VOLATILE))
        return 0;
    /* It would also keep a name that a killed caller's change is about to take. */
    if (dir->is_abandoned)
        return 0;
    if (!node_is_dir(node) && (node_has_several_names(node) || node_is_withdrawing(node) ||
                               node_awaits_lookup(node) || is_closed_to_some(core, dir->node)))
        return 0;
    uint64_t confirmed = confirmed_at(core, dir, entry);
    return confirmed ? time_left(confirmed, node_cache_time(core, dir->node), now) : 0;
}

/* Each read of an open file would ask again. */
uint64_t attr_timeout(const struct core *core, const struct core_node *node, uint64_t lifetime)
{
    return core_guards_attrs(core) && !node_is_open(node) && node != core->root ? 0 : lifetime;
}

/* A request for each name would triple the time of a long `ls -l`, which stats as it reads. */
uint64_t listed_attr_timeout(const struct core *core, const struct core_node *node,
                             uint64_t lifetime, uint32_t slot)
{
    return max_u64(attr_timeout(core, node, lifetime),
                   slot < LONG_LISTING ? 0 : min_u64(lifetime, GLIMPSE));
}

bool node_size_is_unsure(const struct core_node *node)
{
    return node_is_open(node) &&
           ((node->flags & NODE_ATTR_EXPIRED) || node->use->passthrough_writers > 0);
}

const char *entry_needs_backend(const struct core *core, const struct core_entry *entry,
                                uint64_t now)
{
    const struct core_node *node = entry_node(entry);

    if (entry && (entry->flags & ENTRY_VOLATILE))
        return "other clients keep replacing the name";
    /* The kernel does that only on a retry, or for a name that is in the way. */
    if (entry && entry->lease_end * LEASE_UNIT > now)
        return "the kernel asks again before its timeout";
    if (node && node_awaits_lookup(node))
        return "the file has lost another name";
    if (node && node_is_open(node) && node_has_several_names(node) && core->config.close_to_open &&
        !core->config.read_only)
        return "an open file has several names";
    return node && node_size_is_unsure(node) ? "the file is being written" : NULL;
}

void entry_review_volatile(const struct core_dir *dir, struct core_entry *entry, uint64_t now)
{
    if (dir->name_replaced_at + CALM_TIME < now)
        entry->flags &= ~ENTRY_VOLATILE;
}

bool node_attr_is_since(const struct core_node *node, uint64_t since)
{
    return node->attr_tick >= since && !(node->flags & NODE_ATTR_EXPIRED);
}

/* The stamp that a change left may be much older than its reply, so it confirms nothing. */
static bool has_stamp_since(const struct core_listing *listing, uint64_t since)
{
    return node_attr_is_since(listing->dir->node, max_u64(since, listing->carried_at));
}

bool listing_holds_since(const struct core_listing *listing, uint64_t since)
{
    return listing_is_trusted(listing, since) && has_stamp_since(listing, since) &&
           attr_same_version(&listing->dir->node->attr, &listing->version);
}

enum core_verdict listing_verdict(const struct core_dir *dir, uint64_t since, uint64_t began)
{
    const struct core_listing *listing = dir->listing;

    if (!listing || listing->error || (listing->superseded_at && listing->superseded_at <= began))
        return LISTING_STALE;
    if (listing->started >= since)
        return LISTING_CURRENT;
    if (listing->is_outdated ||
        !(listing_awaits_first_page(listing) || listing_is_trusted(listing, began)))
        return LISTING_STALE;
    if (!has_stamp_since(listing, since))
        return LISTING_NEEDS_STAMP;
    if (listing_awaits_first_page(listing))
        return LISTING_NEEDS_PAGE;
    return attr_same_version(&dir->node->attr, &listing->version) ? LISTING_CURRENT : LISTING_STALE;
}

bool visit_may_serve(const struct core_visit *visit, uint64_t resumed_at, uint64_t lifetime,
                     uint64_t now)
{
    return visit->since >= resumed_at && visit->since + lifetime > now;
}
