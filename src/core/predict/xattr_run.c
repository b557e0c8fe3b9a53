/*
 * Owns each process's habits and credits, and each listing's sweep for them. A habit is a question
 * that the process has put about two files or more. A sweep puts those questions about the other
 * files: once round the listing from where the process is, and then through the directories that
 * its walk has read ahead. A call costs a credit, and only asking earns any.
 */
#include "xattr_run.h"

#include "cache/freshness.h"
#include "cache/names.h"
#include "calls/xattr_read.h"
#include "predict/walk.h"

#include <linux/limits.h>

#define QUESTIONS_KEPT 8
/* A question is no habit any more once this many files have gone by without it. */
#define HABIT_FILES 32
#define CREDITS_MOST 256
#define CREDITS_PER_MISS_MOST 128
#define CREDITS_PER_MISS_OF_LISTER 32
/*
 * Whoever has an order of its own gains only once most of a directory is fetched. That is worth it
 * in a small one, or after a run that has covered this part of it.
 */
#define SMALL_LISTING 4096
#define RUN_SHARE 64
/* What waits longer than this for its reader was fetched early enough. */
#define TIMELY (WALK_TIME / 4)
#define SLOTS_AT_ONCE 4096
#define DIRS_AHEAD_MOST 64

struct past_question {
    char text[XATTR_NAME_MAX + 1];
    uint64_t last_file; /* the run's count of files when it was last put; 0 if it never was */
    bool is_repeated;
};

struct core_xattr_run {
    uint64_t id; /* changes when a habit is added, so that sweeps start again */
    uint64_t last_asked, files;
    uint32_t last_node;
    unsigned credits;
    struct past_question questions[QUESTIONS_KEPT];
};

/* A name of a file in a directory that has a listing, or nothing. */
struct place {
    struct core_listing *listing;
    const struct core_entry *entry;
};

/* Of a file's names, the process has most likely come by the one that was listed last. */
static struct place place_of(const struct core_node *node)
{
    const struct core_dir *dir = node->entry ? node->parent->dir : NULL;
    const struct core_entry *entry = node->entry;

    if (!dir)
        return (struct place){0};
    list_for_each (alias, node_aliases(node), struct core_alias, link) {
        if (alias->dir->dir->last_read > dir->last_read) {
            dir = alias->dir->dir;
            entry = alias->entry;
        }
    }
    return (struct place){dir->listing, entry};
}

static bool is_habit(const struct core_xattr_run *run, const struct past_question *question)
{
    return question->is_repeated && question->last_file + HABIT_FILES > run->files;
}

/* Says whether it is a habit. */
static bool note_question(struct core *core, struct core_xattr_run *run, const char *text)
{
    struct past_question *stalest = run->questions;

    for (size_t i = 0; i < QUESTIONS_KEPT; i++) {
        struct past_question *question = &run->questions[i];

        if (question->last_file != 0 && strcmp(question->text, text) == 0) {
            bool was_habit = is_habit(run, question);

            question->is_repeated |= question->last_file != run->files;
            question->last_file = run->files;
            if (question->is_repeated && !was_habit)
                run->id = core_tick(core);
            return question->is_repeated;
        }
        if (question->last_file < stalest->last_file)
            stalest = question;
    }
    /* With more questions to a file than fit, each would push out the next. */
    if (stalest->last_file == 0 || stalest->last_file + 1 < run->files) {
        *stalest = (struct past_question){.last_file = run->files};
        memcpy(stalest->text, text, strnlen(text, XATTR_NAME_MAX));
    }
    return false;
}

static unsigned credits_for_miss(const struct core_process *process,
                                 const struct core_listing *listing)
{
    uint64_t files = process->xattr_run->files;
    unsigned least = process_has_listed(process, listing->dir) ? CREDITS_PER_MISS_OF_LISTER : 1;

    if (listing->count > max_u64(SMALL_LISTING, RUN_SHARE * files))
        return 2;
    return max_u64(least, min_u64(files / 2, CREDITS_PER_MISS_MOST));
}

bool xattr_run_note(struct core *core, struct core_process *process, struct core_node *node,
                    const char *question, struct core_xattr_answer *answer)
{
    if (!process || !core->config.prefetch || core->config.acregmin == 0)
        return false;
    if (!process->xattr_run)
        process->xattr_run = xzalloc(sizeof(*process->xattr_run));

    struct core_xattr_run *run = process->xattr_run;
    uint64_t now = core_tick(core);
    if (run->last_asked + WALK_TIME < now)
        *run = (struct core_xattr_run){0};
    run->last_asked = now;
    run->files += run->last_node != node->id;
    run->last_node = node->id;

    bool is_habitual = note_question(core, run, question);
    struct core_listing *listing = answer ? NULL : place_of(node).listing;
    unsigned earned = 0;

    if (answer && answer->is_guess) {
        answer->is_guess = false;
        earned = answer->asked + TIMELY > now ? 2 : 1;
    } else if (listing && is_habitual) {
        /* It is not where the sweep expected it, so that starts again from here. */
        listing->xattr_sweep.process = 0;
        earned = credits_for_miss(process, listing);
    }
    run->credits = min_u64(run->credits + earned, CREDITS_MOST);
    return is_habitual && earned > 0;
}

/* False if it had to stop short. */
static bool ask_habits(struct core *core, struct core_process *process, struct core_node *node)
{
    struct core_xattr_run *run = process->xattr_run;

    for (size_t i = 0; i < QUESTIONS_KEPT; i++) {
        const struct past_question *question = &run->questions[i];

        if (!is_habit(run, question))
            continue;
        const struct core_xattr_answer *answer =
            xattrs_find(core, node, process->credentials, question->text);
        if (answer && xattr_may_answer(core, answer, run->last_asked))
            continue;
        if (run->credits == 0 || !xattr_read_ahead_has_room(core))
            return false;
        run->credits--;
        xattr_read_ahead(core, node, process->credentials, question->text);
    }
    return true;
}

/* Whether it has been through the listing, or may leave it out. */
static bool sweep_on(struct core *core, struct core_process *process, struct place from)
{
    const unsigned needed = RIGHT_READ | RIGHT_EXECUTE;
    struct core_listing *listing = from.listing;
    struct core_sweep *sweep = &listing->xattr_sweep;

    if (sweep->process != process->xattr_run->id)
        *sweep = (struct core_sweep){process->xattr_run->id,
                                     from.entry ? listing_slot_of(listing, from.entry) : 0, 0};
    if (sweep->passed >= listing->count ||
        (rights_known(core, listing->dir->node, process->credentials) & needed) != needed)
        return true;
    for (unsigned seen = 0; sweep->passed < listing->count; seen++, sweep->passed++) {
        uint32_t slot = sweep->first + sweep->passed;
        const struct core_entry *entry = listing->slots[slot % listing->count];
        struct core_node *node = entry->state == ENTRY_LIVE ? entry_node(entry) : NULL;

        /* Going round before the end has come would leave a hole where the listing grows. */
        if (seen == SLOTS_AT_ONCE || (slot >= listing->count && listing->fetching))
            return false;
        if (node && !S_ISLNK(node->attr.mode) && !(node->flags & NODE_GONE) &&
            !ask_habits(core, process, node))
            return false;
    }
    return true;
}

void xattr_run_read_ahead(struct core *core, struct core_process *process, struct core_node *node)
{
    struct core_listing *ahead[DIRS_AHEAD_MOST];
    struct place here = place_of(node);

    if (here.listing && !sweep_on(core, process, here))
        return;
    size_t count = walk_listings_ahead(process, ahead, DIRS_AHEAD_MOST);
    for (size_t i = 0; i < count; i++)
        if (!sweep_on(core, process, (struct place){ahead[i], NULL}))
            return;
}
