/* Fibers on ucontext. Only the loop resumes one, and a fiber only ever switches back to it. */
#include "fiber.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#define STACK_SIZE (256 * (size_t)1024)

#ifdef __has_feature
#define HAS_FEATURE(feature) __has_feature(feature)
#else
#define HAS_FEATURE(feature) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || HAS_FEATURE(address_sanitizer)
#include <sanitizer/common_interface_defs.h>
#define WITH_ASAN
#elif defined(__SANITIZE_THREAD__) || HAS_FEATURE(thread_sanitizer)
#include <sanitizer/tsan_interface.h>
#define WITH_TSAN
#endif

struct fiber {
    ucontext_t context;
    const void *stack;
    size_t stack_size;
    void *sanitizer_state;
    struct loop_task resume;
    struct list idle_link;
    void (*body)(void *argument);
    void *argument;
};

struct loop *test_loop;
bool tracing;
void (*after_step)(void);
void (*on_broken)(void) = abort;

static struct fiber outside, *current = &outside;
static struct list idle_fibers = {&idle_fibers, &idle_fibers}; /* kept for the next test */
static unsigned busy_fibers;
static bool broke_in_fiber;
static uint64_t steps, started, random_state;

static void arrive(void)
{
#ifdef WITH_ASAN
    bool from_outside = current != &outside;

    __sanitizer_finish_switch_fiber(current->sanitizer_state, from_outside ? &outside.stack : NULL,
                                    from_outside ? &outside.stack_size : NULL);
#endif
}

/* Not swapcontext(), which AddressSanitizer warns of and makes slow. */
static void switch_to(struct fiber *next)
{
    struct fiber *self = current;

    current = next;
    getcontext(&self->context);
    if (*(struct fiber *volatile *)&current == self) {
        arrive();
        return;
    }
#ifdef WITH_ASAN
    __sanitizer_start_switch_fiber(&self->sanitizer_state, current->stack, current->stack_size);
#elif defined(WITH_TSAN)
    self->sanitizer_state = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(current->sanitizer_state, 0);
#endif
    setcontext(&current->context);
}

static void run_bodies(void)
{
    arrive();
    for (;;) {
        current->body(current->argument);
        busy_fibers--;
        list_append(&idle_fibers, &current->idle_link);
        switch_to(&outside);
    }
}

static void resume(struct loop_task *task)
{
    switch_to(container_of(task, struct fiber, resume));
    if (broke_in_fiber)
        on_broken();
}

static void prepare_stack(struct fiber *fiber)
{
    getcontext(&fiber->context);
    fiber->stack = fiber->context.uc_stack.ss_sp = xmalloc(STACK_SIZE);
    fiber->stack_size = fiber->context.uc_stack.ss_size = STACK_SIZE;
    makecontext(&fiber->context, run_bodies, 0);
#ifdef WITH_TSAN
    fiber->sanitizer_state = __tsan_create_fiber(0);
#endif
}

void fiber_spawn(void (*body)(void *argument), void *argument)
{
    struct list *link = list_pop(&idle_fibers);
    struct fiber *fiber =
        link ? container_of(link, struct fiber, idle_link) : xzalloc(sizeof(*fiber));

    if (!link)
        prepare_stack(fiber);
    fiber->resume.run = resume;
    fiber->body = body;
    fiber->argument = argument;
    busy_fibers++;
    loop_defer(test_loop, &fiber->resume);
}

void fibers_start(void)
{
    test_loop = loop_new_simulated();
    started = loop_now(test_loop);
    steps = busy_fibers = 0;
    broke_in_fiber = false;
}

void fibers_stop(void)
{
    require(busy_fibers == 0, "%u processes are stuck", busy_fibers);
    loop_free(test_loop);
    test_loop = NULL;
}

void event_set(struct event *event)
{
    event->happened = true;
    if (event->waiter)
        loop_defer(test_loop, &event->waiter->resume);
    event->waiter = NULL;
}

void event_await(struct event *event)
{
    uint64_t deadline = loop_now(test_loop) + PATIENCE;

    if (current != &outside && !event->happened) {
        event->waiter = current;
        switch_to(&outside);
    }
    while (!event->happened) {
        require(loop_now(test_loop) < deadline, "a request is stuck");
        loop_run_once(test_loop, PATIENCE);
        if (after_step)
            after_step();
    }
}

struct alarm {
    struct loop_timer timer;
    struct event rang;
};

static void ring(struct loop_timer *timer)
{
    event_set(&container_of(timer, struct alarm, timer)->rang);
}

void pass_time(uint64_t duration)
{
    struct alarm alarm = {.timer.expired = ring};

    loop_start_timer(test_loop, &alarm.timer, duration);
    event_await(&alarm.rang);
}

struct moment moment_now(void)
{
    return (struct moment){++steps, loop_now(test_loop)};
}

static void print_line(const char *prefix, const char *format, va_list arguments)
    __attribute__((format(printf, 2, 0)));

static void print_line(const char *prefix, const char *format, va_list arguments)
{
    printf("%11.6f %s", (double)(loop_now(test_loop) - started) / SECOND, prefix);
    vprintf(format, arguments);
    putchar('\n');
    fflush(stdout);
}

void print_trace(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    print_line("", format, arguments);
    va_end(arguments);
}

void broken(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    print_line("BROKEN: ", format, arguments);
    va_end(arguments);
    if (current != &outside) {
        broke_in_fiber = true;
        switch_to(&outside);
    }
    on_broken();
    abort();
}

void seed_random(uint64_t seed)
{
    random_state = seed;
}

/* SplitMix64, so that a seed means the same on every C library. */
uint64_t random_below(uint64_t limit)
{
    uint64_t bits = random_state += UINT64_C(0x9e3779b97f4a7c15);

    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return limit ? (bits ^ bits >> 31) % limit : 0;
}

bool random_percent(unsigned percent)
{
    return random_below(100) < percent;
}
