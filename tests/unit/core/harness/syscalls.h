/*
 * System calls on the model kernel. They block, take paths from the root of the mount, and return
 * negative errno. Like Linux, they walk a path once more, trusting no cache, after -ESTALE.
 */
#pragma once

#include "kernel.h"

struct descriptor {
    struct process *process;
    struct inode *inode;
    struct core_open_file *file;
    bool kept_pages;
    int flags;
    struct way way;
    uint64_t reached; /* the file in the store */
};

struct names {
    char **items;
    size_t count;
};

struct stream {
    struct list link;
    struct process *process;
    struct inode *inode;
    struct core_open_dir *dir;
    uint32_t offset;
    unsigned overshoot; /* entries that each reply holds beyond the caller's buffer */
    struct names names; /* of this pass so far, without the dots */
    unsigned dots;

    /* For the model. */
    struct moment opening, opened, began, first_answer, resumed;
    bool sought, listed;
    bool is_reopened; /* its process has just dropped a pass on the directory half way */
};

void names_add(struct names *names, const char *name);
size_t names_count(const struct names *names, const char *name);
void names_clear(struct names *names);

/* `attr` may be NULL. */
int sys_stat(struct process *process, const char *path, struct backend_attr *attr);
int sys_setattr(struct process *process, const char *path, unsigned set,
                const struct backend_attr *attr);
/* The value is a number, which the first returns and the second raises. */
int sys_getxattr(struct process *process, const char *path, const char *name);
int sys_setxattr(struct process *process, const char *path, const char *name);
int sys_mkdir(struct process *process, const char *path);
int sys_mkfifo(struct process *process, const char *path);
int sys_symlink(struct process *process, const char *path);
/* The text as a string, into CONTENTS_MAX bytes. */
int sys_readlink(struct process *process, const char *path, char *contents);
int sys_link(struct process *process, const char *path, const char *new_path);
int sys_unlink(struct process *process, const char *path);
int sys_rmdir(struct process *process, const char *path);
int sys_rename(struct process *process, const char *path, const char *new_path);

int sys_open(struct process *process, const char *path, int flags, struct descriptor *out);
/* The whole file as a string, into CONTENTS_MAX bytes. */
int sys_read(struct descriptor *descriptor, char *contents);
int sys_write(struct descriptor *descriptor, const char *contents);
int sys_pwrite(struct descriptor *descriptor, const char *contents, uint64_t offset);
int sys_write_zeros(struct descriptor *descriptor, uint64_t offset, size_t size);
int sys_fstat(struct descriptor *descriptor, struct backend_attr *attr);
int sys_fsync(struct descriptor *descriptor);
int sys_lock(struct descriptor *descriptor, int type, bool wait);
int sys_fallocate(struct descriptor *descriptor, int mode, uint64_t offset, size_t size);
/* These two return an offset and a count. A copy is from the start to the start. */
int sys_lseek(struct descriptor *descriptor, uint64_t offset, int whence);
int sys_copy_file_range(struct descriptor *from, struct descriptor *to, size_t size);
int sys_close(struct descriptor *descriptor);

int sys_opendir(struct process *process, const char *path, struct stream *out);
/* Adds at most `limit` entries to the stream's names. Returns how many, dots included. */
int sys_getdents(struct stream *stream, unsigned limit);
/* Offset 0 starts a new pass. */
void sys_seekdir(struct stream *stream, uint32_t offset);
int sys_fsyncdir(struct stream *stream);
void sys_closedir(struct stream *stream);

/* briskctl's requests. A sync leaves the last path that it reports in `last_failure`. */
int ctl_sync(struct process *process, const char *path);
int ctl_refresh(struct process *process, const char *path);
extern char last_failure[NAME_LENGTH_MAX + 1];

/* Between paths.c and files.c. */

struct walk {
    struct process *process;
    const char *path, *new_path;
    bool distrust;     /* the second try */
    bool is_exclusive; /* a name that is found gives -EEXIST */
    enum core_request_kind kind;
    int flags;
    const struct backend_attr *new_attr;
    void *out;
};

int walk_with_retry(int (*attempt)(struct walk *walk), struct walk walk);
int walk_to_parent(const struct walk *walk, const char *path, struct inode **dir,
                   const char **leaf);
int walk_to_inode(const struct walk *walk, struct inode **inode);
int walk_step(const struct walk *walk, struct inode *dir, const char *name, bool locked,
              struct inode **inode);
/* Linux refuses a directory below itself. The model need do so only for a server that lies. */
bool would_loop(const struct inode *dir, const struct inode *inode);
int refresh_attr(struct process *process, struct inode *inode, struct backend_attr *attr);
/* `wanted` is made of R_OK, W_OK and X_OK. */
bool mode_allows(const struct process *process, const struct backend_attr *attr, unsigned wanted);
int check_mode(struct process *process, struct inode *inode, unsigned wanted);
/* Sends a request that makes a name in `dir`, and caches the name. */
int send_creation(struct message *message, struct inode *dir, struct inode **inode);
