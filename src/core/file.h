/* Open files. One is closed on the backend when the kernel and every call have let go of it. */
#pragma once

#include "job.h"

struct open_file {
    struct list all_link, node_link;
    unsigned references;
    struct node *node;
    struct node *predecessor; /* the node that the kernel opened, if another; see open.c */
    struct backend_file *backend_file;
    struct credentials *credentials;
    int flags;
    bool is_the_kernels; /* its open has been answered */
    bool has_written;    /* since its last flush */
    bool released, passes_writes_through, has_locked, has_flock;

    uint64_t *lock_owners; /* those that may hold POSIX locks through it */
    size_t lock_owner_count;
};

/* The reference that it returns is the kernel's, which open_file_release() gives up. */
struct open_file *open_file_new(struct core *core, struct node *node,
                                struct backend_file *backend_file, struct credentials *credentials,
                                int flags);
void open_file_release(struct core *core, struct open_file *file);
void open_file_unref(struct core *core, struct open_file *file);
void open_files_release(struct core *core);
/* Any file that has the node open, or NULL. */
struct open_file *file_of(const struct node *node);
/* A call on the request's file, as its opener. */
struct call *file_new_call(struct job *job, enum op_kind kind);
/*
 * Gives 0 or WAIT. The kernel lets go of a file when a caller is killed, though its truncation is
 * still in flight, and that must not land on what is written next.
 */
int file_wait_for_truncations(struct job *job, struct node *node);
/* Something that used the file has ended. */
void file_use_ended(struct core *core, struct node *node);

/* Open the request's subject, and then truncate it if asked. Each gives 0, WAIT or an error. */
int open_subject(struct job *job);
int open_truncate(struct job *job);
/*
 * Makes sure that the name which the kernel followed still leads to the node, since it may have
 * come from a cache. The first starts that; the second gives 0 or -ESTALE once it is done.
 */
void open_start_name_check(struct job *job, struct node *node);
int open_finish_name_check(struct job *job, struct node *node);

/* close(2) drops all of an owner's POSIX locks on the file. Gives 0 or WAIT. */
int lock_release_owner(struct job *job);
