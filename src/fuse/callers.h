/* What /proc tells about the thread behind a request, while that thread waits for its answer. */
#pragma once

#include "briskfs/core.h"

struct frontend_callers;

/* Who sent a request, as far as the kernel says. */
struct frontend_sender {
    uid_t uid;
    gid_t gid;
    pid_t thread; /* 0 outside this PID namespace */
};

enum frontend_fate {
    FATE_LIVES,
    FATE_KILLED,
    FATE_UNKNOWN
};

/* `proc_fd` is borrowed, and may be -1. */
struct frontend_callers *callers_new(int proc_fd, bool server_permissions);
void callers_free(struct frontend_callers *callers);

/* Does not read the start time, which would wait for a process that closes its files in an exec. */
void callers_identify(struct frontend_callers *callers, const struct frontend_sender *sender,
                      struct core_caller *caller);
/* For a lookup or a removal in `dir`: true if a removal there has just identified the sender. */
bool callers_recall(struct frontend_callers *callers, const struct frontend_sender *sender,
                    uint64_t dir, uint64_t now, struct core_caller *caller);
/* For a removal in `dir`. Reads the start time too. */
void callers_identify_remover(struct frontend_callers *callers,
                              const struct frontend_sender *sender, uint64_t dir, uint64_t now,
                              struct core_caller *caller);
/* The thread may try again with other groups. */
void callers_removal_failed(struct frontend_callers *callers, pid_t thread);
enum frontend_fate callers_fate(struct frontend_callers *callers, pid_t thread);
/* For a thread that waits for a byte range: false if it is unnamed, or seen in F_OFD_SETLKW. */
bool callers_waits_as_process(struct frontend_callers *callers, pid_t thread);
/* For a sender that waits for an open. */
enum core_open_way callers_way_of_open(struct frontend_callers *callers,
                                       const struct frontend_sender *sender);
