/*
 * Asks what a stranger may do with the export's root, and then with a few of its entries. A server
 * that squashes every user answers for its anonymous user, who may well own them.
 *
 * A wrong finding would take the kernel's checks from an ordinary export, so a right counts only
 * if no server that goes by the mode bits could grant it. Any owner can give one known id a right
 * by an ACL, so a second stranger, whose id is random, must be granted it too.
 */
#include "access_probe.h"

#include "briskfs/util.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ENTRIES_MAX 8
/* It fits in 16 bits, is no system's "nobody", and lies in a range that systemd leaves unused. */
#define STRANGER 60999
/* A wide range that systemd leaves unused too. */
#define RANDOM_IDS_FIRST 0x70000000
#define RANDOM_IDS 0x8000000

struct cli_access_probe {
    struct backend *backend;
    unsigned in_flight;
    bool exceeds_modes, abandoned;
};

/* One operation, with all that it points to. */
struct question {
    struct backend_op op;
    struct cli_access_probe *probe;
    void (*answered)(struct cli_access_probe *probe, const struct backend_op *op);
    struct backend_handle handle;
    char name[NAME_LENGTH_MAX + 1];
};

static void question_done(struct backend_op *op)
{
    struct question *question = container_of(op, struct question, op);
    struct cli_access_probe *probe = question->probe;

    if (!op->error && !probe->abandoned)
        question->answered(probe, op);
    credentials_unref(op->credentials);
    free(op->data);
    free(question);
    if (--probe->in_flight == 0 && probe->abandoned)
        free(probe);
}

static struct backend_credentials *stranger_to(const struct backend_object *target, uint32_t id)
{
    while (id == target->uid || id == target->gid)
        id++;
    return credentials_new(id, id, NULL, 0);
}

/* Takes the credentials over. `name` is for OP_LOOKUP. */
static void ask_as(struct backend_credentials *credentials, struct cli_access_probe *probe,
                   enum backend_op_kind kind, struct backend_object target, const char *name,
                   void (*answered)(struct cli_access_probe *, const struct backend_op *))
{
    struct question *question = xzalloc(sizeof(*question));

    question->probe = probe;
    question->answered = answered;
    target.handle = memcpy(question->handle.bytes, target.handle, target.handle_length);
    question->op = (struct backend_op){
        .kind = kind,
        .done = question_done,
        .credentials = credentials,
        .target = target,
        .name = name ? memcpy(question->name, name, strlen(name) + 1) : NULL,
        .page.want_attrs = true,
    };
    probe->in_flight++;
    probe->backend->submit(probe->backend, &question->op);
}

/* ACCESS is asked as the first stranger, and the rest as the daemon. */
static void ask(struct cli_access_probe *probe, enum backend_op_kind kind,
                struct backend_object target, const char *name,
                void (*answered)(struct cli_access_probe *, const struct backend_op *))
{
    ask_as(kind == OP_ACCESS ? stranger_to(&target, STRANGER)
                             : credentials_new(geteuid(), getegid(), NULL, 0),
           probe, kind, target, name, answered);
}

static struct backend_object object_of(const uint8_t *handle, uint8_t length,
                                       const struct backend_attr *attr)
{
    return (struct backend_object){.handle = handle,
                                   .handle_length = length,
                                   .mode = attr->mode,
                                   .uid = attr->uid,
                                   .gid = attr->gid};
}

static struct backend_object root_of(const struct backend *backend)
{
    return object_of(backend->root.bytes, backend->root.length, &backend->root_attr);
}

/* The rights that would tell, if a stranger had them. Servers are lax about other types of file. */
static unsigned telling_rights(uint32_t mode)
{
    unsigned denied = (mode & S_IROTH ? 0 : RIGHT_READ) | (mode & S_IWOTH ? 0 : RIGHT_WRITE);

    if (S_ISDIR(mode))
        return denied | (mode & S_IXOTH ? 0 : RIGHT_EXECUTE);
    if (!S_ISREG(mode))
        return 0;
    /* A client must read a program to run it, so servers allow that. */
    return mode & (S_IXUSR | S_IXGRP | S_IXOTH) ? denied & RIGHT_WRITE : denied;
}

static bool exceeds_modes(const struct backend_op *op)
{
    unsigned telling = telling_rights(op->target.mode);

    /* The file may have been given another mode or owner since it was listed. */
    if (op->attr.mode) {
        if (op->attr.uid == op->credentials->uid || op->attr.gid == op->credentials->gid)
            return false;
        telling &= telling_rights(op->attr.mode);
    }
    return op->rights & telling;
}

static void judge_again(struct cli_access_probe *probe, const struct backend_op *op)
{
    probe->exceeds_modes |= exceeds_modes(op);
}

static void judge_rights(struct cli_access_probe *probe, const struct backend_op *op)
{
    if (exceeds_modes(op))
        ask_as(stranger_to(&op->target, RANDOM_IDS_FIRST + randombytes_uniform(RANDOM_IDS)), probe,
               OP_ACCESS, op->target, NULL, judge_again);
}

static void entry_found(struct cli_access_probe *probe, const struct backend_op *op)
{
    if (op->handle.length && telling_rights(op->attr.mode))
        ask(probe, OP_ACCESS, object_of(op->handle.bytes, op->handle.length, &op->attr), NULL,
            judge_rights);
}

/* Entries with the same owners and mode would get the same answer. */
static bool is_like_any(const struct backend_attr *attr, const struct backend_attr *const others[],
                        size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (attr->mode == others[i]->mode && attr->uid == others[i]->uid &&
            attr->gid == others[i]->gid)
            return true;
    return false;
}

static void root_listed(struct cli_access_probe *probe, const struct backend_op *op)
{
    const struct backend_attr *asked[ENTRIES_MAX];
    size_t count = 0;

    for (size_t i = 0; i < op->page.count && count < ENTRIES_MAX; i++) {
        const struct backend_page_entry *entry = &op->page.entries[i];
        const struct backend_attr *attr = &entry->attr;

        if (attr->mode && (!telling_rights(attr->mode) || is_like_any(attr, asked, count)))
            continue;
        asked[count++] = attr;
        if (attr->mode && entry->handle_length)
            ask(probe, OP_ACCESS, object_of(entry->handle, entry->handle_length, attr), NULL,
                judge_rights);
        else
            ask(probe, OP_LOOKUP, op->target, entry->name, entry_found);
    }
}

static void root_answered(struct cli_access_probe *probe, const struct backend_op *op)
{
    judge_rights(probe, op);
    /* What lies in a root that a stranger cannot search is of no use to one. */
    if (!exceeds_modes(op) && (op->rights & RIGHT_EXECUTE))
        ask(probe, OP_LIST, op->target, NULL, root_listed);
}

struct cli_access_probe *access_probe_start(struct backend *backend)
{
    struct cli_access_probe *probe = xzalloc(sizeof(*probe));

    probe->backend = backend;
    if (telling_rights(backend->root_attr.mode))
        ask(probe, OP_ACCESS, root_of(backend), NULL, root_answered);
    else
        ask(probe, OP_LIST, root_of(backend), NULL, root_listed);
    return probe;
}

enum cli_access_finding access_probe_finding(const struct cli_access_probe *probe)
{
    if (probe->exceeds_modes)
        return ACCESS_EXCEEDS_MODES;
    return probe->in_flight ? ACCESS_STILL_ASKING : ACCESS_NOTHING_SHOWN;
}

void access_probe_free(struct cli_access_probe *probe)
{
    probe->abandoned = true;
    if (probe->in_flight == 0)
        free(probe);
}
