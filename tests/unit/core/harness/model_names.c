/*
 * What a lookup or a pass may show (P1, P2, P4). A version of a name may be shown until a later
 * one rules it out: at once when the mount acknowledged that one, and otherwise once it is older
 * than the observer's allowance. A pending removal rules out what came before, and shows nothing.
 */
#include "model.h"

#include <stdlib.h>
#include <string.h>

#define LOOKUP_AGE_MAX SECOND /* of a name that is missing, or in the way */
#define OPENDIR_GRACE (MILLISECOND / 2)
#define KERNEL_DELAY_MAX (100 * MILLISECOND)

struct model model;

struct observation {
    uint64_t began;        /* it must show what the mount acknowledged before this step, */
    struct moment horizon; /* and what anybody did before both this step and this time */
    uint64_t cutoff;       /* names that were requested after this step are left out */
};

struct history *history_of(uint64_t dir, const char *name)
{
    size_t size = strlen(name) + 1;
    uint32_t hash = stable_hash(name, size) + dir;

    for (struct table_link *link = table_find(&model.histories, hash); link;
         link = table_find_next(link)) {
        struct history *history = container_of(link, struct history, link);
        if (history->dir == dir && strcmp(history->name, name) == 0)
            return history;
    }

    struct history *history = xzalloc(sizeof(*history) + size);
    memcpy(history->name, name, size);
    history->dir = dir;
    history->versions = xzalloc(sizeof(*history->versions));
    history->count = 1;
    table_insert(&model.histories, &history->link, hash);
    if (*name) {
        struct history *head = history_of(dir, "");
        history->next_in_dir = head->next_in_dir;
        head->next_in_dir = history;
    }
    return history;
}

void model_start(const struct core_config *config, bool enabled)
{
    model = (struct model){.enabled = enabled, .config = *config};
    list_init(&model.pending);
    list_init(&model.writes);
}

void model_stop(void)
{
    table_for_each (link, &model.histories) {
        struct history *history = container_of(link, struct history, link);
        table_remove(&model.histories, link);
        for (struct early_removal *removal; (removal = history->early); free(removal))
            history->early = removal->previous;
        free(history->versions);
        free(history);
    }
    table_trim(&model.histories);
    model_data_stop();
    model_trees_stop();
}

void model_name_changed(uint64_t dir, const char *name, uint64_t file)
{
    if (!model.enabled)
        return;

    struct history *history = history_of(dir, name);
    if (model_has_trees() && *name != '/')
        model_tree_name_changing(history);
    history->versions =
        xreallocarray(history->versions, history->count + 1, sizeof(*history->versions));

    struct moment now = moment_now(), not_yet = {NOT_YET, NOT_YET};
    history->versions[history->count++] = (struct version){
        .file = file,
        .made = now.step,
        .finished = store.serving ? not_yet : now,
        .acknowledged = NOT_YET,
        .is_foreign = !store.serving,
        .kept_stamp = !store.serving && !store.traits.counts_changes &&
                      file_time_compare(store_file(dir)->attr.ctime, store_time()) == 0};
    if (!store.serving)
        history->taken_at = now;
}

static bool rules_out_earlier(const struct version *version, const struct observation *seen)
{
    return version->acknowledged < seen->began || (version->finished.step < seen->horizon.step &&
                                                   version->finished.time <= seen->horizon.time);
}

static bool is_hidden(const struct history *history, const struct version *version,
                      const struct observation *seen)
{
    const struct early_removal *removal = history->early;

    return removal && removal->settled == NOT_YET && !removal->doubtful &&
           removal->answered < seen->began && version->made < removal->answered;
}

#define ANY_FILE UINT64_MAX

static bool may_show(const struct history *history, uint64_t file, const struct observation *seen)
{
    if (file == 0 && history->early && history->early->settled > seen->horizon.step)
        return true;
    if (file == 0 && history->seemed_moved.time > seen->horizon.time)
        return true;
    for (size_t i = history->count; i-- > 0;) {
        const struct version *version = &history->versions[i];
        bool matches = file == ANY_FILE ? version->file != 0 : version->file == file;

        if (matches && (file == 0 ||
                        (version->requested <= seen->cutoff && !is_hidden(history, version, seen))))
            return true;
        if (file && file == version->mistaken_for && version->finished.time > seen->horizon.time)
            return true;
        if (rules_out_earlier(version, seen))
            break;
    }
    return false;
}

/*
 * Our own changes carry a complete listing forward by their stamps. So a name that another client
 * made without moving the stamp may be missed, until a second after it is first looked for.
 */
static bool may_hide_behind_stamp(struct history *history, struct moment began)
{
    size_t first = history->count;

    while (history->versions[first - 1].file != 0)
        first--;
    if (!server.personality.gives_dir_before || first == history->count ||
        !history->versions[first].kept_stamp)
        return false;

    struct version *version = &history->versions[first];
    if (!version->first_missed)
        version->first_missed = loop_now(test_loop);
    model.hidden_names++;
    return began.time < version->first_missed + LOOKUP_AGE_MAX;
}

/* What a change through the mount left is as old as its reply, however slow that was. */
static bool is_just_left(const struct history *history, uint64_t file, struct moment began)
{
    return history->replied && history->versions[history->ran_version].file == file &&
           began.time < history->replied_at + LOOKUP_AGE_MAX;
}

void model_name_seen(uint64_t dir, const char *name, uint64_t file, struct moment began,
                     bool is_in_the_way)
{
    if (!model.enabled || is_stand_in(name))
        return;
    model_tree_name_seen(dir, name, file, began.step);
    if (model_was_new(dir, began.step))
        return;

    uint64_t allowance = file && !is_in_the_way
                             ? model.config.acdirmax + server.slowest_reply + KERNEL_DELAY_MAX
                             : LOOKUP_AGE_MAX;
    struct observation seen = {
        began.step, {began.step, began.time - min_u64(allowance, began.time)}, NOT_YET};
    struct observation lenient = {began.step, {0, 0}, NOT_YET};
    struct history *history = history_of(dir, name);

    model.names_seen++;
    if (!file && !may_show(history, file, &seen) && model_dir_seemed_removed(dir, began)) {
        model.lost_dirs++;
        return;
    }
    require(may_show(history, file, &lenient), "P1: a lookup of %ju/%s gives inode %ju",
            (uintmax_t)dir, name, (uintmax_t)file);
    require(may_show(history, file, &seen) || is_just_left(history, file, began) ||
                (!file && may_hide_behind_stamp(history, began)),
            "P4: a lookup of %ju/%s gives inode %ju", (uintmax_t)dir, name, (uintmax_t)file);
}

/* Contents have a history like a name's, under a name that no file can have. */
#define CONTENTS "/"

void model_contents_changed(uint64_t file, uint64_t serial)
{
    model_name_changed(file, CONTENTS, serial);
}

void model_contents_written(uint64_t file, struct moment began)
{
    struct history *history = history_of(file, CONTENTS);

    /* With several writers, the caller's own is this one or a later one. */
    for (size_t i = 0; i < history->count; i++) {
        struct version *version = &history->versions[i];
        if (version->made > began.step && version->finished.step == NOT_YET) {
            version->acknowledged = min_u64(version->acknowledged, moment_now().step);
            return;
        }
    }
}

void model_contents_seen(uint64_t file, uint64_t serial, struct moment began, bool by_open)
{
    uint64_t allowance = by_open ? 0 : model.config.acregmax + KERNEL_DELAY_MAX;
    struct observation seen = {
        began.step, {began.step, began.time - min_u64(allowance, began.time)}, NOT_YET};

    /* A draft counts its own blocks, and the cache may keep those. */
    if (!model_follows_bytes(file, began.step) || (!by_open && model_was_draft(file)))
        return;
    require(may_show(history_of(file, CONTENTS), serial, &seen),
            "P4: %s shows inode %ju as it was after its write number %ju",
            by_open ? "open" : "stat", (uintmax_t)file, (uintmax_t)serial);
}

/* Nothing is read ahead for this, so it holds with prefetch=off too. */
static bool is_reopened_by_deleter(const struct stream *stream)
{
    const struct process *process = leader_of(stream->process);

    return stream->is_reopened && model.config.deletes != DELETE_SYNC &&
           (process->long_run_at || (process->parent && process->parent->childrens_long_run_at));
}

static struct moment pass_horizon(const struct stream *stream)
{
    struct moment walk_began = stream->process->walk_began;

    /* Nothing is read ahead for a caller that cannot be named. */
    if (walk_began.step && stream->process->pid &&
        (model.config.prefetch || is_reopened_by_deleter(stream))) {
        model.pauses += stream->resumed.step > walk_began.step;
        return stream->resumed.step > walk_began.step ? stream->resumed : walk_began;
    }
    if (stream->opened.step && stream->began.time - stream->opened.time <= OPENDIR_GRACE)
        return stream->opening;
    return stream->began;
}

static void check_listed(const struct history *history, const struct observation *seen)
{
    unsigned times = history->times_listed;
    const char *where = text("a pass lists %ju/%s", (uintmax_t)history->dir, history->name);
    struct observation without_cutoff = {seen->began, seen->horizon, NOT_YET};
    struct observation without_horizon = {seen->began, {0, 0}, NOT_YET};

    if (times > 0) {
        require(may_show(history, ANY_FILE, &without_horizon), "P1: %s, which was removed", where);
        require(may_show(history, ANY_FILE, &without_cutoff), "P4: %s, which is gone", where);
        require(may_show(history, ANY_FILE, seen), "P2: %s, which was made after it began", where);
    }
    require(times == 1 || may_show(history, 0, seen), "%s: %s %u times, though it was there",
            times > 1 || !may_show(history, 0, &without_horizon) ? "P1 or P2" : "P2 or P4", where,
            times);
}

void model_pass_ended(const struct stream *stream)
{
    uint64_t dir = stream->inode->attr.inode;
    struct observation seen = {stream->began.step, pass_horizon(stream), stream->first_answer.step};

    require(stream->dots == 2 || server.personality.lies, "a pass has %u dot entries",
            stream->dots);
    if (!model.enabled)
        return;
    model.passes++;
    for (size_t i = 0; i < stream->names.count; i++)
        history_of(dir, stream->names.items[i])->times_listed++;
    for (struct history *each = history_of(dir, "")->next_in_dir; each; each = each->next_in_dir) {
        model_tree_name_listed(each, seen.began);
        /* A stand-in that a test put there belongs to another daemon. */
        if (!is_stand_in(each->name) && !model_was_new(dir, min_u64(seen.began, seen.horizon.step)))
            check_listed(each, &seen);
        else if (is_stand_in(each->name) && !strstr(each->name, ".kept"))
            require(!each->times_listed || !each->ran_step, "P7: %s is listed", each->name);
        each->times_listed = 0;
    }
}
