#pragma once

#include <pthread.h>

/* Leaves behind a thread that is stuck in the kernel. It may still wake, so its memory must stay.
 */
void thread_abandon(pthread_t thread);
