/* Operations on ranges of an open file that move no data through the daemon. */
#include "internal.h"

#include <unistd.h>

/* A long copy goes in pieces, so that it is paced like writes and can be stopped between them. */
#define COPY_MAX ((size_t)8 * 1024 * 1024)

/* Also after a failure, which may have been partial. Set-id bits may have gone too. */
static int report_change(struct backend_op *op, int error)
{
    read_attr(local_file_of(op)->fd, ATTR_AS_STAT, &op->attr);
    return error;
}

int local_allocate(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    (void)worker;
    (void)target;
    return report_change(op, result_of(fallocate(local_file_of(op)->fd, op->flags,
                                                 (off_t)op->offset, (off_t)op->size)));
}

/* Nothing else uses the descriptor's position. */
int local_seek(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    off_t found = lseek(local_file_of(op)->fd, (off_t)op->offset, op->flags);

    (void)worker;
    (void)target;
    op->found_offset = found;
    return result_of(found);
}

int local_copy(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    const struct local_file *source = (const struct local_file *)op->source_file;
    off_t from = (off_t)op->source_offset, to = (off_t)op->offset;
    ssize_t count = copy_file_range(source->fd, &from, local_file_of(op)->fd, &to,
                                    min_u64(op->size, COPY_MAX), 0);

    (void)worker;
    (void)target;
    op->count = count < 0 ? 0 : count;
    return report_change(op, result_of(count));
}
