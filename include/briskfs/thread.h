#pragma once

#include <pthread.h>

/* Gives up on a thread that is stuck in the kernel. It may wake, so its memory must stay. */
void thread_abandon(pthread_t thread);
