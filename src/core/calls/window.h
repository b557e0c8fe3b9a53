/* How many early changes may be in flight. */
#pragma once

#include "calls/call.h"

enum core_room {
    ROOM_NOW,
    ROOM_LATER, /* ask again when `early_waiters` is woken */
    ROOM_NEVER, /* nothing is in flight whose end would make some */
};

void window_init(struct core *core);
/* max_inflight has changed. Calls beyond it run out, and no new ones start until they have. */
void window_fit_limit(struct core *core);
enum core_room window_room(struct core *core);
/* Whether max_inflight leaves room to read one more directory or file ahead. */
bool window_may_read_ahead(const struct core *core);
/* The backend has answered, or the first change has joined an empty log. */
void window_note_progress(struct core *core);
/* An early change has taken this long. */
void window_adapt(struct core *core, uint64_t latency);

/* How long an RMDIR should stay behind the removals in its directory, if they are not answered. */
uint64_t window_rmdir_lag(const struct core *core);
/* An RMDIR has been answered. */
void window_adapt_lag(struct core *core, bool came_too_soon);

/* A removal is done, early or not. */
void window_count_removal(const struct core_call *call);
/* Removals in the last whole second. */
uint64_t window_rate(struct core *core);
