/*
 * A model of promises P1 to P5, and P10. It watches the store, the RPCs and the requests, keeps the
 * history of every name, and calls broken() when a process sees, or the server is sent, what no
 * promise allows. It knows nothing of how the core works.
 */
#pragma once

#include "server.h"
#include "syscalls.h"

struct model {
    bool enabled;
    bool rights_never_change; /* so a removal that is answered early is never refused */
    struct core_config config;
    struct table histories;
    struct list pending; /* early removals that the server has not answered */
    struct list writes;
    bool dirs_have_moved;
    struct intent **intents; /* by id; only with create=eager */
    size_t intent_count;
    bool trees_are_shared;             /* another client has changed something in one */
    uint64_t last_activity, last_sync; /* times; the first is of a change or a reply */

    /* What was checked, so that a run can show that it checked something. */
    unsigned names_seen, passes, early_removals, early_rmdirs, late_failures;
    unsigned reads, writes_stored, writes_synced, linked_opens, successors, pauses;
    unsigned early_creations, tree_views, tree_reads, strangers, synced_names, ordered_changes;
    unsigned named_failures, refused_changes, trees_ended;
    /* What was let pass. */
    unsigned stale_calls, stragglers, hidden_names, lost_dirs, given_up;
};

extern struct model model;

void model_start(const struct core_config *config, bool enabled);
void model_stop(void);

/* Files are inode numbers, and 0 is none. */
void model_name_changed(uint64_t dir, const char *name, uint64_t file);
void model_name_seen(uint64_t dir, const char *name, uint64_t file, struct moment began,
                     bool is_in_the_way);
void model_pass_ended(const struct stream *stream);

/* A regular file's contents have a serial number, which its attributes carry as `blocks`. */
void model_contents_changed(uint64_t file, uint64_t serial);
void model_contents_written(uint64_t file, struct moment began);
void model_contents_seen(uint64_t file, uint64_t serial, struct moment began, bool by_open);

void model_write_begins(const struct descriptor *descriptor, const struct message *message);
void model_write_returned(uint64_t file);
void model_data_read(const struct descriptor *descriptor, const struct message *message);
void model_size_seen(uint64_t file, uint64_t size, struct moment began);
void model_server_restarted(void);
void model_all_written(void);

/* A system call that takes a path. */
void model_call_begins(struct process *process);
void model_name_followed(struct process *process, uint64_t dir, const char *name,
                         struct moment began);
void model_file_opened(const struct message *message, uint64_t file);
/* The kernel's own link count of the file is zero. */
void model_link_refused(const struct way *source, uint64_t file);
void model_call_was_stale(const struct process *process, enum core_request_kind kind);

void model_request_sent(struct message *message);
/* Also for one whose caller was killed, which is never answered. */
void model_request_ended(struct message *message, int error);
void model_request_answered(struct message *message);
void model_rpc_sent(struct rpc *rpc);
void model_rpc_ran(const struct rpc *rpc);
void model_rpc_answered(const struct rpc *rpc);

static inline bool model_has_trees(void)
{
    return model.enabled && model.config.creates == CREATE_EAGER;
}

/* The inode number of a file that was answered before the server had it. */
static inline bool is_provisional(uint64_t number)
{
    return number >> 63;
}

/* Checks an answer's attributes, and puts the file's id in the place of a provisional number. */
void model_file_shown(const struct message *message, struct core_found *found);
/* The file that was set aside for what the RPC makes, or NULL. */
struct stored_file *model_file_reserved(const struct rpc *rpc, uint32_t mode);
void model_file_touched(uint64_t file, bool contents);
/* False for a file that only the model of trees can judge, at some time since the step. */
bool model_follows_bytes(uint64_t file, uint64_t since);
void model_all_created(void);

/* Between the model's own files. */

#define NOT_YET UINT64_MAX

/* One meaning that a name had on the server. Times are steps, unless they are moments. */
struct version {
    uint64_t file;
    uint64_t mistaken_for; /* what a rename seemed to move, by a cached name that was stale */
    uint64_t made;
    struct moment finished; /* for whoever made it, which takes a reply if that is the mount */
    uint64_t requested;     /* when a request through the mount made it out of nothing, or 0 */
    uint64_t acknowledged;  /* from then on P1 rules out every earlier version */
    bool is_foreign;        /* another client made it */
    bool kept_stamp;        /* another client made it, and the directory's stamp did not move */
    uint64_t first_missed;  /* the time at which a lookup first missed it for that reason */
};

struct early_removal {
    struct list pending_link;
    struct early_removal *previous;
    struct history *history;
    uid_t uid;
    bool is_dir;
    bool doubtful; /* a directory that a late failure may have called off */
    uint64_t requested, answered, settled;
};

/* The last change to a name or a file in a tree that the mount has answered with success. */
struct promise {
    uint64_t answered;
    uid_t uid;
    unsigned running; /* requests for further ones */
    bool is_disputed; /* by another client, a failure that was reported, or one half way */
};

struct history {
    struct table_link link;
    struct history *next_in_dir; /* the chain starts at the name "" */
    uint64_t dir;
    struct version *versions; /* the first is always "absent" */
    size_t count;
    size_t ran_version;          /* what the mount's last change left, */
    uint64_t ran_step, replied;  /* when that was, and when the core was told */
    uint64_t replied_at;         /* the latter as a time */
    struct early_removal *early; /* the latest */
    struct moment taken_at;      /* the last change that the mount was not told of */
    struct moment seemed_moved;  /* by a rename onto another name of its file, which does nothing */
    uint64_t lost_step;          /* of "": the last ESTALE for a lookup or rights in it */
    unsigned times_listed;

    /* In a tree: what the name should be, what it was if that is none, and its last draft. */
    uint64_t intended, removed, draft;
    uint64_t requested;
    bool is_guarded; /* its removal was early only because the file was a draft */
    struct promise promise;
    char name[];
};

struct history *history_of(uint64_t dir, const char *name);
/* Whether the backend lost its path after `began`, because another client had renamed it away. */
bool model_dir_seemed_removed(uint64_t dir, struct moment began);
/* Whether the name has led to the file ever since it was passed. */
bool model_name_has_stayed(const struct way *way, uint64_t file);
void model_truncation_ran(const struct rpc *rpc);
void model_data_request_answered(const struct message *message);
void model_data_rpc_ran(const struct rpc *rpc);
void model_data_rpc_answered(const struct rpc *rpc);
void model_data_stop(void);

/* Whether it may have been part of a new tree at some time since the step. */
bool model_was_new(uint64_t file, uint64_t since);
bool model_was_draft(uint64_t file);
void model_tree_request_sent(struct message *message);
void model_tree_request_ended(struct message *message);
void model_tree_name_seen(uint64_t dir, const char *name, uint64_t file, uint64_t began);
void model_tree_name_listed(const struct history *history, uint64_t began);
void model_tree_name_changing(const struct history *history);
/* `behind` is the request that it is for, if that is still waiting. */
void model_tree_rpc_sent(struct rpc *rpc, const struct message *behind);
void model_stand_in_made(struct rpc *rpc);
void model_tree_rpc_ran(const struct rpc *rpc);
void model_tree_rpc_answered(const struct rpc *rpc);
void model_trees_restarted(void);
void model_trees_stop(void);
