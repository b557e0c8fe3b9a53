/*
 * Owns the doubts that the kernel has yet to hear of. A node has at most one, with one notice on
 * its way, so repeating a refresh while the kernel is held up takes no more memory. Expired
 * attributes would not be enough: a file that was renamed, or is open, answers by its handle.
 */
#include "doubt.h"

#include "cache/dir.h"
#include "cache/notice.h"

struct doubt {
    struct table_link link;
    struct core_node *node; /* its notice holds the reference */
    bool is_raised_again;   /* the kernel may have taken the notice before that */
};

static struct doubt *doubt_of(const struct core *core, const struct core_node *node)
{
    struct table_link *link = table_find(&core->doubts, table_hash_pointer(node));

    while (link && container_of(link, struct doubt, link)->node != node)
        link = table_find_next(link);
    return link ? container_of(link, struct doubt, link) : NULL;
}

static void end_doubt(struct core *core, struct core_node *node)
{
    struct doubt *doubt = doubt_of(core, node);
    bool is_raised_again = doubt->is_raised_again;

    table_remove(&core->doubts, &doubt->link);
    table_trim(&core->doubts);
    free(doubt);
    if (is_raised_again && !core->freeing)
        doubt_raise(core, node);
}

static void name_expired(struct core *core, struct core_node *node, uint64_t sent)
{
    (void)sent;
    end_doubt(core, node);
    node_unref(core, node);
}

static void expire_name(struct core *core, struct core_node *node)
{
    if (node->entry && node->lookups > 0)
        notice_send(core, node->parent, node->entry->name, NAME_IN_DOUBT, node, name_expired);
    else
        end_doubt(core, node);
}

static void pages_dropped(struct core *core, struct core_node *node, uint64_t sent)
{
    (void)sent;
    expire_name(core, node);
    node_unref(core, node);
}

void doubt_raise(struct core *core, struct core_node *node)
{
    if (node->lookups == 0 && node != core->root)
        return;
    core->host->expire_attr(core->host, node->id);

    struct doubt *doubt = doubt_of(core, node);
    if (doubt) {
        doubt->is_raised_again = true;
        return;
    }
    doubt = xmalloc(sizeof(*doubt));
    *doubt = (struct doubt){.node = node};
    table_insert(&core->doubts, &doubt->link, table_hash_pointer(node));
    /* The pages of any other file are dropped by its next open. */
    if (node_is_open(node))
        notice_drop_data(core, node, pages_dropped);
    else
        expire_name(core, node);
}

void doubt_follow_rename(struct core *core, struct core_node *node)
{
    struct doubt *doubt = doubt_of(core, node);

    if (doubt)
        doubt->is_raised_again = true;
}

bool doubts_are_heard(const struct core *core)
{
    return core->doubts.count == 0;
}
