/* The text of a symbolic link, or the bytes of a small file that were fetched before a read. */
#pragma once

#include "cache/dir.h"

/* Nothing larger is read unasked. */
#define SMALL_FILE_BYTES ((uint64_t)64 << 10)

struct core_contents {
    struct core_node *node;
    struct list age_link;                    /* only a file's grow old */
    struct backend_credentials *credentials; /* of the reader that they were fetched for */
    uint64_t asked;                          /* when their call was sent */
    char *bytes;                             /* NULL until its reply has come */
    size_t size;
    bool is_guess;   /* nobody has asked for them yet */
    bool is_crossed; /* the node's version has changed while their call was in flight */
};

static inline struct core_contents *node_contents(const struct core_node *node)
{
    return node_is_dir(node) || !node->use ? NULL : node->use->contents;
}

void contents_init(struct core *core);
/* Whether the cache has room for the node's contents, fetched on a guess. */
bool contents_fit(const struct core *core, const struct core_node *node);
/* A call is about to be sent for them. They replace any that the node has. */
struct core_contents *contents_expect(struct core *core, struct core_node *node,
                                      struct backend_credentials *credentials);
/* Whether the call that was sent for them at `asked` is still wanted. */
bool contents_are_expected(const struct core_node *node, uint64_t asked);
/* Takes in the reply to the call that was sent for them at `asked`. */
void contents_arrived(struct core *core, struct core_node *node, uint64_t asked,
                      const struct backend_op *op);
/* The node's attributes are about to show another version. */
void contents_outdate(struct core *core, struct core_node *node);
/* A call sent at `sent` has made this link. */
void contents_keep_text(struct core *core, struct core_node *node, const char *text,
                        struct backend_credentials *credentials, uint64_t sent);
/* Wakes those who wait for them, and may free the node's `use`. */
void contents_drop(struct core *core, struct core_node *node);
void contents_free(struct core *core, struct core_contents *contents);
