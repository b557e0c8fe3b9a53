/*
 * Owns the deliveries. Each works from a copy of its draft, so callers may go on changing that, and
 * has one call in flight. It ends only when what it has sent is stable, or is the unwritten data of
 * an ordinary open file.
 *
 * Every name is made exclusively, and no file is written again that another client has changed.
 * Others never have a right on the backend that the copy's mode denies them, and get those that it
 * gives last, with the data in place.
 */
#include "delivery.h"

#include "calls/hand_over.h"
#include "calls/open_file.h"
#include "calls/reply.h"

#include <fcntl.h>

#define SET_TIMES (SET_ATIME | SET_MTIME)

/* In this order. Each is left out if it has nothing to do. */
enum delivery_stage {
    MAKING,
    FINDING,
    INSPECTING,
    CHECKING_NAME,
    PREPARING,
    OPENING,
    OPENING_FOR_CALLERS,
    TRUNCATING,
    WRITING,
    SETTING,
    CLOSING,
    LINKING,
    STAGE_COUNT
};

struct core_delivery {
    struct core_creation *creation;
    struct core_draft *draft;
    enum delivery_stage stage;
    bool repeats_stage;
    struct loop_timer next_try;
    int error;
    const char *cause;

    bool makes_it, serves_openers, was_reopened;
    bool is_in_doubt;        /* its name was taken, but perhaps by a first copy of the same call */
    struct core_node *found; /* what has the name then */
    struct backend_file *file;
    struct core_open_file *lender; /* a caller's open file that `file` belongs to, if any */
    bool streams_on;               /* the data is left to that caller's close or sync */

    char *data;
    uint64_t offset, size, written, least_size;
};

static void advance(struct core_delivery *delivery);
static void answered(struct core_call *call);

static void fail(struct core_delivery *delivery, int error, const char *cause)
{
    if (delivery->error != 0 || error == 0)
        return;
    delivery->error = error;
    delivery->cause = cause ? cause : strerror(-error);
}

static struct core_call *new_call(struct core_delivery *delivery, enum backend_op_kind kind,
                                  struct core_node *target, const char *name)
{
    struct core_draft *draft = delivery->draft;
    struct core_call *call =
        call_new(draft_core(draft), kind, target, name, draft->tree->credentials);

    call->is_delivery = call->op.background = true;
    call->done = answered;
    call->context = delivery;
    return call;
}

static struct core_call *new_name_call(struct core_delivery *delivery, enum backend_op_kind kind)
{
    const struct core_draft_name *name = delivery->creation->name;

    return new_call(delivery, kind, name->dir->node, name->text);
}

static struct core_call *new_file_call(struct core_delivery *delivery, enum backend_op_kind kind)
{
    struct core_call *call = new_call(delivery, kind, delivery->draft->node, NULL);

    call->op.file = delivery->file;
    return call;
}

static void learn(struct core_draft *draft, const struct core_call *call)
{
    bool has_attr = call->op.error == 0 && call->op.attr.mode != 0;

    if (has_attr)
        draft->real = call->op.attr;
    draft_note_change(draft->node, &call->op.attr);
    draft->real_tick = has_attr ? call->sent : 0;
}

/* `mode`, less what `limit` denies to all but the owner. */
static uint32_t within(uint32_t mode, uint32_t limit)
{
    return mode & (limit | ~OTHERS_BITS);
}

static struct core_call *make(struct core_delivery *delivery)
{
    const struct core_draft *draft = delivery->draft;
    uint32_t mode = draft->first_mode;

    if (!delivery->makes_it)
        return NULL;
    struct core_call *call = new_name_call(delivery, S_ISDIR(mode)   ? OP_MKDIR
                                                     : S_ISLNK(mode) ? OP_SYMLINK
                                                                     : OP_CREATE);
    call->op.mode = within(mode, draft->attr.mode);
    call->op.umasked_bits = draft->has_chosen_mode ? 0 : draft->umasked_bits;
    call->op.text = S_ISLNK(mode) ? draft->data : NULL;
    if (S_ISREG(mode))
        call->op.flags =
            O_CREAT | O_EXCL | (delivery->lender ? delivery->lender->flags & O_ACCMODE : O_WRONLY);
    return call;
}

static void take_handle(struct core_draft *draft, const struct backend_handle *handle)
{
    struct core_node *node = draft->node;

    node_set_handle(draft_core(draft), node, handle);
    node->attr.inode = draft->attr.inode = draft->real.inode;
    node->attr.volume = draft->attr.volume = draft->real.volume;
}

/* The tree's next files would be shown with the wrong owner or mode too. */
static bool is_surprise(const struct core_draft *draft, const struct backend_op *op)
{
    return op->attr.uid != draft->attr.uid || op->attr.gid != draft->attr.gid ||
           (op->kind != OP_SYMLINK && ((op->attr.mode ^ op->mode) & OTHERS_BITS));
}

static void made(struct core_delivery *delivery, struct core_call *call)
{
    const struct backend_op *op = &call->op;

    /* A regular file carries a mark by which the backend has told that already. */
    delivery->is_in_doubt = op->error == -EEXIST && op->resent && op->kind != OP_CREATE;
    if (op->error != 0) {
        fail(delivery, delivery->is_in_doubt ? 0 : op->error, NULL);
        return;
    }
    learn(delivery->draft, call);
    take_handle(delivery->draft, &op->handle);
    if (is_surprise(delivery->draft, op))
        hand_over_tree(delivery->draft->tree);
    delivery->file = op->file;
    if (delivery->lender)
        delivery->lender->backend_file = op->file;
}

static struct core_call *find(struct core_delivery *delivery)
{
    return delivery->is_in_doubt ? new_name_call(delivery, OP_LOOKUP) : NULL;
}

/* Where case is ignored, it may be another name's of this very tree. */
static void found(struct core_delivery *delivery, struct core_call *call)
{
    const struct backend_op *op = &call->op;
    struct core_draft *draft = delivery->draft;
    const struct core_node *known = node_find(call->core, op->handle.bytes, op->handle.length);

    if (op->error != 0 || ((op->attr.mode ^ draft->attr.mode) & S_IFMT) ||
        op->attr.uid != draft->attr.uid || node_birth(known) || call_found_own_dir(call)) {
        fail(delivery, op->error != 0 && op->error != -ENOENT ? op->error : -EEXIST, NULL);
        return;
    }
    learn(draft, call);
    delivery->found = call_result_node(call);
}

static struct core_call *inspect(struct core_delivery *delivery)
{
    struct core_node *node = delivery->found;

    return node ? new_call(delivery, node_is_dir(node) ? OP_LIST : OP_READLINK, node, NULL) : NULL;
}

/* An empty directory or the same link is all that was asked for, whoever has made it. */
static void inspected(struct core_delivery *delivery, struct core_call *call)
{
    const struct backend_op *op = &call->op;
    struct core_draft *draft = delivery->draft;
    struct backend_handle handle = {.length = delivery->found->handle_length};
    bool is_ours = op->error == 0 && !(delivery->found->flags & NODE_GONE) &&
                   (op->kind == OP_LIST ? op->page.count == 0 && op->page.end
                                        : op->count == draft->attr.size &&
                                              memcmp(op->data, draft->data, op->count) == 0);

    memcpy(handle.bytes, delivery->found->handle, handle.length);
    if (is_ours)
        take_handle(draft, &handle);
    else
        fail(delivery, op->error != 0 ? op->error : -EEXIST, NULL);
}

static bool changes_data(const struct core_delivery *delivery)
{
    return delivery->size > 0 || delivery->least_size < delivery->draft->sent_size;
}

/* A file that has been made has one. */
static const struct core_draft_name *sent_name(const struct core_delivery *delivery)
{
    list_for_each (name, &delivery->draft->names, struct core_draft_name, file_link)
        if (!name->creation || (delivery->makes_it && name == delivery->creation->name))
            return name;
    abort();
}

static uint32_t owner_bits_to_open(const struct core_delivery *delivery)
{
    uint32_t bits = changes_data(delivery) && !delivery->file ? S_IWUSR : 0;

    if (!delivery->serves_openers || !node_is_open(delivery->draft->node))
        return bits;
    list_for_each (file, &delivery->draft->node->use->files, struct core_open_file, node_link)
        if (!file->backend_file)
            bits |= owner_bits_for(file->flags);
    return bits;
}

/* An open from memory has confirmed no name, and another client may have moved the file away. */
static struct core_call *check_name(struct core_delivery *delivery)
{
    if (!delivery->was_reopened || !(owner_bits_to_open(delivery) & S_IWUSR))
        return NULL;
    const struct core_draft_name *name = sent_name(delivery);
    return new_call(delivery, OP_LOOKUP, name->dir->node, name->text);
}

static void name_checked(struct core_delivery *delivery, struct core_call *call)
{
    if (call->op.error != 0 && call->op.error != -ENOENT)
        fail(delivery, call->op.error, NULL);
    else if (!call_found(call, delivery->draft->node))
        fail(delivery, -EBUSY, "another client has moved, removed or replaced it");
}

/* The mode may have changed since a caller opened the file, or wrote to it. */
static struct core_call *prepare(struct core_delivery *delivery)
{
    struct core_creation *creation = delivery->creation;
    const struct core_draft *draft = delivery->draft;
    uint32_t mode = draft->real.mode | owner_bits_to_open(delivery);

    if (creation->kind == CREATION_NARROWING)
        mode = within(mode, draft->attr.mode);
    else if ((creation->set & SET_MODE) && changes_data(delivery))
        mode = within(mode, creation->attr.mode);
    if (mode == draft->real.mode)
        return NULL;
    if (creation->kind != CREATION_NARROWING && !(creation->set & SET_MODE)) {
        creation->set |= SET_MODE;
        creation->chosen |= SET_MODE;
        creation->attr.mode = draft->real.mode;
    }
    struct core_call *call = new_file_call(delivery, OP_SETATTR);
    call->op.set = SET_MODE;
    call->op.new_attr.mode = mode;
    return call;
}

static void changed(struct core_delivery *delivery, struct core_call *call)
{
    if (call->op.error == 0 && (call->op.set & SET_MODE))
        delivery->draft->real.mode = call->op.new_attr.mode;
    learn(delivery->draft, call);
    fail(delivery, call->op.error, NULL);
}

/* NFSv4.0 can only open by name. */
static struct core_call *new_open_call(struct core_delivery *delivery, int flags)
{
    const struct core_draft_name *name = sent_name(delivery);
    struct core_call *call = new_call(delivery, OP_OPEN, delivery->draft->node, name->text);

    call_set_other(call, name->dir->node, NULL);
    call->op.flags = flags;
    return call;
}

static struct core_call *open_own(struct core_delivery *delivery)
{
    return changes_data(delivery) && !delivery->file ? new_open_call(delivery, O_WRONLY) : NULL;
}

static void opened_own(struct core_delivery *delivery, struct core_call *call)
{
    const struct backend_attr *attr = &call->op.attr;
    const struct core_draft *draft = delivery->draft;

    fail(delivery, call->op.error, NULL);
    if (call->op.error != 0)
        return;
    delivery->file = call->op.file;
    if (attr->mode != 0 &&
        (attr->size != draft->sent_size ||
         (draft->knows_sent_mtime && file_time_compare(attr->mtime, draft->sent_mtime) != 0)))
        fail(delivery, -EBUSY, "another client has changed it, so it was kept");
}

static struct core_call *open_for_caller(struct core_delivery *delivery)
{
    struct core_open_file *file = delivery->serves_openers ? draft_opener(delivery->draft) : NULL;

    if (!file)
        return NULL;
    struct core_call *call = new_open_call(delivery, file->flags & ~(O_CREAT | O_EXCL | O_TRUNC));
    call_set_file(call, file);
    return call;
}

/* A failure loses no data, and the caller hears of it when it next uses the file. */
static void opened_for_caller(struct core_delivery *delivery, struct core_call *call)
{
    delivery->repeats_stage = call->op.error == 0;
    if (call->op.error == 0)
        call->file->backend_file = call->op.file;
}

static struct core_call *truncate_file(struct core_delivery *delivery)
{
    if (delivery->least_size >= delivery->draft->sent_size)
        return NULL;
    struct core_call *call = new_file_call(delivery, OP_SETATTR);
    call->op.set = SET_SIZE | SET_THROUGH_FILE;
    call->op.new_attr.size = delivery->least_size;
    return call;
}

static struct core_call *write_data(struct core_delivery *delivery)
{
    if (delivery->written == delivery->size)
        return NULL;
    struct core_call *call = new_file_call(delivery, OP_WRITE);
    call->op.offset = delivery->offset + delivery->written;
    call->op.source = delivery->data + delivery->written;
    call->op.size = delivery->size - delivery->written;
    call->op.flags = O_WRONLY;
    return call;
}

static void written(struct core_delivery *delivery, struct core_call *call)
{
    delivery->draft->real_tick = 0;
    delivery->written += call->op.count;
    delivery->repeats_stage = true;
    fail(delivery, call->op.error == 0 && call->op.count == 0 ? -EIO : call->op.error, NULL);
}

static struct core_call *set_attributes(struct core_delivery *delivery)
{
    const struct core_creation *creation = delivery->creation;
    struct core_draft *draft = delivery->draft;
    unsigned set = creation->set;

    if (changes_data(delivery)) {
        draft->sent_size = creation->attr.size;
        draft->knows_sent_mtime = false;
    }
    set &= ~(creation->attr.uid == draft->real.uid ? SET_UID : 0);
    set &= ~(creation->attr.gid == draft->real.gid ? SET_GID : 0);
    if (set == 0)
        return NULL;

    struct core_call *call = new_file_call(delivery, OP_SETATTR);
    call->op.set = set;
    call->op.new_attr = creation->attr;
    /* A later narrowing may have gone ahead. */
    if (node_is_dir(draft->node))
        call->op.new_attr.mode = within(creation->attr.mode, draft->attr.mode);
    return call;
}

/* Where times cannot be set, those that nobody asked for are left to the backend. */
static void attributes_set(struct core_delivery *delivery, struct core_call *call)
{
    struct core_creation *creation = delivery->creation;
    struct core_draft *draft = delivery->draft;
    int error = call->op.error;

    if ((error == -EPERM || error == -EACCES || error == -EINVAL || error == -EOPNOTSUPP) &&
        (creation->set & ~creation->chosen & SET_TIMES)) {
        creation->set &= creation->chosen | ~SET_TIMES;
        delivery->repeats_stage = true;
        return;
    }
    changed(delivery, call);
    if (call->op.set & SET_MTIME) {
        draft->sent_mtime = draft->real.mtime;
        draft->knows_sent_mtime = draft->real_tick != 0;
    }
}

static struct core_call *close_own(struct core_delivery *delivery)
{
    if (!delivery->file || (delivery->streams_on && delivery->error == 0))
        return NULL;
    return new_file_call(delivery, delivery->lender ? OP_FLUSH : OP_CLOSE);
}

/* Only now does the buffer tell of a failed write, which is the cause of any later error. */
static void closed(struct core_delivery *delivery, struct core_call *call)
{
    if (call->op.error != 0)
        delivery->error = 0;
    fail(delivery, call->op.error, NULL);
}

static struct core_call *link_file(struct core_delivery *delivery)
{
    if (!delivery->creation->is_link)
        return NULL;
    struct core_call *call = new_name_call(delivery, OP_LINK);
    call_set_other(call, delivery->draft->node, NULL);
    return call;
}

static const struct {
    struct core_call *(*prepare)(struct core_delivery *delivery);
    void (*take_reply)(struct core_delivery *delivery, struct core_call *call);
} stages[STAGE_COUNT] = {
    [MAKING] = {make, made},
    [FINDING] = {find, found},
    [INSPECTING] = {inspect, inspected},
    [CHECKING_NAME] = {check_name, name_checked},
    [PREPARING] = {prepare, changed},
    [OPENING] = {open_own, opened_own},
    [OPENING_FOR_CALLERS] = {open_for_caller, opened_for_caller},
    [TRUNCATING] = {truncate_file, changed},
    [WRITING] = {write_data, written},
    [SETTING] = {set_attributes, attributes_set},
    [CLOSING] = {close_own, closed},
    [LINKING] = {link_file, changed},
};

/* One without attributes to send can only have been opening the file for a writer. */
static bool is_for_writing(const struct core_delivery *delivery)
{
    return changes_data(delivery) || (delivery->was_reopened && delivery->creation->set == 0);
}

static void finish(struct core_delivery *delivery, bool has_failed_to_link)
{
    struct core_creation *creation = delivery->creation;
    struct core_draft *draft = delivery->draft;
    struct core *core = draft_core(draft);

    draft->tree->author->deliveries--;
    draft->tree->author->bytes_being_sent -= delivery->size;
    creation->delivery = NULL;
    if (delivery->error == 0)
        creation_end(creation);
    else if (has_failed_to_link)
        hand_over_without_name(creation, delivery->error);
    else
        hand_over_failed(creation, is_for_writing(delivery), delivery->error, delivery->cause);
    open_file_unref(core, delivery->lender);
    node_unref(core, delivery->found);
    free(delivery->data);
    free(delivery);
}

static void try_again(struct loop_timer *timer)
{
    advance(container_of(timer, struct core_delivery, next_try));
}

static void answered(struct core_call *call)
{
    struct core_delivery *delivery = call->context;
    enum delivery_stage stage = delivery->stage;

    /* Nothing is lost for want of a ticket. */
    if (error_is_about_ticket(call->op.error) && call->core->backend->knows &&
        !call->core->freeing) {
        delivery->next_try.expired = try_again;
        loop_start_timer(call->core->loop, &delivery->next_try, PUT_OFF_INTERVAL);
        return;
    }
    delivery->repeats_stage = false;
    stages[stage].take_reply(delivery, call);
    delivery->stage += !delivery->repeats_stage;
    if (stage == LINKING)
        finish(delivery, delivery->error != 0);
    else
        advance(delivery);
}

static void advance(struct core_delivery *delivery)
{
    for (; delivery->stage < STAGE_COUNT; delivery->stage++) {
        struct core_call *call = delivery->error == 0 || delivery->stage == CLOSING
                                     ? stages[delivery->stage].prepare(delivery)
                                     : NULL;
        if (call) {
            call_send(call, "it was answered early");
            return;
        }
    }
    finish(delivery, false);
}

/* A file that is leaving while it is written goes on through the open that makes it. */
static void borrow_file(struct core_delivery *delivery)
{
    const struct core_draft *draft = delivery->draft;
    struct core_open_file *file = draft_opener(draft);

    if (!file || (file->flags & O_ACCMODE) == O_RDONLY)
        return;
    file->references++;
    delivery->lender = file;
    /*
     * A large file must not stall. If its one open has closed nothing, nothing was promised. And
     * once that has written, a sync flushes it.
     */
    delivery->streams_on = draft->awaits_write && !draft->was_reopened && file->flushed_at == 0 &&
                           file->written_at != 0;
}

static void copy_file(struct core_delivery *delivery)
{
    struct core_creation *creation = delivery->creation;
    struct core_draft *draft = delivery->draft;

    creation->attr = draft->attr;
    creation->chosen = draft->chosen;
    creation->set = draft->awaits_write ? draft->set & draft->chosen : draft->set;
    delivery->least_size = draft->least_size;
    delivery->offset = draft->unsent_start;
    delivery->size = draft->unsent_end - draft->unsent_start;
    if (delivery->size > 0)
        delivery->data =
            memcpy(xmalloc(delivery->size), draft->data + delivery->offset, delivery->size);
    draft->set = draft->chosen = 0;
    draft->unsent_start = draft->unsent_end = 0;
    draft->least_size = draft->attr.size;

    draft->has_served_openers = delivery->serves_openers = draft->is_leaving;
    if (delivery->serves_openers && delivery->makes_it)
        borrow_file(delivery);
    delivery->was_reopened = draft->was_reopened && !delivery->makes_it;
    draft->was_reopened = draft_opener(draft) && delivery->was_reopened;
}

void delivery_start(struct core_creation *creation)
{
    struct core_draft *draft = creation->draft;
    struct core_delivery *delivery = creation->delivery = xzalloc(sizeof(*delivery));

    delivery->creation = draft->being_sent = creation;
    delivery->draft = draft;
    delivery->makes_it = node_lacks_handle(draft->node);
    creation->is_link = creation->name && !delivery->makes_it;
    assert(creation->name || !delivery->makes_it);
    if (!node_is_dir(draft->node))
        copy_file(delivery);
    draft->tree->author->deliveries++;
    draft->tree->author->bytes_being_sent += delivery->size;
    advance(delivery);
}

void deliveries_resume(struct core *core)
{
    list_for_each (creation, &core->early_creations, struct core_creation, change.link) {
        struct core_delivery *delivery = creation->delivery;

        if (!delivery || !timer_is_running(&delivery->next_try))
            continue;
        loop_stop_timer(core->loop, &delivery->next_try);
        advance(delivery);
    }
}
