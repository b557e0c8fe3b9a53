/*
 * Tells an observer who sends each request. A process is named while it waits for its answer, since
 * many are gone a moment later. These names are only for display, and decide nothing.
 */
#include "internal.h"
#include "proc.h"

#include <stdlib.h>
#include <string.h>

#define KNOWN_THREADS 256
/* An exec changes the name, and an exit frees the id. */
#define NAME_LIFETIME (50 * MILLISECOND)

struct known_thread {
    pid_t id, pid;
    uint64_t expires;
    char name[32];
};

struct frontend_observation {
    frontend_observer *observer;
    void *context;
    struct known_thread threads[KNOWN_THREADS];
};

void frontend_observe(struct frontend *frontend, frontend_observer *observer, void *context)
{
    free(frontend->observation);
    frontend->observation = NULL;
    if (!observer)
        return;
    frontend->observation = xzalloc(sizeof(*frontend->observation));
    frontend->observation->observer = observer;
    frontend->observation->context = context;
}

static void name_thread(int proc_fd, struct known_thread *thread)
{
    char status[512];

    if (thread->id == 0 || !proc_read(proc_fd, status, sizeof(status), "%d/status", thread->id))
        return;
    thread->pid = (pid_t)strtol(proc_field(status, "\nTgid:"), NULL, 10);
    proc_read(proc_fd, thread->name, sizeof(thread->name), "%d/comm", thread->pid);

    char *newline = strrchr(thread->name, '\n');
    if (newline)
        *newline = '\0';
}

void activity_report(const struct frontend_exchange *exchange)
{
    const struct core_request *request = &exchange->request;
    struct frontend *frontend = exchange->frontend;
    struct frontend_observation *observation = frontend->observation;
    struct known_thread *thread = &observation->threads[(unsigned)request->thread % KNOWN_THREADS];
    uint64_t now = loop_now(frontend->loop);
    bool moves_data = request->kind == REQUEST_READ || request->kind == REQUEST_WRITE;

    /* The kernel sends these in its own name, after the close has returned. */
    if (request->kind == REQUEST_RELEASE || request->kind == REQUEST_RELEASEDIR)
        return;
    if (thread->id != request->thread || now >= thread->expires) {
        *thread = (struct known_thread){.id = request->thread, .expires = now + NAME_LIFETIME};
        name_thread(frontend->proc_fd, thread);
    }
    observation->observer(observation->context,
                          &(struct frontend_activity){request->uid, thread->pid, thread->name,
                                                      moves_data ? request->size : 0});
}
