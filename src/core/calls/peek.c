/* Owns the count of peeks in flight. One that fails leaves no trace, and the reader asks itself. */
#include "peek.h"

#include "calls/open_file.h"
#include "calls/window.h"

#include <fcntl.h>

#define IN_FLIGHT_MOST 128
/* Other calls share the link, and must not queue for long. */
#define BYTES_IN_FLIGHT_MOST ((uint64_t)1 << 20)

/* The backend may still hold data of a file that is open for writing, or is being closed. */
static bool may_be_changing(const struct core_file_use *use)
{
    list_for_each (file, &use->files, struct core_open_file, node_link)
        if ((file->flags & O_ACCMODE) != O_RDONLY)
            return true;
    return use_awaits_close(use) || use->changes || use->removals || use->locking;
}

bool peek_is_possible(const struct core *core, const struct core_node *node)
{
    uint64_t size = node->attr.size;
    bool is_small_file = S_ISREG(node->attr.mode) && size > 0 && size <= SMALL_FILE_BYTES &&
                         size < core->backend->max_read;

    return core->backend->can_peek && (is_small_file || S_ISLNK(node->attr.mode)) &&
           !(node->flags & NODE_GONE) && !(node->use && may_be_changing(node->use));
}

bool peek_may_start(const struct core *core)
{
    return !core->shutting_down && core->peeks_in_flight < IN_FLIGHT_MOST &&
           core->peek_bytes_in_flight < BYTES_IN_FLIGHT_MOST && window_may_read_ahead(core);
}

bool peek_has_room(const struct core *core, const struct core_node *node)
{
    return peek_may_start(core) && contents_fit(core, node);
}

static void arrived(struct core_call *call)
{
    call->core->peeks_in_flight--;
    call->core->peek_bytes_in_flight -= call->index;
    contents_arrived(call->core, call->target, call->sent, &call->op);
}

void peek_start(struct core *core, struct core_node *node, struct backend_credentials *credentials,
                const char *why)
{
    bool is_link = S_ISLNK(node->attr.mode);
    struct core_call *call =
        call_new(core, is_link ? OP_READLINK : OP_READ, node, NULL, credentials);
    struct core_contents *contents = contents_expect(core, node, credentials);

    /* The file may have grown, and some servers announce its end only to a read that passes it. */
    call->op.size = is_link ? 0 : min_u64(SMALL_FILE_BYTES + 1, core->backend->max_read);
    call->index = contents->size;
    call->op.background = true;
    call->done = arrived;
    core->peeks_in_flight++;
    core->peek_bytes_in_flight += call->index;
    call_send(call, why);
    contents->asked = call->sent;
    contents->is_guess = true;
}
