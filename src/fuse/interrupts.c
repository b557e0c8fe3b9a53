/*
 * Decides what a signal does to a waiting caller. As with the kernel's NFS client, any signal ends
 * a wait for a lock, and only a fatal one ends anything else: programs do not expect EINTR from
 * stat or close. The kernel reports just the first signal, so an interrupted caller is looked at
 * again and again until its request ends.
 */
#include "internal.h"

#include <errno.h>

/* Also a grace period, in which a healthy backend finishes what a dying process has started. */
#define LOOK_INTERVAL (100 * MILLISECOND)
/* A caller that /proc does not show must be killable too, so in the end any signal counts. */
#define UNKNOWN_CALLER_PATIENCE (10 * SECOND)

static bool waits_for_lock(const struct core_request *request)
{
    return request->kind == REQUEST_LOCK && request->wait && request->lock.type != F_UNLCK;
}

static bool must_give_up(const struct frontend_exchange *exchange, uint64_t now)
{
    uint64_t waited = now - exchange->interrupted_at;

    if (waited < LOOK_INTERVAL)
        return false;

    enum frontend_fate fate = callers_fate(exchange->frontend->callers, exchange->sender.thread);
    return fate == FATE_KILLED || (fate == FATE_UNKNOWN && waited >= UNKNOWN_CALLER_PATIENCE);
}

static void look_at_callers(struct loop_timer *timer)
{
    struct frontend *frontend = container_of(timer, struct frontend, interrupt_timer);
    uint64_t now = loop_now(frontend->loop);
    struct list unseen;

    /* Abandoning one request may finish others, which then leave whichever list they are on. */
    list_init(&unseen);
    list_splice(&unseen, &frontend->interrupted);
    for (struct list *link; (link = list_pop(&unseen));) {
        struct frontend_exchange *exchange =
            container_of(link, struct frontend_exchange, interrupt_link);

        if (must_give_up(exchange, now)) {
            exchange_fail_early(exchange, -EINTR);
            core_abandon(frontend->core, &exchange->request);
        } else {
            list_append(&frontend->interrupted, link);
            if (waits_for_lock(&exchange->request))
                core_interrupt_lock(frontend->core, &exchange->request);
        }
    }
    if (!list_is_empty(&frontend->interrupted))
        loop_start_timer(frontend->loop, timer, LOOK_INTERVAL);
}

/* libfuse holds the request's lock around this, so the reply is left to the timer. */
static void note_interrupt(fuse_req_t req, void *context)
{
    struct frontend_exchange *exchange = context;
    struct frontend *frontend = exchange->frontend;

    (void)req;
    if (list_is_linked(&exchange->interrupt_link))
        return;
    exchange->interrupted_at = loop_now(frontend->loop);
    list_append(&frontend->interrupted, &exchange->interrupt_link);
    if (waits_for_lock(&exchange->request))
        loop_start_timer(frontend->loop, &frontend->interrupt_timer, 0);
    else if (!timer_is_running(&frontend->interrupt_timer))
        loop_start_timer(frontend->loop, &frontend->interrupt_timer, LOOK_INTERVAL);
}

void interrupts_watch(struct frontend_exchange *exchange)
{
    fuse_req_interrupt_func(exchange->req, note_interrupt, exchange);
}

void interrupts_init(struct frontend *frontend)
{
    list_init(&frontend->interrupted);
    frontend->interrupt_timer.expired = look_at_callers;
}
