/*
 * The files on the simulated server. The store_ functions are its mechanics and check no rights.
 * The remote_ functions are a second client, whose changes take effect at once.
 */
#pragma once

#include "briskfs/backend.h"
#include "briskfs/table.h"

#define STAND_IN_PREFIX ".briskfs-"
#define CONTENTS_MAX 64

struct stored_file {
    uint64_t id; /* its handle, and its inode number unless it is in a snapshot */
    struct backend_attr attr;
    char contents[CONTENTS_MAX]; /* or a link's text */
    struct list names;           /* of a directory, by ascending cookie */
    struct stored_file *parent;  /* of a directory, also after its removal */
    uid_t denied_uid;            /* an ACL that mode bits do not show; 0 for none */
    bool read_only;              /* likewise unseen, as on a read-only export */
    unsigned xattr_version;      /* the value under every name: how often one was set */
    unsigned xattr_promised;     /* the least that the mount may show, after its own changes */
    uint32_t default_acl_mode;   /* 0 for none */
    uint64_t lock_owner;         /* 0 for none */
    uint64_t written_at;         /* the step at which its contents last changed, */
    uint64_t replaced_at;        /* and did so other than by a write through the mount */
};

struct stored_name {
    struct table_link link;
    struct list dir_link;
    struct stored_file *dir, *file;
    uint64_t cookie;
    bool hidden; /* found by a lookup, and never listed */
    char text[];
};

struct store_traits {
    uint64_t clock_tick; /* how coarse timestamps are; 0 for exact */
    bool counts_changes;
    bool ignores_case;
    bool hashed_order; /* a new name may land anywhere in a listing */
};

struct store {
    struct store_traits traits;
    struct stored_file *root, **files;
    size_t file_count;
    struct table names;
    uint64_t last_cookie;
    bool serving; /* the change being made comes from the mount */
};

extern struct store store;

void store_start(const struct store_traits *traits);
void store_stop(void);

struct backend_file_time store_time(void);
void store_touch(struct stored_file *file, bool contents);
struct stored_file *store_file(uint64_t id);
/* An id for a file that store_make() may make in that directory later. */
struct stored_file *store_reserve(struct stored_file *dir);
void store_make(struct stored_file *file, uint32_t mode, uid_t uid, gid_t gid);
struct stored_file *store_new_file(uint32_t mode, uid_t uid, gid_t gid);
struct stored_name *store_find(const struct stored_file *dir, const char *name);
struct stored_file *store_child(const struct stored_file *dir, const char *name);
/* NULL when there is none. */
struct stored_file *store_resolve(const char *path);
bool store_is_within(const struct stored_file *file, const struct stored_file *dir);
unsigned store_rights(const struct stored_file *file,
                      const struct backend_credentials *credentials);
bool is_stand_in(const char *name);
size_t store_count_stand_ins(void);

int store_link(struct stored_file *dir, const char *name, struct stored_file *file);
int store_remove(struct stored_file *dir, const char *name, bool is_dir);
int store_rename(struct stored_file *dir, const char *name, struct stored_file *new_dir,
                 const char *new_name);

/* These make files that belong to root and are open to all. They return NULL if they cannot. */
struct stored_file *remote_mkdir(const char *path);
struct stored_file *remote_write(const char *path, const char *contents);
/* Makes the directory if need be, and in it the files f0, f1 and so on. */
struct stored_file *remote_fill(const char *path, unsigned count);
/* `depth` levels of `width` directories d0, d1 and so on, each filled with `files` files. */
void remote_tree(const char *path, unsigned depth, unsigned width, unsigned files);
int remote_link(const char *path, const char *new_path);
int remote_remove(const char *path);
int remote_rename(const char *path, const char *new_path);
void remote_chmod(const char *path, uint32_t mode, uid_t uid, gid_t gid);
void remote_setxattr(const char *path);
/* How many names a directory has on the server, stand-ins included. */
size_t remote_count(const char *path);

/* Formats into one of a few buffers that are reused in turn, so use it before blocking. */
const char *text(const char *format, ...) __attribute__((format(printf, 1, 2)));
