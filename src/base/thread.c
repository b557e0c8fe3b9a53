#include "briskfs/thread.h"

#include <signal.h>
#include <stdbool.h>

static bool any_thread_is_stuck;

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>

/* The leak check at exit first stops every thread, and would wait for ever for a stuck one. */
int __lsan_is_turned_off(void)
{
    return any_thread_is_stuck;
}
#endif

int thread_start(pthread_t *thread, void *(*run)(void *argument), void *argument)
{
    sigset_t all, before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

void thread_abandon(pthread_t thread)
{
    any_thread_is_stuck = true;
    pthread_detach(thread);
}
