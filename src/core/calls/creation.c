/*
 * Owns the creations. Whatever a draft has that the backend lacks is covered by one that is no
 * later in the log than the answer that promised it. A file's creation sends the file as it is when
 * its turn comes, so changes until then need no other. A directory's attributes depend on what is
 * done in it before and after, so each change to them has its own.
 */
#include "creation.h"

static struct core_creation *creation_new(struct core_draft *draft, enum core_creation_kind kind,
                                          const struct core_draft *dir, const char *text)
{
    struct core *core = draft_core(draft);
    struct core_author *author = draft->tree->author;
    size_t text_size = text ? strlen(text) + 1 : 0;
    struct core_creation *creation = xzalloc(sizeof(*creation) + text_size);

    creation->change = (struct core_early_change){
        .kind = CHANGE_CREATION,
        .verb = kind == CREATION_NAME ? "create" : "change",
        .participle = kind == CREATION_NAME ? "created" : "changed",
        .dir = dir->node,
        .name = text ? memcpy(creation->text, text, text_size) : NULL,
        .credentials = draft->tree->credentials,
    };
    change_log_add(core, &creation->change);
    creation->kind = kind;
    creation->draft = draft;
    creation->turn = author->last_turn = creation->change.answered;
    creation->level = dir->depth + (text != NULL);

    struct core_level *level = &author->levels[creation->level];
    author->levels_used = max_u64(author->levels_used, creation->level + 1);
    list_append(&level->unfinished, &creation->level_link);
    list_append(kind == CREATION_NARROWING     ? &author->ready
                : creation_is_prompt(creation) ? &author->prompt_queue
                                               : &level->queue,
                &creation->queue_link);
    list_append(&draft->creations, &creation->draft_link);
    draft->prompt_creations += creation_is_prompt(creation);
    draft->tree->creations++;
    author->creations++;
    core->stats.early_creations++;
    draft_review(draft);
    loop_defer(core->loop, &core->drafts->gate);
    return creation;
}

void creation_end(struct core_creation *creation)
{
    struct core_draft *draft = creation->draft;
    struct core *core = draft_core(draft);
    struct core_author *author = draft->tree->author;

    if (creation->name)
        creation->name->creation = NULL;
    if (draft->being_sent == creation)
        draft->being_sent = NULL;
    list_remove(&creation->draft_link);
    list_remove(&creation->level_link);
    list_remove(&creation->queue_link);
    list_splice(&author->ready, &draft->parked);
    draft->prompt_creations -= creation_is_prompt(creation);
    draft->tree->creations--;
    if (--author->creations == 0)
        author->levels_used = 0;
    core->stats.finished_creations++;
    change_log_end(core, &creation->change);
    free(creation);
    draft_review(draft);
    drafts_wake(core);
}

void creation_touch_dir(struct core_draft *dir)
{
    draft_touch(dir, true);
    /* An mtime that was set before would otherwise be sent after. */
    list_for_each (creation, &dir->creations, struct core_creation, draft_link)
        if (creation != dir->being_sent)
            creation->set &= ~SET_MTIME;
}

void creation_add_name(struct core_draft *dir, const char *text, struct core_draft *file)
{
    struct core_draft_name *name = draft_add_name(dir, text, file);

    name->creation = creation_new(file, CREATION_NAME, dir, text);
    name->creation->name = name;
    creation_touch_dir(dir);
}

static struct core_creation *next_of(const struct core_draft *file, const struct core_creation *but)
{
    list_for_each (creation, &file->creations, struct core_creation, draft_link)
        if (creation != file->being_sent && creation != but)
            return creation;
    return NULL;
}

/* It goes by a name that cannot be taken back. There is one, or that name's creation would do. */
static struct core_creation *update_new(struct core_draft *file)
{
    list_for_each (name, &file->names, struct core_draft_name, file_link)
        if (!name->creation || name->creation == file->being_sent)
            return creation_new(file, CREATION_UPDATE, name->dir, name->text);
    return NULL;
}

void creation_update_file(struct core_draft *file)
{
    if (!next_of(file, NULL))
        update_new(file);
    draft_review(file);
}

/*
 * Programs set the times, the owner and the mode in a row. One call does for them all. The log
 * cannot tell what came last, since a rename keeps its file's place there.
 */
static struct core_creation *update_to_join(const struct core_draft *dir)
{
    struct core_creation *last =
        list_item_or_null(dir->creations.prev, &dir->creations, struct core_creation, draft_link);

    return last && last->turn == dir->tree->author->last_turn && last->kind == CREATION_UPDATE &&
                   last != dir->being_sent
               ? last
               : NULL;
}

void creation_update_dir(struct core_draft *dir, unsigned set, unsigned chosen)
{
    struct core_creation *creation = update_to_join(dir);

    if (!creation)
        creation = creation_new(dir, CREATION_UPDATE, dir, NULL);
    creation->set |= set;
    creation->chosen |= chosen;
    creation->attr = dir->attr;
}

void creation_narrow_dir(struct core_draft *dir)
{
    creation_new(dir, CREATION_NARROWING, dir, NULL);
}

void creation_cancel_name(struct core_draft_name *name)
{
    struct core_draft *file = name->file, *dir = name->dir;
    struct core_creation *creation = name->creation;
    bool is_last = file->names.next == file->names.prev;

    assert(creation && creation != file->being_sent);
    if (!is_last) {
        struct core_creation *heir = next_of(file, creation);

        if (!heir && draft_has_unsent_state(file))
            heir = update_new(file);
        if (heir)
            change_log_bequeath(&creation->change, &heir->change);
    }
    creation_end(creation);
    draft_free_name(name);
    creation_touch_dir(dir);
    if (!is_last) {
        draft_touch(file, false);
        draft_review(file);
        return;
    }
    list_for_each (other, &file->creations, struct core_creation, draft_link)
        creation_end(other);
    draft_free(file);
}
