/*
 * Between the files of the model of new trees (P10). Beside the store it keeps what a local disk
 * would hold after the requests that have succeeded, for every directory made through the mount.
 */
#pragma once

#include "model.h"

/* What a file should be. Times are steps. */
struct intent {
    uint64_t id;
    uint64_t top;          /* of its tree, or 0 for a file that is in none */
    struct history *name;  /* its latest */
    struct history *names; /* of a directory: the head of their chain */
    uint64_t hidden_in;    /* where it lost a name while it was open, and not on the server */
    uint64_t requested, made, mode_changed, changed_on_server;
    uint64_t new_until; /* from then on the rest of the model judges it too */
    struct promise state, links;

    struct backend_attr attr;
    unsigned times; /* those that were set explicitly: SET_ATIME, SET_MTIME */
    char contents[CONTENTS_MAX];

    uint64_t unstable, lost;             /* on the server, one bit for each byte */
    unsigned writers;                    /* opens for writing that have not been flushed */
    bool has_their_data;                 /* another client's write was the last */
    const struct backend_file *intruder; /* opened after that, and for no caller */
    bool is_reserved;                    /* the server has not made it yet */
    bool is_sent;                        /* though it may have been asked to */
    bool was_asked_for;                  /* a request has set out to change it */
    bool was_guarded;                    /* its mode has denied its owner something */
    bool loses_mtime;     /* to the removal of a stand-in, or to another user's early one */
    bool was_in_doubt;    /* its MKDIR was sent twice */
    bool was_appended_to; /* or made big; model_data.c can follow neither */
    bool was_synced, has_failed;

    uint64_t provisional, shown, node; /* two inode numbers, and the node that had the second */
};

struct intent *intent_of(uint64_t file);
/* NULL for a file that is in no tree. */
struct intent *intent_in_tree(uint64_t file);
/* Whether it is known, and no change to it has been under way since the step. */
bool promise_is_firm(const struct promise *promise, uint64_t since);
bool is_change(const struct message *message);
bool has_late_failures(void);
/* Whether there has been any cause for a failure. */
bool may_have_failed(void);

#define for_each_name_in(each, dir)                                                                \
    for (struct history * (each) = (dir)->names->next_in_dir; (each); (each) = (each)->next_in_dir)

/* For the rest of the run, once the model cannot say which file is which. */
void give_up(const char *why);

void check_answer(const struct message *message);
void check_attr_shown(const struct backend_attr *attr, uint64_t began);
/* What the server has otherwise than intended, or NULL. */
const char *stored_difference(const struct intent *intent);
void check_sync(const struct message *message);
/* The user's creations from before the step must be on the server, but for those in this tree. */
void check_order(uid_t uid, uint64_t before, uint64_t top, bool removes, const char *what);
