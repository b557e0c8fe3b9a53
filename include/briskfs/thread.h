#pragma once

#include <pthread.h>

/* Signals are the loop's, so the thread takes none. Gives 0 or an errno. */
int thread_start(pthread_t *thread, void *(*run)(void *argument), void *argument);
/* Gives up on a thread that is stuck in the kernel. It may wake, so its memory must stay. */
void thread_abandon(pthread_t thread);
