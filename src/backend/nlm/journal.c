/*
 * Writes the journal, off the loop's thread. Each entry has a slot in the file. One that is
 * released keeps it, since to unlock what is not held does no harm, and programs lock the same
 * files again and again. So only the first lock of a file waits for the disk.
 *
 * The daemon holds flock() on its journal for as long as it lives.
 */
#include "nlm/journal.h"

#include "briskfs/offload.h"
#include "rpc/common.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* With more released entries than this, the oldest gives up its slot. */
#define RELEASED_MAX 1024

struct nlm_entry {
    struct table_link by_record;
    struct list released, unwritten;
    struct nlm_record record;
    unsigned holds;
    size_t slot;
};

struct nlm_journal_file {
    int fd; /* -1 until it is made */
    char *path;
};

/* One write. The thread has the file to itself meanwhile. */
struct nlm_batch {
    struct offload offload;
    struct nlm_journal *journal; /* not for the thread */
    struct nlm_journal_file file;
    char *directory;
    struct rpc_writer header, records;
    size_t *slots, count;
    int error;
};

struct nlm_journal {
    struct loop *loop;
    char *host, *address;
    void (*written)(void *context);
    void *context;
    struct nlm_journal_file file;
    bool has_failed;

    struct table entries;
    struct list released; /* oldest first */
    size_t released_count;
    struct list unwritten, being_written;
    struct nlm_batch *batch;
};

static int write_at(int fd, const void *data, size_t size, size_t offset)
{
    ssize_t count = pwrite(fd, data, size, (off_t)offset);

    return count < 0 ? -errno : (size_t)count < size ? -ENOSPC : 0;
}

static int sync_and_close(int fd)
{
    int error = fd < 0 || fsync(fd) < 0 ? -errno : 0;

    if (fd >= 0)
        close(fd);
    return error;
}

/* Another mount that looks at it before it is locked finds no header, and leaves it alone. */
static int make_file(struct nlm_batch *batch)
{
    struct nlm_journal_file *file = &batch->file;
    bool is_new = mkdir(batch->directory, S_IRWXU) == 0;
    int directory = is_new || errno == EEXIST ? journal_open_directory(batch->directory) : -errno;
    int error = 0;

    if (directory < 0)
        return directory;
    if (is_new)
        error = sync_and_close(openat(directory, "..", O_RDONLY | O_CLOEXEC));
    file->path = xasprintf("%s/" JOURNAL_PREFIX "XXXXXX", batch->directory);
    file->fd = mkostemp(file->path, O_CLOEXEC);
    if (file->fd < 0 || flock(file->fd, LOCK_EX) < 0 || fsync(directory) < 0)
        error = -errno;
    close(directory);
    return error ? error : write_at(file->fd, batch->header.bytes, batch->header.used, 0);
}

static void write_batch(struct offload *offload)
{
    struct nlm_batch *batch = container_of(offload, struct nlm_batch, offload);
    int error = batch->file.fd < 0 ? make_file(batch) : 0;

    for (size_t i = 0; i < batch->count && !error; i++)
        error =
            write_at(batch->file.fd, batch->records.bytes + i * JOURNAL_SLOT_SIZE,
                     JOURNAL_SLOT_SIZE, JOURNAL_HEADER_SIZE + batch->slots[i] * JOURNAL_SLOT_SIZE);
    batch->error = error || fdatasync(batch->file.fd) == 0 ? error : -errno;
}

static void close_file(struct nlm_journal_file *file)
{
    if (file->fd >= 0)
        close(file->fd);
    free(file->path);
}

static void free_batch(struct offload *offload)
{
    struct nlm_batch *batch = container_of(offload, struct nlm_batch, offload);

    close_file(&batch->file);
    free(batch->directory);
    free(batch->header.bytes);
    free(batch->records.bytes);
    free(batch->slots);
    free(batch);
}

static void start_batch(struct nlm_journal *journal);

static void move_file(struct nlm_journal_file *to, struct nlm_journal_file *from)
{
    *to = *from;
    *from = (struct nlm_journal_file){.fd = -1};
}

/* To refuse locks for want of a journal would break more than a crash can. */
static void batch_written(struct offload *offload)
{
    struct nlm_batch *batch = container_of(offload, struct nlm_batch, offload);
    struct nlm_journal *journal = batch->journal;

    journal->batch = NULL;
    move_file(&journal->file, &batch->file);
    if (batch->error) {
        log_warning("cannot keep a record of locks in %s: %s; if this daemon is killed, its locks "
                    "stay on the server",
                    batch->directory, strerror(-batch->error));
        journal->has_failed = true;
        list_splice(&journal->being_written, &journal->unwritten);
    }
    while (list_pop(&journal->being_written))
        continue;
    start_batch(journal);
    journal->written(journal->context);
}

static void start_batch(struct nlm_journal *journal)
{
    if (journal->batch || list_is_empty(&journal->unwritten))
        return;

    struct nlm_batch *batch = journal->batch = xzalloc(sizeof(*batch));
    batch->offload =
        (struct offload){.work = write_batch, .done = batch_written, .free = free_batch};
    batch->journal = journal;
    batch->directory = journal_directory();
    batch->error = -EAGAIN;
    move_file(&batch->file, &journal->file);
    journal_put_header(&batch->header, journal->host, journal->address);
    list_for_each (entry, &journal->unwritten, struct nlm_entry, unwritten) {
        batch->slots = xreallocarray(batch->slots, batch->count + 1, sizeof(*batch->slots));
        batch->slots[batch->count++] = entry->slot;
        journal_put_record(&batch->records, &entry->record);
    }
    list_splice(&journal->being_written, &journal->unwritten);
    offload_start(journal->loop, &batch->offload);
}

static struct nlm_entry *entry_with_a_slot(struct nlm_journal *journal)
{
    struct nlm_entry *entry;

    if (journal->released_count < RELEASED_MAX) {
        entry = xzalloc(sizeof(*entry));
        entry->slot = journal->entries.count;
        return entry;
    }
    entry = container_of(list_pop(&journal->released), struct nlm_entry, released);
    journal->released_count--;
    list_remove(&entry->unwritten);
    table_remove(&journal->entries, &entry->by_record);
    return entry;
}

struct nlm_entry *journal_hold(struct nlm_journal *journal, const struct nlm_record *record)
{
    uint32_t hash = table_hash(record->handle.bytes, record->handle.length) + record->svid;
    struct nlm_entry *entry;

    for (struct table_link *link = table_find(&journal->entries, hash); link;
         link = table_find_next(link)) {
        entry = container_of(link, struct nlm_entry, by_record);
        if (entry->record.svid != record->svid ||
            !nfs_handle_is(&entry->record.handle, record->handle.bytes, record->handle.length) ||
            memcmp(&entry->record.identity, &record->identity, sizeof(record->identity)) != 0)
            continue;
        journal->released_count -= entry->holds++ == 0;
        list_remove(&entry->released);
        return entry;
    }
    entry = entry_with_a_slot(journal);
    entry->record = *record;
    entry->holds = 1;
    table_insert(&journal->entries, &entry->by_record, hash);
    if (!journal->has_failed) {
        list_append(&journal->unwritten, &entry->unwritten);
        start_batch(journal);
    }
    return entry;
}

void journal_release(struct nlm_journal *journal, struct nlm_entry *entry)
{
    if (--entry->holds > 0)
        return;
    list_append(&journal->released, &entry->released);
    journal->released_count++;
}

bool journal_has_written(const struct nlm_entry *entry)
{
    return !list_is_linked(&entry->unwritten);
}

struct nlm_journal *journal_new(struct loop *loop, const char *host, const char *address,
                                void (*written)(void *context), void *context)
{
    struct nlm_journal *journal = xzalloc(sizeof(*journal));

    journal->loop = loop;
    journal->host = xstrdup(host);
    journal->address = xstrdup(address);
    journal->written = written;
    journal->context = context;
    journal->file.fd = -1;
    list_init(&journal->released);
    list_init(&journal->unwritten);
    list_init(&journal->being_written);
    return journal;
}

void journal_free(struct nlm_journal *journal)
{
    if (!journal)
        return;
    if (journal->batch)
        offload_abandon(&journal->batch->offload);
    if (journal->file.fd >= 0 && journal->released_count == journal->entries.count)
        unlink(journal->file.path);
    close_file(&journal->file);
    table_for_each (link, &journal->entries) {
        table_remove(&journal->entries, link);
        free(container_of(link, struct nlm_entry, by_record));
    }
    table_trim(&journal->entries);
    free(journal->host);
    free(journal->address);
    free(journal);
}
