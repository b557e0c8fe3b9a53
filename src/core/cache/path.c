/*
 * Turns nodes into paths and paths into nodes, from cached names alone. It changes nothing, and
 * never asks the backend, so what it gives is a hint.
 */
#include "path.h"

#include "cache/names.h"

static bool is_on_chain(const struct core_node *node, const struct core_node *top)
{
    for (; node; node = node->parent)
        if (node == top || node_has_handle(node, top->handle, top->handle_length))
            return true;
    return false;
}

bool node_is_at_or_below(const struct core_node *node, const struct core_node *top)
{
    list_for_each (alias, node_aliases(node), struct core_alias, link)
        if (is_on_chain(alias->dir, top))
            return true;
    return is_on_chain(node, top);
}

struct core_entry *node_best_name(const struct core_node *node, struct core_node **dir)
{
    *dir = node->parent;
    if (!node->entry || !(node->entry->flags & ENTRY_SUSPECT))
        return node->entry;
    list_for_each (alias, node_aliases(node), struct core_alias, link) {
        if (!(alias->entry->flags & ENTRY_SUSPECT)) {
            *dir = alias->dir;
            return alias->entry;
        }
    }
    return node->entry;
}

struct core_node *node_locate(const struct core_node *node, const char **name)
{
    const struct core_stand_in *stand_in = node_stand_in(node);
    struct core_node *dir;
    const struct core_entry *entry = node_best_name(node, &dir);

    *name = stand_in ? stand_in->name : entry ? entry->name : NULL;
    return stand_in ? stand_in->dir : dir;
}

char *node_path(const struct core *core, const struct core_node *node, const char *name,
                bool lenient)
{
    size_t length = name ? strlen(name) + 1 : 0;
    const char *part;

    for (const struct core_node *at = node; at && at != core->root;) {
        at = node_locate(at, &part);
        if (!lenient && (!part || !at))
            return NULL;
        length += strlen(part ? part : "?") + 1;
    }

    char *path = xzalloc(length + 1), *start = path + length;
    for (part = name; start > path; part = NULL) {
        if (!part && node)
            node = node_locate(node, &part);
        size_t size = strlen(part ? part : "?");
        start -= size + 1;
        memcpy(start, part ? part : "?", size);
        start[size] = start + size + 1 == path + length ? '\0' : '/';
    }
    return path;
}

struct core_node *resolve_cached(struct core *core, const char *path, bool *is_whole)
{
    AUTO_FREE char *names = xstrdup(path);
    struct core_node *node = core->root;
    char *rest = NULL;

    *is_whole = false;
    for (char *name = strtok_r(names, "/", &rest); name; name = strtok_r(NULL, "/", &rest)) {
        struct core_entry *entry =
            node_is_dir(node) && node->dir ? dir_find(node->dir, name) : NULL;

        if (!entry_is(entry, ENTRY_LIVE) || !entry_node(entry))
            return node;
        node = entry->node;
    }
    *is_whole = true;
    return node;
}
