/* A creation is a change to a draft, as the change log has it. */
#pragma once

#include "calls/change_log.h"
#include "calls/draft.h"

enum core_creation_kind {
    CREATION_NAME,      /* makes the file, or links it if another name has done that */
    CREATION_UPDATE,    /* sends data and attributes */
    CREATION_NARROWING, /* takes from others what a directory's mode no longer gives them */
};

struct core_creation {
    struct core_early_change change;
    enum core_creation_kind kind;
    struct core_draft *draft;
    struct core_draft_name *name; /* of a CREATION_NAME */
    struct list draft_link, level_link, queue_link;
    uint64_t turn; /* when it was answered, though it may hold an earlier one's place in the log */
    unsigned level;

    /* A directory's attributes as this change left them, or a file's when it began to be sent. */
    unsigned set, chosen;
    struct backend_attr attr;
    struct core_delivery *delivery;
    bool is_link; /* the backend had the file when it began to be sent */
    char text[];  /* `change.name` */
};

/* What lies below the directory waits for it. */
static inline bool creation_is_prompt(const struct core_creation *creation)
{
    return node_is_dir(creation->draft->node) && creation->kind != CREATION_UPDATE;
}

static inline bool creation_is_hurried(const struct core_creation *creation)
{
    return creation->turn <= creation->draft->tree->author->hurried_until;
}

void creation_add_name(struct core_draft *dir, const char *text, struct core_draft *file);
/* Makes sure that one is to come that will send all that has changed in a file or link. */
void creation_update_file(struct core_draft *file);
void creation_update_dir(struct core_draft *dir, unsigned set, unsigned chosen);
void creation_narrow_dir(struct core_draft *dir);
/* A name in the directory has come or gone. */
void creation_touch_dir(struct core_draft *dir);

/* The backend has it, the ledger has its failure, or it is not needed any more. */
void creation_end(struct core_creation *creation);
/* Takes back a name that is not being sent. With the last goes the draft, which must be empty. */
void creation_cancel_name(struct core_draft_name *name);
