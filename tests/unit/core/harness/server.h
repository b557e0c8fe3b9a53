/*
 * The scripted backend. An operation becomes an RPC, which runs on the store and is answered in
 * two separate steps. Left alone, each step takes half a round trip; rules hold or fail them.
 */
#pragma once

#include "briskfs/core.h"
#include "fiber.h"
#include "store.h"

#define ROUND_TRIP (10 * MILLISECOND)
#define MEBIBYTE ((size_t)1 << 20)
#define ANY_OP OP_KIND_COUNT

enum cookie_style {
    COOKIES_STABLE,
    COOKIES_INDEX,    /* positions, which shift when an earlier name comes or goes */
    COOKIES_VERIFIED, /* positions, rejected once the directory has changed */
    COOKIES_RESTART,  /* the listing starts from the top when the cookie's entry is gone */
    COOKIES_REPEAT,   /* a page begins with the last entries of the one before */
    COOKIES_STUCK,    /* every cookie gives the first page */
    COOKIES_REJECTED, /* only 0 is accepted */
};

struct personality {
    struct store_traits store;
    enum cookie_style cookies;
    unsigned page_size; /* entries; 0 for 100 */
    bool names_only;    /* pages never carry handles or attributes */
    bool costly_attrs;  /* they do only when asked */
    bool no_dir_attrs;  /* replies leave out the directory's attributes */
    bool needs_paths, keeps_unlinked;
    bool can_peek;
    unsigned xattrs;        /* enum backend_xattrs */
    bool has_ranges;        /* it can allocate, seek and copy */
    bool verifies_removals; /* honours expectation.always */
    bool gives_dir_before;  /* a change tells its directories' stamps from just before it */
    bool atomic_dir_before; /* and says that those are atomic */
    bool buffered;          /* the real write buffer stands between the core and the server */
    unsigned transfer_size; /* below the buffer, the bytes in one READ or WRITE; 0 for all */
    bool short_transfers;   /* and those may move fewer */
    bool has_big_files;     /* what does not fit in the store is dropped, and reads as zeros */
    bool has_tickets;       /* as under Kerberos */
    bool lies;              /* the model is off, and the kernel puts up with any answer */
};

struct rpc {
    struct list link;
    struct backend_op *op;
    unsigned number, runs;
    uint64_t target, other; /* ids in the store */
    uint64_t draft;         /* the id that the model has set aside for what it makes */
    uint64_t first_run;
    struct loop_timer timer;

    /* Its fate, which rules and `server.plan` decide when it is sent. */
    uint64_t call_delay, reply_delay;
    int refusal;     /* fails with this instead of running */
    int timeout;     /* runs, and then fails with this */
    unsigned losses; /* how many replies are lost, so that it runs again */
    bool is_spoilt;  /* its reply is a lie */
    struct rule *held_by;
};

struct rule {
    enum backend_op_kind kind;
    const char *name;     /* NULL for any */
    uint64_t target;      /* 0 for any */
    unsigned skip, times; /* lets `skip` matches pass, then applies `times` times */
    enum {
        HOLD_CALL,
        HOLD_REPLY,
        REFUSE
    } action;
    int error;
};

struct server {
    struct backend backend;
    struct personality personality;
    struct list rpcs, files;
    struct rule rules[16];
    unsigned rule_count;
    void (*plan)(struct rpc *rpc);
    bool unreachable;
    uid_t expired_uid; /* the user whose ticket has ended; 0 for none */
    uint64_t write_verifier;

    unsigned sent[OP_KIND_COUNT + 1]; /* the last is the total */
    unsigned listings;                /* OP_LIST from the top */
    unsigned in_flight, most_in_flight, open_files, faults;
    uint64_t slowest_reply;
};

extern struct server server;

void server_start(const struct personality *personality);
/* What the core is given: the server, or the write buffer in front of it. */
struct backend *server_backend(const struct core_config *config);
/* Writes that were not stable must be sent again. Their bytes stay readable meanwhile. */
void server_restart(void);
void server_reset_counts(void);

struct rule *hold_calls(enum backend_op_kind kind, const char *name);
struct rule *hold_replies(enum backend_op_kind kind, const char *name);
struct rule *refuse_calls(enum backend_op_kind kind, const char *name, int error);
/* Ends the rule, and lets go of what it holds. */
void lift(struct rule *rule);

bool rpc_matches(const struct rpc *rpc, enum backend_op_kind kind, const char *name);
/* The oldest such RPC that is outstanding, or NULL. */
struct rpc *find_rpc(enum backend_op_kind kind, const char *name);
/* Runs it on the store. A second time is a re-send after a lost reply. */
void rpc_run(struct rpc *rpc);
/* Runs it if it has not run, and completes the operation. */
void rpc_reply(struct rpc *rpc);

/* Between the backend's own files. */
int serve(struct rpc *rpc);
bool serve_has_open(const struct backend_file *file);
void serve_free_files(void);
int serve_page(struct stored_file *dir, struct backend_op *op);
void spoil_reply(struct backend_op *op);
