#include "briskfs/thread.h"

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

void thread_abandon(pthread_t thread)
{
    any_thread_is_stuck = true;
    pthread_detach(thread);
}
