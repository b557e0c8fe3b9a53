/*
 * Knows whether the server still has our locks, and gets them back after it has restarted.
 *
 * A server announces a restart to this machine's rpc.statd, which tells only the kernel. But no TCP
 * connection outlives a restart. So the locks are safe for as long as our connection to the lock
 * manager lasts, and a heartbeat shows soon when it does not. A new connection to the NFS service
 * may lead to a restarted server before that is noticed, so it takes a heartbeat to trust one. A
 * server may also drop its locks and begin a grace period while it runs. The heartbeat sees that
 * long before the period ends, and it counts as a break.
 *
 * After a break, every range is checked, while locked files do no I/O. One that is gone is
 * reclaimed only in the grace period, since somebody else may have held it after that.
 */
#include "nlm/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#define HEARTBEAT_INTERVAL (3 * SECOND)
#define COMPLAINT_INTERVAL (60 * SECOND)
#define SIGHTINGS 3

enum check_step {
    ANYBODY_THERE, /* TEST as a stranger */
    ANYBODY_ELSE,  /* TEST as the holder */
    RECLAIM,
    CONFIRM, /* LOCK what the server has shown no sign of losing */
    VISIBLE, /* TEST as a stranger again */
};

/* The check of one range. */
struct nlm_check {
    struct rpc_call call;
    struct nlm *nlm;
    struct nlm_holder *holder;
    struct ranges_item range;
    enum check_step step;
    unsigned sightings; /* by the stranger */
    bool seemed_free, was_late;
};

static bool is_test(const struct nlm_check *check)
{
    return check->step != RECLAIM && check->step != CONFIRM;
}

static bool is_sure(const struct nlm_recovery *recovery)
{
    return recovery->is_reached && recovery->checked_breaks == recovery->breaks &&
           recovery->checked_doubts == recovery->doubts;
}

static void wake_waiters(struct nlm *nlm, int error)
{
    struct list waiters;

    list_init(&waiters);
    list_splice(&waiters, &nlm->recovery.waiters);
    for (struct list *link; (link = list_pop(&waiters));) {
        struct nlm_waiter *waiter = container_of(link, struct nlm_waiter, link);

        waiter->resume(waiter, error);
    }
}

static void lose_patience(struct loop_timer *timer)
{
    struct nlm_waiter *waiter = container_of(timer, struct nlm_waiter, patience);

    waiter->resume(waiter, waiter->config->soft_error);
}

void nlm_waiter_limit(struct nlm *nlm, struct nlm_waiter *waiter)
{
    const struct nfs_config *config = waiter->config = nlm->config;

    waiter->patience.expired = lose_patience;
    if (config->soft)
        loop_start_timer(nlm->loop, &waiter->patience, nfs_soft_time_limit(config));
}

bool nlm_wait_until_sure(struct nlm *nlm, struct nlm_waiter *waiter)
{
    struct nlm_recovery *recovery = &nlm->recovery;

    if (!timer_is_running(&recovery->heartbeat))
        loop_start_timer(nlm->loop, &recovery->heartbeat, HEARTBEAT_INTERVAL);
    if (is_sure(recovery))
        return false;
    list_append(&recovery->waiters, &waiter->link);
    loop_defer(nlm->loop, &recovery->start);
    return true;
}

static void end_round(struct nlm *nlm)
{
    struct nlm_recovery *recovery = &nlm->recovery;

    recovery->checking = false;
    recovery->checked_doubts = recovery->doubts_at_ping;
    recovery->checked_breaks = recovery->breaks_at_ping;
    if (is_sure(recovery))
        wake_waiters(nlm, 0);
    else
        loop_defer(nlm->loop, &recovery->start);
}

static void end_one(struct nlm *nlm)
{
    if (--nlm->recovery.pending > 0)
        return;
    if (nlm->recovery.breaks == nlm->recovery.breaks_at_ping)
        nlm->recovery.boot = nlm->recovery.boot_now;
    end_round(nlm);
}

static void send_check(struct rpc_call *call)
{
    struct nlm_check *check = container_of(call, struct nlm_check, call);
    bool tests = is_test(check);
    unsigned index = tests && check->step != ANYBODY_ELSE ? OWNER_STRANGER : check->holder->index;

    nlm_send(call, &(struct nlm_question){
                       .procedure = tests ? NLM4_TEST : NLM4_LOCK,
                       .handle = &check->holder->target->handle,
                       .svid = nlm_svid(&check->nlm->owners, index),
                       .lock = {.type = tests ? F_WRLCK : check->range.type,
                                .first = check->range.first,
                                .last = check->range.last},
                       .reclaim = check->step == RECLAIM,
                   });
}

static void end_check(struct nlm_check *check, bool is_held)
{
    struct nlm *nlm = check->nlm;
    struct nlm_holder *holder = check->holder;

    free(check);
    if (!is_held && holder->ranges.count > 0) {
        nlm_holder_lose(holder);
        nlm_request_release(nlm, holder);
    }
    holder->checks--;
    nlm_holder_free_if_unused(nlm, holder);
    end_one(nlm);
}

static void take_step(struct nlm_check *check, enum check_step step)
{
    check->step = step;
    rpc_submit(check->nlm->client, &check->call);
}

enum boot_verdict {
    BOOT_UNKNOWN,
    BOOT_SAME,
    BOOT_NEW
};

static enum boot_verdict judge_boot(const struct nlm_recovery *recovery)
{
    if (!recovery->boot.known || !recovery->boot_now.known)
        return BOOT_UNKNOWN;
    return recovery->boot.number == recovery->boot_now.number ? BOOT_SAME : BOOT_NEW;
}

/*
 * A test cannot always find a shared lock. It hides among others, its user may have no right to
 * test for a write, and some releases of Linux answer every test as if it were for a read. So where
 * the server's machine has not restarted, it counts as held, unless a test that missed it proves
 * able to see it.
 */
static void doubt(struct nlm_check *check)
{
    if (check->range.type == F_RDLCK && judge_boot(&check->nlm->recovery) == BOOT_SAME)
        take_step(check, CONFIRM);
    else
        end_check(check, false);
}

/*
 * If a stranger meets a lock there and its holder meets none, that lock is the holder's. Servers do
 * not say whose it is, and a rival may let go between the two. So they ask by turns, several times.
 */
static void check_answered(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct nlm_check *check = container_of(call, struct nlm_check, call);
    const struct nlm_recovery *recovery = &check->nlm->recovery;
    uint32_t status = nlm_read(is_test(check) ? NLM4_TEST : NLM4_LOCK, error, results).status;

    if (check->nlm->closing) {
        free(check);
    } else if (recovery->breaks != recovery->breaks_at_ping) {
        /* Its answers may come from two lives of the server. The next round starts afresh. */
        end_check(check, !check->seemed_free);
    } else if (is_test(check) && status == NLM4_DENIED_GRACE_PERIOD && !check->seemed_free) {
        take_step(check, RECLAIM);
    } else if (check->step == RECLAIM && status == NLM4_DENIED_GRACE_PERIOD && !check->was_late) {
        /* The period has just ended, and the server may have kept the lock all along. */
        check->was_late = true;
        take_step(check, ANYBODY_THERE);
    } else if (is_test(check) && judge_boot(recovery) == BOOT_NEW) {
        end_check(check, false);
    } else if (check->step == ANYBODY_THERE && status == NLM4_DENIED) {
        take_step(check, ++check->sightings < SIGHTINGS ? ANYBODY_ELSE : CONFIRM);
    } else if (check->step == ANYBODY_ELSE && status == NLM4_GRANTED) {
        take_step(check, ANYBODY_THERE);
    } else if (check->step == ANYBODY_THERE || check->step == ANYBODY_ELSE) {
        check->seemed_free = status == NLM4_GRANTED;
        doubt(check);
    } else if (check->step == CONFIRM && status == NLM4_GRANTED && check->seemed_free) {
        take_step(check, VISIBLE);
    } else {
        end_check(check, status == NLM4_GRANTED);
    }
}

static void check_ranges(struct nlm *nlm)
{
    nlm->recovery.pending = 1;
    list_for_each (holder, &nlm->holders, struct nlm_holder, all_link) {
        for (size_t i = 0; i < holder->ranges.count; i++) {
            struct nlm_check *check = xzalloc(sizeof(*check));

            check->call =
                (struct rpc_call){.send = send_check, .done = check_answered, .hard = true};
            check->nlm = nlm;
            check->holder = holder;
            check->range = holder->ranges.items[i];
            nlm_holder_prepare_call(holder, &check->call);
            holder->checks++;
            nlm->recovery.pending++;
            take_step(check, ANYBODY_THERE);
        }
    }
    end_one(nlm);
}

static void send_boot_query(struct rpc_call *call)
{
    NSM1_STATargs arguments = {(char *)rpc_machine_name()};

    xdr_put_as(rpc_begin(call, NSM1_STAT), NSM1_STATargs, &arguments);
    rpc_send(call);
}

static void boot_query_done(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct nlm *nlm = container_of(call, struct nlm, recovery.boot_query);
    NSM1_STATres result = {0};

    if (error == -ESHUTDOWN)
        return;
    /* Its verdict is on whether it could monitor us. The number is the server's either way. */
    if (!error)
        xdr_get_as(results, NSM1_STATres, &result);
    nlm->recovery.boot_now =
        (struct nlm_boot){!error && !results->broken && result.state != 0, result.state};
    loop_defer(nlm->loop, &nlm->recovery.boot_known);
}

static void stop_boot_query(struct nlm_recovery *recovery)
{
    rpc_client_free(recovery->monitor);
    recovery->monitor = NULL;
    list_remove(&recovery->boot_known.link);
}

static void boot_known(struct loop_task *task)
{
    struct nlm *nlm = container_of(task, struct nlm, recovery.boot_known);

    stop_boot_query(&nlm->recovery);
    if (nlm->recovery.awaits_boot)
        check_ranges(nlm);
    else
        nlm->recovery.boot = nlm->recovery.boot_now;
}

static struct nlm_holder *any_holder(const struct nlm *nlm)
{
    list_for_each (holder, &nlm->holders, struct nlm_holder, all_link)
        if (holder->ranges.count > 0)
            return holder;
    return NULL;
}

static void complain_of_absence(struct nlm *nlm, int error)
{
    uint64_t now = loop_now(nlm->loop), last = nlm->recovery.complained_at;

    if (last && now - last < COMPLAINT_INTERVAL)
        return;
    nlm->recovery.complained_at = now;
    log_warning("cannot reach the lock service (NLM) of server %s: %s; start it there, mount with "
                "vers=4, or with nolock if locks among this machine's processes are enough",
                nlm->config->host, rpc_describe(nlm->client, error));
}

/* Only a call about a file that is still there is told of a grace period, so they take turns. */
static void send_ping(struct rpc_call *call)
{
    struct nlm *nlm = container_of(call, struct nlm, recovery.ping);
    struct nlm_recovery *recovery = &nlm->recovery;
    struct nlm_holder *holder = any_holder(nlm);

    recovery->doubts_at_ping = recovery->doubts;
    recovery->breaks_at_ping = recovery->breaks;
    if (!holder) {
        rpc_begin(call, NLM4_NULL);
        rpc_send(call);
        return;
    }
    list_remove(&holder->all_link);
    list_append(&nlm->holders, &holder->all_link);
    nlm_holder_prepare_call(holder, call);
    nlm_send(call, &(struct nlm_question){.procedure = NLM4_TEST,
                                          .handle = &holder->target->handle,
                                          .svid = nlm_svid(&nlm->owners, holder->index),
                                          .lock = {.type = F_RDLCK}});
    call->credentials = NULL; /* the holder may go first */
}

static void ping_done(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct nlm *nlm = container_of(call, struct nlm, recovery.ping);
    struct nlm_recovery *recovery = &nlm->recovery;
    bool is_first = !recovery->is_reached, was_in_grace = recovery->is_in_grace;

    if (nlm->closing)
        return;
    if (is_first && error) {
        recovery->checking = false;
        complain_of_absence(nlm, error);
        wake_waiters(nlm, -ENOLCK);
        return;
    }
    recovery->is_in_grace = nlm_read(NLM4_TEST, error, results).status == NLM4_DENIED_GRACE_PERIOD;
    if (recovery->is_in_grace && !was_in_grace)
        recovery->breaks_at_ping = ++recovery->breaks;
    recovery->is_reached = true;
    rpc_client_mounted(nlm->client);
    recovery->awaits_boot = false;
    if (is_first || recovery->checked_breaks != recovery->breaks_at_ping) {
        stop_boot_query(recovery);
        recovery->awaits_boot = any_holder(nlm) != NULL;
        recovery->boot_query = (struct rpc_call){.send = send_boot_query, .done = boot_query_done};
        recovery->monitor = rpc_client_new_beside(nlm->client, NSM_PROGRAM, NSM_V1, 0);
        rpc_submit(recovery->monitor, &recovery->boot_query);
    }
    if (!recovery->awaits_boot)
        end_round(nlm);
}

static void start_round(struct loop_task *task)
{
    struct nlm *nlm = container_of(task, struct nlm, recovery.start);

    if (nlm->recovery.checking)
        return;
    nlm->recovery.checking = true;
    rpc_submit(nlm->client, &nlm->recovery.ping);
}

static void heartbeat(struct loop_timer *timer)
{
    struct nlm *nlm = container_of(timer, struct nlm, recovery.heartbeat);

    if (list_is_empty(&nlm->holders))
        return;
    loop_start_timer(nlm->loop, timer, HEARTBEAT_INTERVAL);
    loop_defer(nlm->loop, &nlm->recovery.start);
}

static void nfs_connected(void *owner, bool after_loss)
{
    struct nlm *nlm = owner;

    (void)after_loss;
    /* A lock that is asked for from now on goes to the server that this connection has reached. */
    if (!list_is_empty(&nlm->holders))
        nlm->recovery.doubts++;
}

static void disconnected(void *owner)
{
    struct nlm *nlm = owner;

    nlm->recovery.breaks++;
    /* If the server has restarted, its grace period is running out. */
    if (any_holder(nlm))
        loop_defer(nlm->loop, &nlm->recovery.start);
}

void nlm_recovery_init(struct nlm *nlm, struct rpc_client *nfs)
{
    struct nlm_recovery *recovery = &nlm->recovery;

    recovery->ping = (struct rpc_call){.send = send_ping, .done = ping_done, .hard = true};
    recovery->start.run = start_round;
    recovery->boot_known.run = boot_known;
    recovery->heartbeat.expired = heartbeat;
    list_init(&recovery->waiters);
    rpc_client_set_hooks(nfs, &(struct rpc_hooks){.connected = nfs_connected, .owner = nlm});
    rpc_client_set_hooks(nlm->client,
                         &(struct rpc_hooks){.disconnected = disconnected, .owner = nlm});
}

void nlm_recovery_stop(struct nlm *nlm)
{
    stop_boot_query(&nlm->recovery);
    wake_waiters(nlm, -ESHUTDOWN);
    list_remove(&nlm->recovery.start.link);
    loop_stop_timer(nlm->loop, &nlm->recovery.heartbeat);
}
