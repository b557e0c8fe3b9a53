/*
 * Owns the drafts, their names, their trees and their authors, and counts their memory. A directory
 * has a draft for as long as anything in it has, and so a tree lives as long as its top's.
 */
#include "draft.h"

#include "calls/creation.h"

/* With a million lost names, it sends about one lookup in 500 to the backend for nothing. */
#define FILTER_BITS (UINT64_C(1) << 24)
#define FILTER_PROBES 4

struct core_author *author_find(const struct core *core, uid_t uid)
{
    if (!core->drafts)
        return NULL;
    list_for_each (author, &core->drafts->authors, struct core_author, link)
        if (author->uid == uid)
            return author;
    return NULL;
}

void author_hurry(struct core_author *author, uint64_t tick)
{
    if (!author || author->hurried_until >= tick)
        return;
    author->hurried_until = tick;
    loop_defer(author->core->loop, &author->core->drafts->gate);
}

static struct core_author *author_new(struct core *core, uid_t uid)
{
    struct core_author *author = xzalloc(sizeof(*author));

    author->core = core;
    author->uid = uid;
    list_init(&author->trees);
    for (size_t i = 0; i < ARRAY_SIZE(author->levels); i++) {
        list_init(&author->levels[i].unfinished);
        list_init(&author->levels[i].queue);
    }
    list_init(&author->prompt_queue);
    list_init(&author->ready);
    list_init(&author->still_open);
    list_append(&core->drafts->authors, &author->link);
    return author;
}

static void tree_free(struct core_tree *tree)
{
    struct core_author *author = tree->author;
    struct core *core = author->core;

    loop_stop_timer(core->loop, &tree->idle);
    list_remove(&tree->link);
    credentials_unref(tree->credentials);
    free(tree);
    if (!list_is_empty(&author->trees))
        return;
    loop_stop_timer(core->loop, &author->next_due);
    list_remove(&author->link);
    free(author);
    if (!list_is_empty(&core->drafts->authors))
        return;
    free(core->drafts->lost_names);
    core->drafts->lost_names = NULL;
    table_trim(&core->drafts->names);
}

static struct backend_attr **place_in(struct core *core, struct core_node *node)
{
    return node_is_dir(node) ? &dir_of(core, node)->draft_attr : &node_birth(node)->draft_attr;
}

/* Takes over a reference to the node. */
static struct core_draft *attach(struct core_tree *tree, struct core_node *node)
{
    struct core *core = tree->author->core;
    struct core_draft *draft = xzalloc(sizeof(*draft));

    draft->attr = node->attr;
    draft->node = node;
    draft->tree = tree;
    draft->serial = ++core->drafts->serials;
    list_init(&draft->names);
    list_init(&draft->children);
    list_init(&draft->creations);
    list_init(&draft->parked);
    list_append(&core->drafts->all, &draft->all_link);
    core->drafts->dir_count += node_is_dir(node);
    *place_in(core, node) = &draft->attr;
    return draft;
}

struct core_draft *draft_new_top(struct core *core, struct core_node *node,
                                 struct backend_credentials *credentials)
{
    struct core_author *author = author_find(core, credentials->uid);
    struct core_tree *tree = xzalloc(sizeof(*tree));

    tree->author = author ? author : author_new(core, credentials->uid);
    tree->credentials = credentials_ref(credentials);
    tree->serial = ++core->drafts->serials;
    list_append(&tree->author->trees, &tree->link);
    tree->top = attach(tree, node_ref(node));
    tree->top->real = node->attr;
    draft_note_change(node, &node->attr);
    core->stats.new_trees++;
    draft_review(tree->top);
    return tree->top;
}

/* The top shows whom the backend takes the author for, and which group it gives. */
struct core_draft *draft_new(struct core_draft *dir, uint32_t mode)
{
    const struct backend_attr attr = {
        .volume = dir->attr.volume,
        .mode = mode | (S_ISDIR(mode) ? dir->attr.mode & S_ISGID : 0),
        .nlink = S_ISDIR(mode),
        .uid = dir->attr.uid,
        .gid = dir->attr.gid,
    };
    struct core_draft *draft = attach(dir->tree, node_new_early(draft_core(dir), &attr));

    node_birth(draft->node)->tree = dir->tree->serial;
    draft->first_mode = mode;
    draft->depth = dir->depth + 1;
    draft_touch(draft, true);
    draft->attr.atime = draft->attr.mtime;
    return draft;
}

static void account(struct core_draft *draft, uint64_t memory, uint64_t pending_bytes)
{
    struct core *core = draft_core(draft);

    core->drafts->memory += memory - draft->memory;
    core->stats.pending_creation_bytes += pending_bytes - draft->pending_bytes;
    draft->memory = memory;
    draft->pending_bytes = pending_bytes;
}

void draft_free(struct core_draft *draft)
{
    struct core *core = draft_core(draft);

    assert(list_is_empty(&draft->creations) && list_is_empty(&draft->children));
    list_for_each (name, &draft->names, struct core_draft_name, file_link)
        draft_free_name(name);
    list_splice(&draft->tree->author->ready, &draft->parked);
    list_remove(&draft->state_link);
    list_remove(&draft->all_link);
    account(draft, 0, 0);
    core->drafts->dir_count -= node_is_dir(draft->node);
    *place_in(core, draft->node) = NULL;
    node_unref(core, draft->node);
    if (draft == draft->tree->top)
        tree_free(draft->tree);
    free(draft->data);
    free(draft);
    drafts_wake(core);
}

void draft_review(struct core_draft *draft)
{
    struct core_drafts *drafts = draft_core(draft)->drafts;
    bool is_dir = node_is_dir(draft->node), is_pending = !list_is_empty(&draft->creations);
    uint64_t names = is_dir ? 1 : draft->attr.nlink;

    account(draft,
            sizeof(*draft) + draft->capacity +
                names * (sizeof(struct core_draft_name) + NAME_LENGTH_MAX),
            is_pending && !is_dir ? draft->attr.size : 0);
    list_remove(&draft->state_link);
    if (is_pending || !list_is_empty(&draft->children))
        return;
    if (!draft->is_leaving) {
        list_append(is_dir ? &drafts->settled_dirs : &drafts->settled_files, &draft->state_link);
        return;
    }
    list_append(&drafts->reviews, &draft->state_link);
    loop_defer(drafts->core->loop, &drafts->gate);
}

/* `make` compares these times with the backend's own, so they never lie before one of those. */
void draft_touch(struct core_draft *draft, bool has_new_contents)
{
    struct core *core = draft_core(draft);
    int64_t now = loop_wall_clock(core->loop) + draft->tree->clock_offset;
    const struct backend_file_time readings[] = {{now / (int64_t)SECOND, now % (int64_t)SECOND},
                                                 core->backend_clock};

    for (size_t i = 0; i < ARRAY_SIZE(readings); i++)
        if (file_time_compare(readings[i], core->drafts->clock) > 0)
            core->drafts->clock = readings[i];
    draft->attr.change++;
    draft->attr.ctime = core->drafts->clock;
    if (has_new_contents)
        draft->attr.mtime = draft->attr.ctime;
}

void draft_note_change(const struct core_node *node, const struct backend_attr *attr)
{
    struct core_draft *draft = draft_of(node);

    if (draft && attr->mode != 0 && file_time_compare(attr->ctime, draft->real_ctime) > 0)
        draft->real_ctime = attr->ctime;
}

static uint32_t hash_of(const struct core_draft *dir, const char *text)
{
    return table_hash(text, strlen(text)) ^ table_hash_pointer(dir);
}

struct core_draft_name *draft_add_name(struct core_draft *dir, const char *text,
                                       struct core_draft *file)
{
    size_t size = strlen(text) + 1;
    struct core_draft_name *name = xzalloc(sizeof(*name) + size);

    name->dir = dir;
    name->file = file;
    memcpy(name->text, text, size);
    table_insert(&draft_core(dir)->drafts->names, &name->link, hash_of(dir, text));
    list_append(&dir->children, &name->dir_link);
    list_append(&file->names, &name->file_link);
    file->attr.nlink++;
    draft_review(dir);
    return name;
}

void draft_free_name(struct core_draft_name *name)
{
    assert(!name->creation);
    table_remove(&draft_core(name->dir)->drafts->names, &name->link);
    list_remove(&name->dir_link);
    list_remove(&name->file_link);
    name->file->attr.nlink--;
    draft_review(name->dir);
    free(name);
}

struct core_draft_name *draft_find_name(const struct core_draft *dir, const char *text)
{
    if (!dir)
        return NULL;
    for (struct table_link *link = table_find(&draft_core(dir)->drafts->names, hash_of(dir, text));
         link; link = table_find_next(link)) {
        struct core_draft_name *name = container_of(link, struct core_draft_name, link);
        if (name->dir == dir && strcmp(name->text, text) == 0)
            return name;
    }
    return NULL;
}

/* Whoever waits for a name must find it on the backend afterwards. */
bool draft_name_is_unsent(const struct core_draft_name *name)
{
    return name && name->creation && name->creation != name->file->being_sent &&
           !creation_is_hurried(name->creation) && !name->file->is_leaving;
}

static uint64_t filter_bit(const struct core_draft *dir, const char *text, uint64_t probe)
{
    const uint64_t key[] = {stable_hash(text, strlen(text)), dir->serial, probe};

    return stable_hash(key, sizeof(key)) % FILTER_BITS;
}

void draft_lose_name(struct core_draft *dir, const char *text)
{
    struct core_drafts *drafts = draft_core(dir)->drafts;

    dir->has_lost_names = true;
    if (!drafts->lost_names)
        drafts->lost_names = xzalloc(FILTER_BITS / 8);
    for (unsigned probe = 0; probe < FILTER_PROBES; probe++) {
        uint64_t bit = filter_bit(dir, text, probe);
        drafts->lost_names[bit / 8] |= 1U << bit % 8;
    }
}

/* The kernel looks up each name before it makes it. The filter keeps that free in any memory. */
bool draft_may_have_name(const struct core_draft *dir, const char *text)
{
    if (!dir->has_lost_names)
        return false;
    for (unsigned probe = 0; probe < FILTER_PROBES; probe++) {
        uint64_t bit = filter_bit(dir, text, probe);
        if (!(draft_core(dir)->drafts->lost_names[bit / 8] & 1U << bit % 8))
            return false;
    }
    return true;
}
