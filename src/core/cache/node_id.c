/*
 * Owns the table that node ids index. Every id that comes from the kernel is checked against it, so
 * a wrong one cannot reach memory. An id is used again only after the kernel has forgotten it.
 *
 * A program's file handle is an id and its generation, and may outlive both the node and the
 * daemon. So every use of an id has a new generation, and each daemon starts counting somewhere
 * else.
 */
#include "node_id.h"

/* Nodes are aligned, so the low bit tells a number from a pointer. Each cached file has a slot. */
union slot {
    struct core_node *node;
    uint64_t tagged;
};

#define SLOT_FREE 1    /* the rest is the next free id, or 0 */
#define SLOT_RETIRED 3 /* the rest is the count of lookups that the kernel still has */
#define TAG_BITS 2

struct core_node_ids {
    union slot *slots;
    uint32_t *generations;
    uint32_t count, capacity, first_free, last_generation;
};

void node_ids_init(struct core *core)
{
    core->ids = xzalloc(sizeof(*core->ids));
    core->ids->count = CORE_ROOT_ID;
    core->ids->last_generation = stable_hash(&core->host->daemon_id, sizeof(core->host->daemon_id));
}

void node_ids_free(struct core *core)
{
    free(core->ids->slots);
    free(core->ids->generations);
    free(core->ids);
}

uint64_t node_id(struct core *core, struct core_node *node)
{
    struct core_node_ids *ids = core->ids;

    if (node->id)
        return node->id;
    if (ids->first_free) {
        node->id = ids->first_free;
        ids->first_free = ids->slots[node->id].tagged >> TAG_BITS;
    } else {
        if (ids->count >= ids->capacity) {
            ids->capacity = ids->count + ids->count / 2 + 64;
            ids->slots = xreallocarray(ids->slots, ids->capacity, sizeof(*ids->slots));
            ids->generations =
                xreallocarray(ids->generations, ids->capacity, sizeof(*ids->generations));
        }
        node->id = ids->count++;
    }
    ids->slots[node->id].tagged = 0;
    ids->slots[node->id].node = node;
    ids->generations[node->id] = ++ids->last_generation;
    return node->id;
}

uint32_t node_generation(const struct core *core, const struct core_node *node)
{
    return core->ids->generations[node->id];
}

struct core_node *node_by_id(const struct core *core, uint64_t id)
{
    const struct core_node_ids *ids = core->ids;

    if (id < CORE_ROOT_ID || id >= ids->count || (ids->slots[id].tagged & SLOT_FREE))
        return NULL;
    return ids->slots[id].node;
}

static void free_slot(struct core_node_ids *ids, uint32_t id)
{
    ids->slots[id].tagged = (uint64_t)ids->first_free << TAG_BITS | SLOT_FREE;
    ids->first_free = id;
}

void node_id_release(struct core *core, struct core_node *node)
{
    if (node->id)
        free_slot(core->ids, node->id);
    node->id = 0;
}

void node_id_retire(struct core *core, struct core_node *node)
{
    assert(node->id > CORE_ROOT_ID && node->lookups > 0);
    /* A count that has stuck is too low, so its id is never used again. */
    uint64_t lookups = node->lookups < UINT32_MAX ? node->lookups : UINT64_MAX;
    core->ids->slots[node->id].tagged = lookups << TAG_BITS | SLOT_RETIRED;
    node->id = 0;
}

void node_id_forget_retired(struct core *core, uint64_t id, uint64_t lookups)
{
    struct core_node_ids *ids = core->ids;

    if (id < CORE_ROOT_ID || id >= ids->count ||
        (ids->slots[id].tagged & SLOT_RETIRED) != SLOT_RETIRED)
        return;
    if (lookups < ids->slots[id].tagged >> TAG_BITS)
        ids->slots[id].tagged -= lookups << TAG_BITS;
    else
        free_slot(ids, id);
}
