/*
 * Simulated time, and code that blocks in it. A fiber is a stack that the loop resumes. Code
 * outside any fiber may block too, and then runs the loop itself. Nothing here is left to chance.
 */
#pragma once

#include "briskfs/loop.h"

/* Nothing in a test takes this long, so whatever still waits is stuck. */
#define PATIENCE (3600 * SECOND)

extern struct loop *test_loop;
extern bool tracing;
/* If set, runs after each turn of the loop. */
extern void (*after_step)(void);

/* Set once, and awaited by one. Starts out zeroed. */
struct event {
    bool happened;
    struct fiber *waiter;
};

/* `step` orders things that happen at the same time. */
struct moment {
    uint64_t step, time;
};

void fibers_start(void);
void fibers_stop(void);
void fiber_spawn(void (*body)(void *argument), void *argument);

void event_set(struct event *event);
void event_await(struct event *event);
void pass_time(uint64_t duration);
struct moment moment_now(void);

void print_trace(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define trace(...) (tracing ? print_trace(__VA_ARGS__) : (void)0)

/* Prints which promise or contract was broken, and calls `on_broken` outside any fiber. */
_Noreturn void broken(const char *format, ...) __attribute__((format(printf, 1, 2)));
extern void (*on_broken)(void);
#define require(condition, ...) ((condition) ? (void)0 : broken(__VA_ARGS__))

void seed_random(uint64_t seed);
uint64_t random_below(uint64_t limit);
bool random_percent(unsigned percent);
