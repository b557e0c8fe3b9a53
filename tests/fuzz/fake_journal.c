/* Stands in for the parts of the lock journal that touch the disk. */
#include "nlm/journal.h"
#include "nlm/nlm.h"

#include "fuzz.h"

struct nlm_journal {
    unsigned holds;
};

/* Each is allocated, so that the sanitizer sees one that is released twice. */
struct nlm_entry {
    struct list link;
};

static struct list entries = {&entries, &entries};

struct nlm_journal *journal_new(struct loop *loop, const char *host, const char *address,
                                void (*written)(void *context), void *context)
{
    (void)loop, (void)host, (void)address, (void)written, (void)context;
    return xzalloc(sizeof(struct nlm_journal));
}

void journal_free(struct nlm_journal *journal)
{
    for (struct list *link; (link = list_pop(&entries));)
        free(container_of(link, struct nlm_entry, link));
    free(journal);
}

struct nlm_entry *journal_hold(struct nlm_journal *journal, const struct nlm_record *record)
{
    struct nlm_entry *entry = xzalloc(sizeof(*entry));

    require(record->handle.length > 0);
    journal->holds++;
    list_append(&entries, &entry->link);
    return entry;
}

void journal_release(struct nlm_journal *journal, struct nlm_entry *entry)
{
    require(journal->holds-- > 0);
    list_remove(&entry->link);
    free(entry);
}

bool journal_has_written(const struct nlm_entry *entry)
{
    return list_is_linked(&entry->link);
}

void nlm_release_leftovers(const struct nfs_config *config, const struct rpc_client *nfs)
{
    (void)config, (void)nfs;
}
