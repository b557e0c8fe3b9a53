/*
 * Owns the answers about extended attributes. Each serves only the credentials that asked for it,
 * so nobody reads what the backend would refuse them, or meets another's error. None is older than
 * the version in its node's attributes. They have a table of their own, so that a node without any
 * pays nothing for them.
 */
#include "xattrs.h"

#include "cache/budget.h"
#include "cache/freshness.h"
#include "cache/waiters.h"

/* The part of cache_size that they may take. */
#define CACHE_SHARE 4
/* A node's answers are searched one by one. */
#define ANSWERS_PER_NODE 256

static struct core_xattr_answer *answer_from(struct table_link *link, const struct core_node *node)
{
    while (link && container_of(link, struct core_xattr_answer, link)->node != node)
        link = table_find_next(link);
    return link ? container_of(link, struct core_xattr_answer, link) : NULL;
}

static struct core_xattr_answer *first_of(const struct core *core, const struct core_node *node)
{
    return core->xattrs.count > 0
               ? answer_from(table_find(&core->xattrs, table_hash_pointer(node)), node)
               : NULL;
}

static struct core_xattr_answer *next_of(const struct core_xattr_answer *answer)
{
    return answer_from(table_find_next(&answer->link), answer->node);
}

static struct core_xattr_answer *oldest(const struct core *core)
{
    return list_item_or_null(core->xattrs_by_age.next, &core->xattrs_by_age,
                             struct core_xattr_answer, age_link);
}

static size_t bytes_of(const struct core_xattr_answer *answer)
{
    return sizeof(*answer) + strlen(answer->question) + 1 + answer->value.size + BUCKET_BYTES;
}

static void charge(struct core *core, const struct core_xattr_answer *answer)
{
    core->xattr_bytes += bytes_of(answer);
    cache_charge(core, bytes_of(answer));
}

static void refund(struct core *core, const struct core_xattr_answer *answer)
{
    core->xattr_bytes -= bytes_of(answer);
    cache_refund(core, bytes_of(answer));
}

static void drop(struct core *core, struct core_xattr_answer *answer)
{
    waiters_wake(core, &answer->waiters);
    table_remove(&core->xattrs, &answer->link);
    if (core->xattrs.count == 0)
        table_trim(&core->xattrs);
    list_remove(&answer->age_link);
    refund(core, answer);
    credentials_unref(answer->credentials);
    free(answer->value.bytes);
    free(answer);
}

static bool is_over_share(const struct core *core)
{
    return core->xattr_bytes > core->config.cache_size / CACHE_SHARE;
}

static void drop_oldest(struct core *core)
{
    uint64_t longest = max_u64(core->config.acregmax, core->config.acdirmax), now = core_tick(core);

    list_for_each (answer, &core->xattrs_by_age, struct core_xattr_answer, age_link) {
        if (!is_over_share(core) && answer->asked + longest > now)
            break;
        drop(core, answer);
    }
}

static void make_room_on(struct core *core, const struct core_node *node)
{
    struct core_xattr_answer *first_asked = NULL;
    unsigned count = 0;

    for (struct core_xattr_answer *each = first_of(core, node); each; each = next_of(each), count++)
        if (!first_asked || each->asked < first_asked->asked)
            first_asked = each;
    if (count >= ANSWERS_PER_NODE)
        drop(core, first_asked);
}

struct core_xattr_answer *xattrs_find(const struct core *core, const struct core_node *node,
                                      const struct backend_credentials *credentials,
                                      const char *question)
{
    struct core_xattr_answer *answer = first_of(core, node);

    while (answer && !(strcmp(answer->question, question) == 0 &&
                       credentials_equal(answer->credentials, credentials)))
        answer = next_of(answer);
    return answer;
}

bool xattrs_have_room(struct core *core)
{
    const struct core_xattr_answer *next_to_go = oldest(core);

    return !is_over_share(core) || !next_to_go->is_guess ||
           next_to_go->asked + WALK_TIME < core_tick(core);
}

struct core_xattr_answer *xattrs_expect(struct core *core, struct core_node *node,
                                        struct backend_credentials *credentials,
                                        const char *question, uint64_t asked)
{
    struct core_xattr_answer *answer = xattrs_find(core, node, credentials, question);
    size_t question_size = strlen(question) + 1;

    if (answer)
        drop(core, answer);
    make_room_on(core, node);
    drop_oldest(core);

    answer = xzalloc(sizeof(*answer) + question_size);
    answer->node = node;
    answer->credentials = credentials_ref(credentials);
    answer->asked = asked;
    memcpy(answer->question, question, question_size);
    list_init(&answer->waiters);
    list_append(&core->xattrs_by_age, &answer->age_link);
    table_insert(&core->xattrs, &answer->link, table_hash_pointer(node));
    charge(core, answer);
    return answer;
}

/* Any other error says nothing of the file, and may be gone by the next call. */
static bool is_verdict(int error)
{
    return error == 0 || error == -ENODATA || error == -EOPNOTSUPP || error == -EACCES;
}

void xattrs_arrived(struct core *core, struct core_node *node, uint64_t asked,
                    const struct backend_op *op)
{
    struct core_xattr_answer *answer = first_of(core, node);

    while (answer && answer->asked != asked)
        answer = next_of(answer);
    if (!answer)
        return;
    bool is_current = op->attr.mode ? attr_same_version(&op->attr, &node->attr) &&
                                          attr_same_rights(&op->attr, &node->attr)
                                    : !answer->is_crossed;
    if (!is_current || !is_verdict(op->error)) {
        drop(core, answer);
        return;
    }
    refund(core, answer);
    answer->has_come = true;
    answer->value.error = op->error;
    if (op->error == 0 && op->count > 0) {
        answer->value = xattr_value_of(op);
        answer->value.bytes = memcpy(xmalloc(op->count), op->data, op->count);
    }
    charge(core, answer);
    waiters_wake(core, &answer->waiters);
    /* A small value leaves that to the next call, which knows whether it is only a guess. */
    if (answer->value.size > sizeof(*answer))
        drop_oldest(core);
}

void xattrs_outdate(struct core *core, struct core_node *node)
{
    for (struct core_xattr_answer *answer = first_of(core, node), *next; answer; answer = next) {
        next = next_of(answer);
        if (answer->has_come)
            drop(core, answer);
        else
            answer->is_crossed = true;
    }
}

void xattrs_drop(struct core *core, struct core_node *node)
{
    for (struct core_xattr_answer *answer; (answer = first_of(core, node));)
        drop(core, answer);
}
