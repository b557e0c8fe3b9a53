/* What the steps on files share. */
#pragma once

#include "ops/job.h"

/* A call on the request's file, as its opener. */
struct core_call *file_new_call(struct core_job *job, enum backend_op_kind kind);
/*
 * Gives 0 or WAIT. The kernel lets go of a file when a caller is killed, though its truncation,
 * allocation or copy is still in flight, and that must not land on what is written next.
 */
int file_wait_for_range_changes(struct core_job *job, struct core_node *node);

/* The call has written to its file, which now reaches at least to `end`. */
void file_note_write(struct core_call *call, uint64_t end);

/* Open the request's subject, and then truncate it if asked. Each gives 0, WAIT or an error. */
int open_subject(struct core_job *job);
int open_truncate(struct core_job *job);

/* close(2) drops all of an owner's POSIX locks on the file. Gives 0 or WAIT. */
int lock_release_owner(struct core_job *job);
/* Whether its reads are answered from contents that are here, or on their way. */
bool file_has_contents(struct core *core, const struct core_open_file *file);
