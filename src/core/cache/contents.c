/*
 * Owns the contents that nodes hold. They are never older than the version in the node's
 * attributes: another version drops them, unless their own reply shows it too. So does a change
 * or a lock made here. A link keeps its text. A file's bytes only wait for a reader, who hands them
 * to the kernel's cache, so they go after a few seconds.
 */
#include "contents.h"

#include "cache/budget.h"
#include "cache/freshness.h"
#include "cache/waiters.h"

/* The part of cache_size that files may take. */
#define CACHE_SHARE 8

/* Most nodes would have no `use` without them. */
static size_t bytes_charged(size_t size)
{
    return sizeof(struct core_contents) + sizeof(struct core_file_use) + size;
}

static void expire(struct loop_timer *timer)
{
    struct core *core = container_of(timer, struct core, contents_expiry);

    list_for_each (contents, &core->file_contents, struct core_contents, age_link) {
        uint64_t left = time_left(contents->asked, WALK_TIME, core_tick(core));

        if (left > 0) {
            loop_start_timer(core->loop, timer, left);
            break;
        }
        contents_drop(core, contents->node);
    }
}

void contents_init(struct core *core)
{
    list_init(&core->file_contents);
    core->contents_expiry.expired = expire;
}

bool contents_fit(const struct core *core, const struct core_node *node)
{
    uint64_t bytes = bytes_charged(node->attr.size);

    return cache_bytes_in_use(core) + bytes <= core->config.cache_size &&
           core->file_contents_bytes + bytes <= core->config.cache_size / CACHE_SHARE;
}

struct core_contents *contents_expect(struct core *core, struct core_node *node,
                                      struct backend_credentials *credentials)
{
    struct core_contents *contents = xzalloc(sizeof(*contents));

    contents_drop(core, node);
    node_use(node)->contents = contents;
    contents->node = node;
    contents->credentials = credentials_ref(credentials);
    if (S_ISREG(node->attr.mode)) {
        contents->size = node->attr.size;
        core->file_contents_bytes += bytes_charged(contents->size);
        list_append(&core->file_contents, &contents->age_link);
        if (!timer_is_running(&core->contents_expiry))
            loop_start_timer(core->loop, &core->contents_expiry, WALK_TIME);
    }
    cache_charge(core, bytes_charged(contents->size));
    return contents;
}

static void set_size(struct core *core, struct core_contents *contents, size_t size)
{
    if (list_is_linked(&contents->age_link))
        core->file_contents_bytes += size - contents->size;
    cache_refund(core, bytes_charged(contents->size));
    cache_charge(core, bytes_charged(size));
    contents->size = size;
}

static void fill(struct core *core, struct core_contents *contents, const void *bytes, size_t size)
{
    set_size(core, contents, size);
    contents->bytes = xzalloc(size + 1);
    if (size > 0)
        memcpy(contents->bytes, bytes, size);
    waiters_wake(core, &contents->node->use->waiters);
}

bool contents_are_expected(const struct core_node *node, uint64_t asked)
{
    return node_contents(node) && node_contents(node)->asked == asked;
}

void contents_arrived(struct core *core, struct core_node *node, uint64_t asked,
                      const struct backend_op *op)
{
    struct core_contents *contents = node_contents(node);

    if (!contents_are_expected(node, asked))
        return;
    bool is_whole = op->kind == OP_READLINK || (op->end_of_file && op->count == node->attr.size);
    bool is_current =
        op->attr.mode ? attr_same_version(&op->attr, &node->attr) : !contents->is_crossed;

    if (op->error == 0 && is_whole && is_current)
        fill(core, contents, op->data, op->count);
    else
        contents_drop(core, node);
}

void contents_outdate(struct core *core, struct core_node *node)
{
    struct core_contents *contents = node_contents(node);

    if (contents && !contents->bytes)
        contents->is_crossed = true;
    else
        contents_drop(core, node);
}

void contents_keep_text(struct core *core, struct core_node *node, const char *text,
                        struct backend_credentials *credentials, uint64_t sent)
{
    if (!core->backend->can_peek)
        return;
    struct core_contents *contents = contents_expect(core, node, credentials);
    contents->asked = sent;
    fill(core, contents, text, strlen(text));
}

void contents_free(struct core *core, struct core_contents *contents)
{
    if (!contents)
        return;
    if (list_is_linked(&contents->age_link))
        core->file_contents_bytes -= bytes_charged(contents->size);
    list_remove(&contents->age_link);
    if (list_is_empty(&core->file_contents))
        loop_stop_timer(core->loop, &core->contents_expiry);
    cache_refund(core, bytes_charged(contents->size));
    credentials_unref(contents->credentials);
    free(contents->bytes);
    free(contents);
}

void contents_drop(struct core *core, struct core_node *node)
{
    if (!node_contents(node))
        return;
    contents_free(core, node->use->contents);
    node->use->contents = NULL;
    waiters_wake(core, &node->use->waiters);
    node_trim_use(node);
}
