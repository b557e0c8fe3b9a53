/*
 * Owns each node's attributes and their tick, and each directory's record of its change stamp. What
 * a call read counts from when it was sent, and what a change left counts from when its reply came;
 * the later tick wins. A node's type never changes.
 */
#include "attr.h"

#include "cache/contents.h"
#include "cache/freshness.h"
#include "cache/xattrs.h"

bool node_was_still(struct core *core, const struct backend_attr *attr, uint64_t tick)
{
    int64_t then = loop_wall_clock(core->loop) - (int64_t)(core_tick(core) - tick + STILL_TIME);
    struct backend_file_time limit = {then / (int64_t)SECOND, then % (int64_t)SECOND};

    return file_time_compare(attr->ctime, limit) <= 0 && file_time_compare(attr->mtime, limit) <= 0;
}

void dir_note_version(struct core *core, struct core_dir *dir, const struct backend_attr *attr,
                      uint64_t sent)
{
    dir->version_asked = sent;
    dir->version_seen = core_tick(core);
    dir->still_from = node_was_still(core, attr, sent) ? sent : dir->version_seen + STILL_TIME;
}

/* The directory's change stamp differs from the one known. */
static void dir_learn_version(struct core *core, struct core_dir *dir,
                              const struct backend_attr *attr, uint64_t sent, bool own_change)
{
    dir_note_version(core, dir, attr, sent);
    /*
     * Somebody else's change can hide behind ours. No pass relies on this, and names that the
     * stamp no longer vouches for age on their own.
     */
    if (!own_change && dir->changes_in_flight == 0 && !dir->expects_new_version)
        dir->doubted_at = dir->grants.doubted_at = dir->default_acl.doubted_at = sent;
    dir->expects_new_version = false;
}

/* A call that was overtaken shows the current stamp too, so what it brings is not in doubt. */
static void dir_learn_version_earlier(struct core_dir *dir, uint64_t sent)
{
    if (sent >= dir->version_asked)
        return;
    if (dir->doubted_at == dir->version_asked)
        dir->doubted_at = sent;
    if (dir->grants.doubted_at == dir->version_asked)
        dir->grants.doubted_at = sent;
    dir->version_asked = sent;
}

void node_doubt_pages(struct core_node *node)
{
    node->flags &= ~NODE_PAGES_CURRENT;
    if (!node_is_dir(node) && node->use)
        node->use->page_dropper = NULL;
}

static void take_attr(struct core *core, struct core_node *node, const struct backend_attr *attr,
                      uint64_t sent, bool own_change)
{
    bool same_version = attr_same_version(&node->attr, attr);
    bool same_rights = attr_same_rights(&node->attr, attr);
    struct core_dir *dir = node_is_dir(node) ? node->dir : NULL;

    if (!same_version) {
        node->quiet_checks = 0;
        node->flags &= ~NODE_EXPIRY_SENT;
        node_doubt_pages(node);
        if (dir)
            dir_learn_version(core, dir, attr, sent, own_change);
        contents_outdate(core, node);
    } else if (node->quiet_checks < 16 && sent > node->attr_tick + node_cache_time(core, node)) {
        node->quiet_checks++;
    }
    if (!same_version || !same_rights)
        xattrs_outdate(core, node);
    if (!dir && !(same_version && same_rights) && node_grants(node))
        node_grants(node)->doubted_at = max_u64(node_grants(node)->doubted_at, sent);
    if (dir && !same_rights) {
        dir->grants.doubted_at = max_u64(dir->grants.doubted_at, sent);
        if (!own_change) {
            dir->mode_changed_at = core_tick(core);
            /* That would void a GETATTR's answer, and its caller be judged by the old mode. */
            if ((node->lookups > 0 || node == core->root) && dir->stats_waiting == 0)
                core->host->expire_attr(core->host, node->id);
        }
    }
    if (!same_rights || node->attr.size != attr->size ||
        file_time_compare(node->attr.mtime, attr->mtime) != 0)
        node->flags |= NODE_HAS_NEWS;
    node->has_grown |= attr->size > node->attr.size && node->lookups > 0;
    if (node->was_open_to_write && !node_is_open(node) &&
        !(node->use && use_awaits_close(node->use)))
        node->was_open_to_write = false;
    node->attr = *attr;
    node->flags &= ~(NODE_ATTR_EXPIRED | NODE_CONTENT_UNSURE);
}

static bool describes(const struct core_node *node, const struct backend_attr *attr)
{
    return attr->mode != 0 && !((node->attr.mode ^ attr->mode) & S_IFMT);
}

/* The backend's attributes lack the changes that a draft has yet to send. */
static const struct backend_attr *as_drafted(const struct core_node *node,
                                             const struct backend_attr *attr)
{
    return node_draft_attr(node) ? node_draft_attr(node) : attr;
}

void node_learn_attr(struct core *core, struct core_node *node, const struct backend_attr *attr,
                     uint64_t sent)
{
    if (!describes(node, attr))
        return;
    attr = as_drafted(node, attr);
    if (sent < node->attr_tick) {
        if (node_is_dir(node) && node->dir && attr_same_version(attr, &node->attr))
            dir_learn_version_earlier(node->dir, sent);
        return;
    }
    take_attr(core, node, attr, sent, false);
    node->attr_tick = sent;
}

void node_changed(struct core *core, struct core_node *node, const struct backend_attr *attr,
                  uint64_t sent)
{
    if (!describes(node, attr)) {
        node_expire_attr(core, node);
        node->flags |= NODE_CONTENT_UNSURE;
        node_doubt_pages(node);
        if (node_is_dir(node) && node->dir)
            node->dir->expects_new_version = true;
        return;
    }
    attr = as_drafted(node, attr);
    /* Changes that overlap may be answered in any order. Their ctimes tell which ran last. */
    int order = file_time_compare(attr->ctime, node->attr.ctime);
    bool overlapped = sent < node->attr_tick;
    bool ambiguous =
        overlapped && (node_is_dir(node) ? order == 0 && !attr_same_rights(attr, &node->attr)
                                         : order <= 0 || (node->flags & NODE_ATTR_EXPIRED));

    if (!overlapped || order >= 0)
        take_attr(core, node, attr, sent, true);
    if (ambiguous)
        node->flags |= NODE_ATTR_EXPIRED | NODE_CONTENT_UNSURE;
    node->attr_tick = core_tick(core);
}

void node_replace_attr(struct core *core, struct core_node *node, const struct backend_attr *attr,
                       uint64_t tick)
{
    take_attr(core, node, attr, core_tick(core), true);
    node->attr_tick = tick;
}

void node_extended(struct core *core, struct core_node *node, uint64_t end)
{
    int64_t now = loop_wall_clock(core->loop);

    /* The tick stays: the rest must go on ageing, and the buffer corrects replies in flight. */
    node->attr.size = max_u64(node->attr.size, end);
    node->attr.blocks = max_u64(node->attr.blocks, (end + 511) / 512);
    node->attr.mtime = (struct backend_file_time){now / (int64_t)SECOND, now % (int64_t)SECOND};
}

void node_expire_attr(struct core *core, struct core_node *node)
{
    node->flags |= NODE_ATTR_EXPIRED;
    node->attr_tick = core_tick(core);
    xattrs_drop(core, node);
}
