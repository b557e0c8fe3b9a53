/* Counts and traces calls, and holds or drops the ones that a rule picks out. */
#include "relay.h"

#include <stdlib.h>
#include <string.h>

#define MAX_RULES 1024
#define MAX_SIGNATURES 1024
#define HEADER_SIZE 12 /* the record mark, the xid and the message type */

enum fate {
    HOLD,
    DROP,
    CUT
};

static const struct action {
    const char *name;
    enum direction direction;
    enum fate fate;
} actions[] = {
    {"hold-call", TO_SERVER, HOLD},  {"drop-call", TO_SERVER, DROP},  {"cut-call", TO_SERVER, CUT},
    {"hold-reply", TO_CLIENT, HOLD}, {"drop-reply", TO_CLIENT, DROP}, {"cut-reply", TO_CLIENT, CUT},
};

struct held {
    struct held *next;
    struct record record;
    uint8_t bytes[];
};

/* A call whose reply a rule wants. */
struct awaited {
    struct awaited *next;
    unsigned connection;
    uint32_t xid;
    struct rule *rule;
};

static struct rule {
    const struct action *action;
    char *operations; /* ",REMOVE,RMDIR,", or ",*," */
    char *name;       /* as in struct call; "-" for any */
    long skip, count, caught;
    bool released;
    struct held *held, **held_end;
} rules[MAX_RULES];

static struct {
    char *signature;
    unsigned long calls;
} counts[MAX_SIGNATURES];

static int rule_count;
static struct awaited *awaited;
static FILE *trace;

void rules_trace_to(FILE *file)
{
    trace = file;
}

static void count_call(const struct call *call)
{
    for (size_t i = 0; i < MAX_SIGNATURES; i++) {
        if (!counts[i].signature)
            counts[i].signature = must(strdup(call->signature));
        if (strcmp(counts[i].signature, call->signature) == 0) {
            counts[i].calls++;
            return;
        }
    }
    die("too many kinds of call");
}

void rules_print_counts(void)
{
    for (size_t i = 0; i < MAX_SIGNATURES && counts[i].signature; i++)
        printf("%s=%lu ", counts[i].signature, counts[i].calls);
}

static bool matches(const struct rule *rule, const struct call *call)
{
    if (strcmp(rule->name, "-") != 0 && strcmp(rule->name, call->name) != 0)
        return false;
    if (strcmp(rule->operations, ",*,") == 0)
        return strncmp(call->signature, "nfs", 3) == 0;

    for (const char *next = strchr(call->signature, ':'); next; next = strchr(next + 1, ',')) {
        char wanted[64];

        snprintf(wanted, sizeof(wanted), ",%.*s,", (int)strcspn(next + 1, ","), next + 1);
        if (strstr(rule->operations, wanted))
            return true;
    }
    return false;
}

static struct rule *rule_for_call(const struct call *call)
{
    for (struct rule *rule = rules; rule < rules + rule_count; rule++) {
        if (rule->released || rule->count == 0 || !matches(rule, call))
            continue;
        if (rule->skip > 0) {
            rule->skip--;
            continue;
        }
        if (rule->count > 0)
            rule->count--;
        return rule;
    }
    return NULL;
}

static struct rule *see_call(const struct record *record, uint32_t xid)
{
    struct call call;

    decode_call(record->bytes + 4, record->size - 4, &call);
    count_call(&call);
    if (trace)
        fprintf(trace, "call %u %u %s %s\n", record->connection, xid, call.signature, call.name);

    struct rule *rule = rule_for_call(&call);
    if (!rule || rule->action->direction == TO_SERVER)
        return rule;

    struct awaited *entry = must(malloc(sizeof(*entry)));
    *entry = (struct awaited){awaited, record->connection, xid, rule};
    awaited = entry;
    return NULL;
}

static struct rule *see_reply(const struct record *record, uint32_t xid)
{
    for (struct awaited **place = &awaited; *place; place = &(*place)->next) {
        struct awaited *entry = *place;
        struct rule *rule = entry->rule;

        if (entry->connection == record->connection && entry->xid == xid) {
            *place = entry->next;
            free(entry);
            return rule->released ? NULL : rule;
        }
    }
    return NULL;
}

static void pass(const struct record *record)
{
    if (trace && record->direction == TO_CLIENT && record->size >= HEADER_SIZE)
        fprintf(trace, "reply %u %u\n", record->connection, word_at(record->bytes + 4));
    link_forward(record);
}

static void hold(struct rule *rule, const struct record *record)
{
    struct held *held = must(malloc(sizeof(*held) + record->size));

    held->next = NULL;
    held->record = *record;
    held->record.bytes = memcpy(held->bytes, record->bytes, record->size);
    *rule->held_end = held;
    rule->held_end = &held->next;
}

bool rules_apply(const struct record *record)
{
    struct rule *rule = NULL;

    if (record->size >= HEADER_SIZE) {
        uint32_t xid = word_at(record->bytes + 4);
        bool is_call = word_at(record->bytes + 8) == 0;

        if (record->direction == TO_SERVER && is_call)
            rule = see_call(record, xid);
        else if (record->direction == TO_CLIENT && !is_call)
            rule = see_reply(record, xid);
    }
    if (!rule) {
        pass(record);
        return true;
    }
    rule->caught++;
    if (rule->action->fate == HOLD)
        hold(rule, record);
    return rule->action->fate != CUT;
}

int rules_add(const char *action, const char *operations, const char *name, long skip, long count)
{
    for (size_t i = 0; i < sizeof(actions) / sizeof(*actions) && rule_count < MAX_RULES; i++) {
        struct rule *rule = &rules[rule_count];

        if (strcmp(actions[i].name, action) != 0)
            continue;
        *rule = (struct rule){.action = &actions[i], .skip = skip, .count = count};
        rule->held_end = &rule->held;
        rule->name = must(strdup(name));
        if (asprintf(&rule->operations, ",%s,", operations) < 0)
            die("asprintf");
        return rule_count++;
    }
    return -1;
}

long rules_caught(int number)
{
    return number >= 0 && number < rule_count ? rules[number].caught : -1;
}

void rules_release(int number)
{
    if (number < 0 || number >= rule_count)
        return;

    struct rule *rule = &rules[number];
    rule->released = true;
    while (rule->held) {
        struct held *held = rule->held;

        rule->held = held->next;
        pass(&held->record);
        free(held);
    }
}
