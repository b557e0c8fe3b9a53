/*
 * A cache in front of the user database. That may be a network service, or live on this very
 * mount, so only a thread of its own ever asks it. The thread runs while there are questions, and
 * may outlive the cache: they share nothing but the mailbox, which the last of them frees.
 */
#include "owners.h"

#include "briskfs/log.h"
#include "briskfs/table.h"
#include "briskfs/thread.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAPPINGS_MAX 65536
#define KNOWN_LIFETIME (600 * SECOND)
#define UNKNOWN_LIFETIME (30 * SECOND)

struct nfs4_mapping {
    struct table_link by_key;
    struct list by_age; /* off it while the thread is asked, so that it is not evicted */
    enum nfs4_owner_kind kind;
    bool from_name; /* which of the two below is the key */
    char *name;     /* as it travels; NULL if the id has none */
    uint32_t id;
    uint64_t expires; /* 0 until the first answer */
};

struct nfs4_question {
    struct list link;
    struct nfs4_mapping *mapping; /* not for the thread */
    enum nfs4_owner_kind kind;
    char *name;   /* NULL asks for it */
    char *domain; /* the server's, if that is known */
    uint32_t id;
    bool found;
};

struct nfs4_mailbox {
    pthread_mutex_t lock;
    struct list questions, answers;
    bool thread_runs, posted;
    struct nfs4_owners *owners; /* NULL once the cache is gone */
    struct loop *loop;
    struct loop_task delivery;
};

struct nfs4_owners {
    struct loop *loop;
    void (*answered)(void *context);
    void *context;
    struct nfs4_mailbox *mailbox;
    struct table mappings;
    struct list by_age;
    char *domain; /* the first that the server used */
    bool warned;
};

static void ask_database(struct nfs4_question *question)
{
    if (question->name) {
        question->found = idmap_find_id(question->kind, question->name, &question->id);
    } else {
        question->name = idmap_find_name(question->kind, question->id, question->domain);
        question->found = question->name != NULL;
    }
}

static void free_questions(struct list *questions)
{
    for (struct list *link; (link = list_pop(questions));) {
        struct nfs4_question *question = container_of(link, struct nfs4_question, link);

        free(question->name);
        free(question->domain);
        free(question);
    }
}

/* Unlocks it, and frees it if nobody is left to use it. */
static void leave_mailbox(struct nfs4_mailbox *mailbox)
{
    bool unused = !mailbox->owners && !mailbox->thread_runs && !mailbox->posted;

    pthread_mutex_unlock(&mailbox->lock);
    if (!unused)
        return;
    free_questions(&mailbox->answers);
    pthread_mutex_destroy(&mailbox->lock);
    free(mailbox);
}

static void *answer_questions(void *argument)
{
    struct nfs4_mailbox *mailbox = argument;

    pthread_mutex_lock(&mailbox->lock);
    for (struct list *link; (link = list_pop(&mailbox->questions));) {
        pthread_mutex_unlock(&mailbox->lock);
        ask_database(container_of(link, struct nfs4_question, link));
        pthread_mutex_lock(&mailbox->lock);
        list_append(&mailbox->answers, link);
        if (mailbox->owners && !mailbox->posted) {
            mailbox->posted = true;
            loop_post(mailbox->loop, &mailbox->delivery);
        }
    }
    mailbox->thread_runs = false;
    leave_mailbox(mailbox);
    return NULL;
}

static void take_answer(struct nfs4_owners *owners, struct nfs4_question *question)
{
    struct nfs4_mapping *mapping = question->mapping;

    if (mapping->from_name) {
        mapping->id = question->id;
        if (!question->found && !owners->warned) {
            owners->warned = true;
            log_warning("the server's owner \"%s\" is not known here, and shows as nobody; "
                        "check the user database, and Domain in /etc/idmapd.conf",
                        mapping->name);
        }
    } else {
        free(mapping->name);
        mapping->name = question->name;
        question->name = NULL;
    }
    mapping->expires =
        loop_now(owners->loop) + (question->found ? KNOWN_LIFETIME : UNKNOWN_LIFETIME);
    list_append(&owners->by_age, &mapping->by_age);
}

static void deliver_answers(struct loop_task *task)
{
    struct nfs4_mailbox *mailbox = container_of(task, struct nfs4_mailbox, delivery);
    struct list answers;

    list_init(&answers);
    pthread_mutex_lock(&mailbox->lock);
    struct nfs4_owners *owners = mailbox->owners;

    mailbox->posted = false;
    list_splice(&answers, &mailbox->answers);
    leave_mailbox(mailbox);
    if (owners) {
        list_for_each (question, &answers, struct nfs4_question, link)
            take_answer(owners, question);
        owners->answered(owners->context);
    }
    free_questions(&answers);
}

static bool start_thread(struct nfs4_mailbox *mailbox)
{
    pthread_t thread;
    int error = thread_start(&thread, answer_questions, mailbox);

    if (error)
        log_warning("cannot start a thread to look up owners: %s", strerror(error));
    else
        pthread_detach(thread);
    return !error;
}

static void ask(struct nfs4_owners *owners, struct nfs4_mapping *mapping)
{
    struct nfs4_mailbox *mailbox = owners->mailbox;
    struct nfs4_question *question = xzalloc(sizeof(*question));

    question->mapping = mapping;
    question->kind = mapping->kind;
    question->name = mapping->from_name ? xstrdup(mapping->name) : NULL;
    question->domain = owners->domain ? xstrdup(owners->domain) : NULL;
    question->id = mapping->id;
    list_remove(&mapping->by_age);

    pthread_mutex_lock(&mailbox->lock);
    list_append(&mailbox->questions, &question->link);
    if (!mailbox->thread_runs)
        mailbox->thread_runs = start_thread(mailbox);
    pthread_mutex_unlock(&mailbox->lock);
}

static void free_mapping(struct nfs4_owners *owners, struct nfs4_mapping *mapping)
{
    table_remove(&owners->mappings, &mapping->by_key);
    list_remove(&mapping->by_age);
    free(mapping->name);
    free(mapping);
}

/* By `name`, or by `id` if that is NULL. An old answer serves while it is being renewed. */
static struct nfs4_mapping *find_mapping(struct nfs4_owners *owners, enum nfs4_owner_kind kind,
                                         const char *name, uint32_t id)
{
    uint32_t hash = name ? table_hash(name, strlen(name)) : table_hash(&id, sizeof(id));
    struct nfs4_mapping *mapping;

    for (struct table_link *link = table_find(&owners->mappings, hash); link;
         link = table_find_next(link)) {
        mapping = container_of(link, struct nfs4_mapping, by_key);
        if (mapping->kind != kind || mapping->from_name != (name != NULL) ||
            (name ? strcmp(mapping->name, name) != 0 : mapping->id != id))
            continue;
        if (list_is_linked(&mapping->by_age) && loop_now(owners->loop) >= mapping->expires)
            ask(owners, mapping);
        return mapping->expires ? mapping : NULL;
    }
    if (owners->mappings.count >= MAPPINGS_MAX) {
        if (list_is_empty(&owners->by_age))
            return NULL;
        free_mapping(owners, container_of(owners->by_age.next, struct nfs4_mapping, by_age));
    }
    mapping = xzalloc(sizeof(*mapping));
    mapping->kind = kind;
    mapping->from_name = name != NULL;
    mapping->name = name ? xstrdup(name) : NULL;
    mapping->id = id;
    table_insert(&owners->mappings, &mapping->by_key, hash);
    ask(owners, mapping);
    return NULL;
}

static bool parse_number(struct rpc_bytes text, uint32_t *id)
{
    uint64_t value = 0;

    for (size_t i = 0; i < text.length; i++) {
        if (text.data[i] < '0' || text.data[i] > '9')
            return false;
        value = 10 * value + (uint64_t)(text.data[i] - '0');
        if (value >= UINT32_MAX)
            return false;
    }
    *id = value;
    return true;
}

bool owners_find_id(struct nfs4_owners *owners, enum nfs4_owner_kind kind, struct rpc_bytes owner,
                    uint32_t *id)
{
    char name[OWNER_LENGTH_MAX + 1];

    *id = ID_NOBODY;
    if (owner.length == 0 || owner.length > OWNER_LENGTH_MAX || parse_number(owner, id) ||
        memchr(owner.data, '\0', owner.length))
        return true;
    memcpy(name, owner.data, owner.length);
    name[owner.length] = '\0';

    const char *at = strrchr(name, '@');

    if (at && !owners->domain)
        owners->domain = xstrdup(at + 1);

    const struct nfs4_mapping *mapping = find_mapping(owners, kind, name, 0);

    if (mapping)
        *id = mapping->id;
    return mapping != NULL;
}

bool owners_find_name(struct nfs4_owners *owners, enum nfs4_owner_kind kind, uint32_t id,
                      char name[OWNER_LENGTH_MAX + 1])
{
    const struct nfs4_mapping *mapping = find_mapping(owners, kind, NULL, id);

    if (mapping && mapping->name)
        snprintf(name, OWNER_LENGTH_MAX + 1, "%s", mapping->name);
    else
        snprintf(name, OWNER_LENGTH_MAX + 1, "%u", id);
    return mapping != NULL;
}

struct nfs4_owners *owners_new(struct loop *loop, void (*answered)(void *context), void *context)
{
    struct nfs4_owners *owners = xzalloc(sizeof(*owners));
    struct nfs4_mailbox *mailbox = xzalloc(sizeof(*mailbox));

    pthread_mutex_init(&mailbox->lock, NULL);
    list_init(&mailbox->questions);
    list_init(&mailbox->answers);
    mailbox->owners = owners;
    mailbox->loop = loop;
    mailbox->delivery.run = deliver_answers;

    owners->loop = loop;
    owners->answered = answered;
    owners->context = context;
    owners->mailbox = mailbox;
    list_init(&owners->by_age);
    return owners;
}

void owners_free(struct nfs4_owners *owners)
{
    if (!owners)
        return;
    pthread_mutex_lock(&owners->mailbox->lock);
    owners->mailbox->owners = NULL;
    free_questions(&owners->mailbox->questions);
    leave_mailbox(owners->mailbox);

    table_for_each (link, &owners->mappings)
        free_mapping(owners, container_of(link, struct nfs4_mapping, by_key));
    table_trim(&owners->mappings);
    free(owners->domain);
    free(owners);
}
