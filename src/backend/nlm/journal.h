/*
 * The journal: a local file that names every owner under which this daemon may hold a lock, so that
 * the next mount can unlock them if it dies. NLM has no leases, and would keep them for ever.
 * docs/locks.md gives the format.
 */
#pragma once

#include "rpc/rpc.h"

#define JOURNAL_VERSION 1
#define JOURNAL_PREFIX "locks-"
#define JOURNAL_HEADER_SIZE 1024
#define JOURNAL_SLOT_SIZE 256

struct nlm_entry;
struct nlm_journal;

/* All that an unlock needs. */
struct nlm_record {
    struct backend_handle handle;
    uint32_t svid;
    struct rpc_identity identity;
};

struct nlm_journal_header {
    uint32_t version;
    /* Only in a version that is known. */
    struct rpc_bytes host, address; /* of the server */
    struct rpc_bytes caller;        /* this machine's name, by which some servers know an owner */
};

/* journal_format.c */
void journal_put_header(struct rpc_writer *writer, const char *host, const char *address);
void journal_put_record(struct rpc_writer *writer, const struct nlm_record *record);
/* False if this is no journal. */
bool journal_get_header(struct rpc_reader *reader, struct nlm_journal_header *header);
/* The next slot that is in use, or false. */
bool journal_get_record(struct rpc_reader *reader, struct nlm_record *record);
/* Where this user's journals are. */
char *journal_directory(void);
/* A descriptor, or a negative errno. It is refused if anybody else could write there. */
int journal_open_directory(const char *path);

/* journal.c. The file is made when it is first needed. `written` is called after each write. */
struct nlm_journal *journal_new(struct loop *loop, const char *host, const char *address,
                                void (*written)(void *context), void *context);
/* Removes the file, unless an entry is still held. NULL is allowed. */
void journal_free(struct nlm_journal *journal);
/* Keeps the record in the file until the entry is released. */
struct nlm_entry *journal_hold(struct nlm_journal *journal, const struct nlm_record *record);
void journal_release(struct nlm_journal *journal, struct nlm_entry *entry);
/* Whether it is on stable storage, or cannot be put there, which has been logged. */
bool journal_has_written(const struct nlm_entry *entry);
