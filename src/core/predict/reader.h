/* Notices processes that read one small file or link after another, and fetches them early. */
#pragma once

#include "predict/process.h"

/* The process is opening this file to read, in a request that came at `began`. */
void reader_opens(struct core *core, struct core_process *process, struct core_node *node,
                  uint64_t began);
/*
 * The process wants the contents of this file or link. Call it before they are fetched or used, and
 * once for each open of a file.
 */
void reader_reads(struct core *core, struct core_process *process, struct core_node *node);
