/*
 * A stand-in is the hidden name that keeps an open file on the backend after its own name has
 * gone. A holder is a private directory of stand-ins that rmdir has moved out of its way, and is
 * a stand-in itself.
 */
#pragma once

#include "job.h"

#define STAND_IN_PREFIX ".briskfs-"
#define STAND_IN_FORMAT STAND_IN_PREFIX "%016llx-%016llx-%llx"

struct stand_in {
    struct list link;
    struct node *node; /* NULL until it exists */
    struct node *dir;
    struct credentials *credentials;
    unsigned pins; /* requests that are using it, and the stand-ins in a holder */
    bool in_flight;
    bool is_kept; /* the user's file still: its name is not hidden, and nothing removes it */
    char name[80];
};

/* Whether a name must be kept for this file when its last one is removed. */
bool stand_in_needed(const struct core *core, const struct node *node);
/* Gives the request's subject a stand-in in `dir`, by OP_LINK or by OP_RENAME from `name`. */
int stand_in_make(struct job *job, enum op_kind how, struct node *dir, const char *name);
/*
 * A file that a rename moves aside is only kept, until the rename is known to have worked. These
 * then make it a true stand-in, or give it back its name.
 */
int stand_in_confirm(struct job *job);
int stand_in_undo(struct job *job, const char *name);
/* Removes it, if nothing needs it any more. */
void stand_in_review(struct core *core, struct stand_in *stand_in);
void stand_in_unpin(struct job *job);

bool stand_ins_are_in(const struct core *core, const struct node *dir);
/* Moves them all from `dir` to a holder in `parent`. Gives 0, WAIT or -EBUSY. */
int stand_ins_move_out(struct job *job, struct node *dir, struct node *parent);
bool stand_in_is_in_use(const struct core *core, const char *name);
void stand_ins_log_remaining(struct core *core);

/* Whether the name is a stand-in of this daemon, or of a dead one of this host. */
bool name_is_hidden(struct core *core, const char *name);
/* A listing showed a hidden name. Removes it, unless it is in use. */
void orphan_reap(struct core *core, struct dir *dir, const char *name,
                 struct credentials *credentials);
