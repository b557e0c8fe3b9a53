/* Sets the scratch directory up, and takes it and every result away again. */
#include "rig.h"

#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>

struct result {
    struct backend_op op;
    struct list link;
    bool done;
};

static void note_done(struct backend_op *op)
{
    assert_false(is_done(op));
    container_of(op, struct result, op)->done = true;
}

bool is_done(const struct backend_op *op)
{
    return ((const struct result *)op)->done;
}

struct backend_op *start(struct rig *rig, struct backend_op op)
{
    struct result *result = xzalloc(sizeof(*result));

    result->op = op;
    result->op.done = note_done;
    result->op.credentials = credentials_ref(rig->caller);
    list_append(&rig->results, &result->link);
    rig->backend->submit(rig->backend, &result->op);
    assert_false(result->done);
    return &result->op;
}

struct backend_op *perform(struct rig *rig, struct backend_op op)
{
    struct backend_op *result = start(rig, op);

    while (!is_done(result))
        loop_run_once(rig->loop, LOOP_FOREVER);
    return result;
}

struct backend_object find(struct rig *rig, const char *path)
{
    struct backend_object found = {rig->backend->root.bytes, rig->backend->root.length,
                                   .path = path};

    for (const char *name = path; *name; name += strspn(name, "/")) {
        AUTO_FREE char *above = strndup(path, name == path ? 0 : name - path - 1);
        AUTO_FREE char *last = strndup(name, strcspn(name, "/"));
        found.path = above;
        struct backend_op *op =
            perform(rig, (struct backend_op){.kind = OP_LOOKUP, .target = found, .name = last});
        assert_int_equal(op->error, 0);
        found = (struct backend_object){op->handle.bytes, op->handle.length, .path = path};
        name += strlen(last);
    }
    return found;
}

struct backend_file *open_file(struct rig *rig, const char *path, int flags)
{
    struct backend_op *op = perform(
        rig, (struct backend_op){.kind = OP_OPEN, .target = find(rig, path), .flags = flags});

    assert_int_equal(op->error, 0);
    return op->file;
}

void make_file(const char *path, mode_t mode)
{
    assert_int_equal(mknod(path, S_IFREG | mode, 0), 0);
}

void act_as(struct rig *rig, uid_t uid, const gid_t *groups, unsigned group_count)
{
    if (geteuid() != 0) {
        print_message("only root can act as another user\n");
        skip();
    }
    credentials_unref(rig->caller);
    rig->caller = credentials_new(uid, uid, groups, group_count);
}

void rig_reopen(struct rig *rig)
{
    AUTO_FREE char *mount_point = xasprintf("%s/outside", rig->top);
    struct local_config config = {.path = ".", .mount_point = mount_point};
    struct log_complaint complaint;

    if (rig->backend)
        rig->backend->destroy(rig->backend);
    assert_int_equal(local_backend_open(rig->loop, &config, &rig->backend, &complaint), 0);
}

int rig_setup(void **state)
{
    struct rig *rig = xzalloc(sizeof(*rig));

    *state = rig;
    umask(0);
    rig->top = xstrdup(P_tmpdir "/briskfs-local-XXXXXX");
    assert_non_null(mkdtemp(rig->top));
    assert_int_equal(
        chdir(rig->top) || mkdir("outside", 0777) || mkdir("source", 0777) || chdir("source"), 0);
    rig->loop = loop_new();
    rig->caller = credentials_new(geteuid(), getegid(), NULL, 0);
    list_init(&rig->results);
    rig_reopen(rig);
    return 0;
}

int rig_teardown(void **state)
{
    struct rig *rig = *state;
    /* Not nftw(), which gives up on paths longer than PATH_MAX. */
    char *command[] = {"rm", "-rf", rig->top, NULL};
    int status = -1;
    pid_t child;

    rig->backend->destroy(rig->backend);
    for (struct list *link; (link = list_pop(&rig->results));) {
        struct result *result = container_of(link, struct result, link);
        credentials_unref(result->op.credentials);
        free(result->op.data);
        free(result);
    }
    if (chdir("/") == 0 && posix_spawnp(&child, "rm", NULL, NULL, command, environ) == 0)
        waitpid(child, &status, 0);
    credentials_unref(rig->caller);
    loop_free(rig->loop);
    free(rig->top);
    free(rig);
    return status;
}
