/*
 * Owns the queues of creations that are not being sent yet. One goes through these in turn:
 *
 *   - It waits a moment, in which a program may finish the file, rename it or remove it.
 *   - It waits for the earlier ones that lie deeper in the tree. So a directory gets its last mode
 *     and times after what is in it, and a file that says "done" comes after the subdirectories.
 *     What deeper ones depend on is prompt, and is spared this.
 *   - It waits for the prompt ones of the directories above, and for its draft's one delivery.
 *
 * Only earlier creations and prompt ones are waited for, and prompt ones only wait for those above
 * them. So there is no cycle, and a busy tree starves nothing.
 */
#include "schedule.h"

#include "calls/creation.h"
#include "calls/delivery.h"
#include "calls/open_file.h"

#define DELAY (200 * MILLISECOND)
/* As long as the write buffer keeps data. */
#define DELAY_WHILE_OPEN SECOND
#define DELIVERIES_MAX 256
/* Each delivery has a copy of its data. */
#define BYTES_BEING_SENT_MAX ((uint64_t)16 << 20)

/* Callers would soon have to wait, so nothing is kept back. */
static bool is_pressed(const struct core *core)
{
    return core->stats.pending_creations >= CREATIONS_MAX / 4 ||
           core->stats.pending_creation_bytes >= DRAFT_MEMORY_MAX / 4;
}

/* If not, brings `next_due` forward to when it will be. */
static bool is_due(const struct core_creation *creation, uint64_t delay, uint64_t *next_due)
{
    uint64_t due = creation->turn + delay;

    if (creation_is_hurried(creation) || due <= loop_now(draft_core(creation->draft)->loop))
        return true;
    *next_due = min_u64(*next_due, due);
    return false;
}

static void take_due(struct core_author *author, struct list *queue, uint64_t before,
                     uint64_t *next_due)
{
    list_for_each (creation, queue, struct core_creation, queue_link) {
        if (creation->turn > before ||
            !(is_pressed(author->core) || is_due(creation, DELAY, next_due)))
            return;
        list_remove(&creation->queue_link);
        list_append(&author->ready, &creation->queue_link);
    }
}

static void fill_ready_queue(struct core_author *author, uint64_t *next_due)
{
    uint64_t oldest_deeper = UINT64_MAX;

    take_due(author, &author->prompt_queue, UINT64_MAX, next_due);
    for (unsigned depth = author->levels_used; depth-- > 0;) {
        struct core_level *level = &author->levels[depth];
        const struct core_creation *oldest = list_item_or_null(
            level->unfinished.next, &level->unfinished, struct core_creation, level_link);

        take_due(author, &level->queue, oldest_deeper, next_due);
        if (oldest)
            oldest_deeper = min_u64(oldest_deeper, oldest->turn);
    }
}

static bool is_being_written(const struct core_creation *creation, uint64_t *next_due)
{
    const struct core_node *node = creation->draft->node;

    if (!node_is_open(node))
        return false;
    list_for_each (file, &node->use->files, struct core_open_file, node_link)
        if ((file->flags & O_ACCMODE) != O_RDONLY)
            return !is_due(creation, DELAY_WHILE_OPEN, next_due);
    return false;
}

static struct core_draft *parent_of(const struct core_draft *dir)
{
    const struct core_draft_name *name =
        list_item_or_null(dir->names.next, &dir->names, struct core_draft_name, file_link);

    return name ? name->dir : NULL;
}

static struct core_draft *prompt_from(struct core_draft *dir)
{
    while (dir && dir->prompt_creations == 0)
        dir = parent_of(dir);
    return dir;
}

static bool is_first_of_its_dir(const struct core_creation *creation)
{
    return creation->draft->creations.next == &creation->draft_link;
}

/* The draft whose next end of a creation this one must wait for, or NULL. */
static struct core_draft *obstacle_to(const struct core_creation *creation)
{
    struct core_draft *draft = creation->draft;

    if (draft->being_sent)
        return draft;
    if (node_is_dir(draft->node) && creation->kind == CREATION_UPDATE &&
        !is_first_of_its_dir(creation))
        return draft;
    /* A name would race with the mtime that its directory is being given. */
    if (creation->name && creation->name->dir->being_sent)
        return creation->name->dir;
    list_for_each (name, &draft->names, struct core_draft_name, file_link) {
        struct core_draft *dir =
            name == creation->name || !name->creation ? prompt_from(name->dir) : NULL;

        if (dir)
            return dir;
    }
    return NULL;
}

static bool has_room(const struct core_author *author)
{
    return author->deliveries < min_u64(DELIVERIES_MAX, author->core->config.max_inflight) &&
           author->bytes_being_sent < BYTES_BEING_SENT_MAX;
}

static void became_due(struct loop_timer *timer)
{
    struct core *core = container_of(timer, struct core_author, next_due)->core;

    loop_defer(core->loop, &core->drafts->gate);
}

void schedule_run(struct core_author *author)
{
    struct loop *loop = author->core->loop;
    uint64_t next_due = UINT64_MAX;

    list_for_each (creation, &author->still_open, struct core_creation, queue_link) {
        if (is_being_written(creation, &next_due))
            continue;
        list_remove(&creation->queue_link);
        list_append(&author->ready, &creation->queue_link);
    }
    fill_ready_queue(author, &next_due);
    for (struct list *link; has_room(author) && (link = list_pop(&author->ready));) {
        struct core_creation *creation = container_of(link, struct core_creation, queue_link);
        struct core_draft *obstacle = obstacle_to(creation);

        if (obstacle)
            list_append(&obstacle->parked, link);
        else if (is_being_written(creation, &next_due))
            list_append(&author->still_open, link);
        else
            delivery_start(creation);
    }
    author->next_due.expired = became_due;
    if (next_due == UINT64_MAX)
        loop_stop_timer(loop, &author->next_due);
    else
        loop_start_timer(loop, &author->next_due, time_left(next_due, 0, loop_now(loop)));
}
