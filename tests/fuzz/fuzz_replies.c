/*
 * Mounts either NFS version and runs operations while replies are damaged and lost. Each must end,
 * and what it returns must keep the promises of backend.h.
 */
#include "fake_server.h"
#include "fuzz.h"
#include "nfs3/acl_format.h"
#include "nfs3/nfs3.h"
#include "nfs4/nfs4.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#define DATA_SIZE 16
#define TURNS_MAX 100000
#define PAUSE (10 * SECOND)

struct session {
    struct loop *loop;
    struct backend *backend;
    struct backend_credentials *credentials;
    struct backend_file *file;
    struct backend_handle handle; /* of that file */
    bool is_nfs3;
};

static bool finished;

static void note_done(struct backend_op *op)
{
    (void)op;
    require(!finished);
    finished = true;
}

static void check_acls(const struct backend_op *op)
{
    size_t split = op->access_acl_size;
    struct nfs3_acl acl;

    require(split <= op->count && op->default_acl_mode <= 0777);
    if (op->count == 0)
        return;
    require(acl_from_xattr(&acl, op->data, split) == 0);
    require(acl_from_xattr(&acl, (const char *)op->data + split, op->count - split) == 0);
}

static void check_results(const struct backend_op *op)
{
    require(op->error <= 0 && op->attr.size <= INT64_MAX && op->handle.length <= HANDLE_MAX);
    if (op->dir_before.known)
        require(!op->error && !op->resent && op->dir_attr.mode);
    if (op->other_dir_before.known)
        require(!op->error && !op->resent && op->other_dir_attr.mode);
    if (op->error)
        return;
    if (op->kind <= OP_SYMLINK)
        require(op->handle.length > 0 && op->attr.mode);
    if (op->kind == OP_GETATTR)
        require(op->attr.mode);
    if (op->kind == OP_READ || op->kind == OP_WRITE || op->kind == OP_COPY)
        require(op->count <= op->size);
    if (op->kind == OP_GETXATTR || op->kind == OP_LISTXATTR)
        require(op->count <= op->size);
    if (op->kind == OP_LISTXATTR && op->count > 0)
        require(((const char *)op->data)[op->count - 1] == '\0');
    if (op->kind == OP_GETACL)
        check_acls(op);
    if (op->kind == OP_SEEK)
        require(op->found_offset >= op->offset && op->found_offset <= INT64_MAX);
    if (op->kind == OP_TEST_LOCK)
        require(op->lock.first <= op->lock.last);
    for (size_t i = 0; i < op->page.count; i++) {
        const struct backend_page_entry *entry = &op->page.entries[i];
        require(name_is_valid(entry->name, strlen(entry->name)));
        require(entry->handle_length <= HANDLE_MAX);
    }
}

static int flags_for(enum backend_op_kind kind, bool variant)
{
    switch (kind) {
    case OP_RENAME:
        return 0;
    case OP_ALLOCATE:
        return variant ? FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE : 0;
    case OP_SEEK:
        return variant ? SEEK_HOLE : SEEK_DATA;
    default:
        return O_RDWR | (variant ? O_EXCL : 0);
    }
}

/* An ACL to set, which the input may damage. */
static void aim_at_acl(struct backend_op *op, uint8_t variant)
{
    static const struct nfs3_acl acl = {5,
                                        {{1, 0, 6}, {2, 9, 6}, {4, 0, 4}, {16, 0, 6}, {32, 0, 0}}};
    static uint8_t value[64];
    struct backend_op made = {0};

    acl_to_xattr(&acl, &made);
    op->source = memcpy(value, made.data, made.count);
    op->size = made.count;
    free(made.data);
    op->name = variant & 16 ? XATTR_DEFAULT_ACL : XATTR_ACCESS_ACL;
    if (variant & 32)
        op->target.mode = S_IFREG | 0644;
    if (variant & 64) {
        size_t place = input_byte() % op->size;

        value[place] = input_byte();
        op->size -= input_byte() % op->size;
    }
}

static void run(struct session *session, enum backend_op_kind kind, uint8_t variant)
{
    const struct backend_handle *handle =
        kind > OP_OPEN ? &session->handle : &session->backend->root;
    struct backend_object object = {handle->bytes, handle->length, .mode = S_IFDIR | 0755};
    struct statvfs statfs;
    struct backend_op op = {
        .kind = kind,
        .done = note_done,
        .credentials = session->credentials,
        .target = object,
        .other = object,
        .name = variant & 16 ? "system.nfs4_acl" : "user.old",
        .other_name = "new",
        .text = "text",
        .file = kind > OP_OPEN ? session->file : NULL,
        .flags = flags_for(kind, variant & 1),
        .source_file = kind == OP_COPY ? session->file : NULL,
        .source_offset = DATA_SIZE,
        .mode = (kind == OP_MKNOD ? S_IFIFO : 0) | 0644,
        .set = variant & 1 ? SET_SIZE : SET_MODE | SET_MTIME,
        .size = kind == OP_LISTXATTR ? 4 * DATA_SIZE : DATA_SIZE,
        .source = (char[DATA_SIZE]){0},
        .expected = {variant & 2 ? handle->bytes : NULL, handle->length, .always = variant & 4},
        .page.want_attrs = variant & 1,
        .lock = {.owner = variant & 2,
                 .type = variant & 1   ? F_UNLCK
                         : variant & 4 ? F_RDLCK
                                       : F_WRLCK,
                 .last = 9},
        .statfs = &statfs,
    };

    if (session->is_nfs3 && kind >= OP_SETXATTR && kind <= OP_GETACL)
        aim_at_acl(&op, variant);
    finished = false;
    session->backend->submit(session->backend, &op);
    require(!finished);
    for (int turns = 0; !finished; turns++) {
        require(turns < TURNS_MAX);
        loop_run_once(session->loop, SECOND);
    }
    check_results(&op);
    if (!op.error && (kind == OP_OPEN || kind == OP_CREATE)) {
        session->file = op.file;
        session->handle = kind == OP_CREATE ? op.handle : *handle;
    } else if (kind == OP_CLOSE) {
        session->file = NULL;
    }
    free(op.data);
    /* Time for heartbeats and the renewal of leases. */
    for (uint64_t end = loop_now(session->loop) + (variant & 8 ? PAUSE : 0);
         loop_now(session->loop) < end;)
        loop_run_once(session->loop, SECOND);
}

static void run_operations(struct session *session)
{
    while (!input_is_over()) {
        enum backend_op_kind kind = input_byte() % OP_KIND_COUNT;

        if (kind == OP_AUTHENTICATE) /* it sends nothing */
            kind = OP_GETATTR;
        else if (session->file && (kind == OP_OPEN || kind == OP_CREATE))
            kind = OP_CLOSE;
        else if (!session->file && kind > OP_OPEN)
            kind = OP_OPEN;
        if (kind == OP_GETACL && !session->is_nfs3)
            kind = OP_GETXATTR;
        run(session, kind, input_byte());
    }
    if (session->file)
        run(session, OP_CLOSE, 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct nfs_config config = {
        .host = "server", .export_path = "/export", .minor_version = -1, .flavours = ~0U};
    struct session session = {.loop = loop_new_simulated()};
    struct log_complaint complaint;

    input_start(data, size);
    uint8_t choice = input_byte();
    bool damages_start_up = choice & 2;

    session.is_nfs3 = !(choice & 1);
    if (!damages_start_up)
        input_start(NULL, 0);
    int error = (session.is_nfs3 ? nfs3_open : nfs4_open)(session.loop, &config, &session.backend,
                                                          &complaint);
    require(!error || damages_start_up);
    if (!damages_start_up && size > 0)
        input_start(data + 1, size - 1);

    if (!error) {
        session.credentials = credentials_new(0, 0, NULL, 0);
        run_operations(&session);
        session.backend->destroy(session.backend);
        credentials_unref(session.credentials);
    }
    /* The thread that looks up owners may have posted its answer just before the end. */
    loop_run_once(session.loop, 0);
    loop_free(session.loop);
    return 0;
}
