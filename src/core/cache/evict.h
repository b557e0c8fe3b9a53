/* Keeps the cache within cache_size, a directory at a time, least recently used first. */
#pragma once

#include "cache/budget.h"

void evictor_init(struct core *core);
