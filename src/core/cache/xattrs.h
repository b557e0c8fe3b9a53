/* What the backend has told each set of credentials about a node's extended attributes. */
#pragma once

#include "cache/node.h"

/*
 * A question is an attribute's name, or this. Its answer is the list of names, or on a backend with
 * XATTRS_POSIX_ACLS both ACLs.
 */
#define ALL_XATTRS ""

struct core_xattr_value {
    int error;
    uint32_t size, access_acl_size;
    char *bytes;
};

struct core_xattr_answer {
    struct table_link link;
    bool has_come;
    bool is_guess;   /* nobody has asked for it yet */
    bool is_crossed; /* the node's version has changed while its call was in flight */
    struct core_node *node;
    struct backend_credentials *credentials;
    struct list age_link;
    struct list waiters; /* woken when it comes, or is dropped */
    uint64_t asked;      /* when its call was sent */
    struct core_xattr_value value;
    char question[];
};

/* The value borrows the operation's data. */
static inline struct core_xattr_value xattr_value_of(const struct backend_op *op)
{
    return (struct core_xattr_value){op->error, op->count, op->access_acl_size, op->data};
}

struct core_xattr_answer *xattrs_find(const struct core *core, const struct core_node *node,
                                      const struct backend_credentials *credentials,
                                      const char *question);
/* Whether one more answer would push out none that still waits for its reader. */
bool xattrs_have_room(struct core *core);
/* A call was sent at `asked`. Its answer replaces any that there is, and may push others out. */
struct core_xattr_answer *xattrs_expect(struct core *core, struct core_node *node,
                                        struct backend_credentials *credentials,
                                        const char *question, uint64_t asked);
/* Takes in the reply to the call that was sent at `asked`, if that is still expected. */
void xattrs_arrived(struct core *core, struct core_node *node, uint64_t asked,
                    const struct backend_op *op);
/* The node's attributes are about to show another version. */
void xattrs_outdate(struct core *core, struct core_node *node);
/* Also gives up the answers that are on their way. */
void xattrs_drop(struct core *core, struct core_node *node);
