/*
 * Random operations by several openers against a plain array of bytes, while the remote runs and
 * answers calls in any order, cuts them short, restarts, and lets the ticket expire. BRISKFS_SEED
 * replays one seed.
 */
#include "rig.h"

#include <stdio.h>

#define SEEDS 150
#define STEPS 150
#define OPENERS 3

struct run {
    struct rig *rig;
    unsigned seed;
    size_t span;
    struct image model;
    struct user_file files[OPENERS];
    uint64_t read_positions[OPENERS];
};

static unsigned failing_seed;

static size_t below(struct run *run, size_t limit)
{
    return (size_t)rand_r(&run->seed) % limit;
}

static void stir(struct run *run)
{
    struct rig *rig = run->rig;
    size_t skip = below(run, count_calls(rig) + 1);

    if (below(run, 40) == 0)
        restart_server(rig);
    if (below(run, 30) == 0)
        pass_time(rig, below(run, 1500) * MILLISECOND);
    list_for_each (call, &rig->calls, struct remote_call, link) {
        if (skip-- > 0)
            continue;
        if (below(run, 3) == 0)
            run_call(rig, call);
        else
            deliver(rig, call);
        break;
    }
}

static struct backend_op *finish(struct run *run, const struct user_file *file,
                                 struct backend_op op)
{
    struct core_request *request = start(run->rig, file, op);

    while (!request->done) {
        /* Nothing may depend on a timer to go on. */
        assert_int_not_equal(count_calls(run->rig), 0);
        stir(run);
    }
    if (request->op.error != -EKEYEXPIRED || !run->rig->write_error)
        assert_int_equal(request->op.error, op_changes_range(&op) ? run->rig->range_error : 0);
    return &request->op;
}

static void assert_all_durable(struct run *run)
{
    assert_int_equal(run->rig->durable.size, run->model.size);
    assert_true(run->model.size == 0 ||
                memcmp(run->rig->durable.bytes, run->model.bytes, run->model.size) == 0);
}

static size_t random_size(struct run *run)
{
    return 1 + below(run, below(run, 3) == 0 ? run->span / 3 : run->span / 100);
}

static void random_write(struct run *run, const struct user_file *file)
{
    size_t size = random_size(run);
    AUTO_FREE char *bytes = xmalloc(size);
    struct backend_op op = write_op(below(run, run->span), bytes, size);

    if (below(run, 4) == 0 && run->model.size < 2 * run->span)
        op.flags |= O_APPEND;
    if (below(run, 20) == 0)
        op.flags |= O_SYNC;
    fill_pattern(bytes, op.offset, size, run->seed);
    assert_int_equal(finish(run, file, op)->count, size);
    image_write(&run->model, op.flags & O_APPEND ? run->model.size : op.offset, bytes, size);
}

static void random_reads(struct run *run, size_t who)
{
    uint64_t *position = &run->read_positions[who];

    if (below(run, 3) == 0 || *position > run->model.size)
        *position = below(run, run->span);
    for (size_t count = 1 + below(run, 4); count > 0; count--) {
        size_t size = random_size(run);
        struct backend_op *op = finish(run, &run->files[who], read_op(*position, size));
        assert_int_equal(op->count,
                         min_u64(size, run->model.size - min_u64(run->model.size, *position)));
        assert_true(op->count == 0 ||
                    memcmp(op->data, run->model.bytes + *position, op->count) == 0);
        *position += size;
    }
}

static void random_range_change(struct run *run, const struct user_file *file)
{
    struct backend_op op = {
        .kind = OP_ALLOCATE, .offset = below(run, run->span), .size = random_size(run)};

    if (below(run, 2) == 0) {
        op.kind = OP_COPY;
        op.source_file = file->file;
        op.source_offset = below(run, run->span);
    } else if (below(run, 2) == 0) {
        op.flags = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    }
    run->rig->range_error = below(run, 4) == 0 ? -EIO : 0;
    image_change_range(&run->model, finish(run, file, op));
    run->rig->range_error = 0;
    assert_all_durable(run);
}

/* Another client resizes the file, and then this one gets the lock. */
static void hand_over_lock(struct run *run, const struct user_file *file)
{
    struct rig *rig = run->rig;
    size_t size = below(run, run->span);

    finish(run, file, (struct backend_op){.kind = OP_LOCK, .lock.type = F_UNLCK});
    image_resize(&run->model, size);
    image_resize(&rig->cached, size);
    image_resize(&rig->durable, size);
    rig->change++;
    rig->locks_omit_attrs = below(run, 3) > 0;
    finish(run, file, (struct backend_op){.kind = OP_LOCK, .lock.type = F_WRLCK});
}

static void reopen(struct run *run, struct user_file *file)
{
    finish(run, file, (struct backend_op){.kind = OP_CLOSE});
    assert_all_durable(run);
    file->file = NULL;
    file->file = finish(run, file, (struct backend_op){.kind = OP_OPEN, .flags = O_RDWR})->file;
}

/* Whatever fails must have changed nothing, and whatever succeeds must hold. */
static void step_without_ticket(struct run *run, const struct user_file *file)
{
    size_t size = random_size(run), choice = below(run, 4);
    uint64_t offset = below(run, run->span);
    AUTO_FREE char *bytes = xmalloc(size);
    struct backend_op op = write_op(offset, bytes, size);

    if (choice == 0) {
        op.flags = O_RDWR;
        fill_pattern(bytes, offset, size, run->seed);
        if (finish(run, file, op)->error == 0)
            image_write(&run->model, offset, bytes, size);
    } else if (choice == 1) {
        const struct backend_op *read = finish(run, file, read_op(offset, size));
        assert_true(read->count == 0 ||
                    memcmp(read->data, run->model.bytes + offset, read->count) == 0);
    } else if (choice == 2) {
        op = (struct backend_op){.kind = OP_SETATTR, .set = SET_SIZE, .new_attr.size = offset};
        if (finish(run, NULL, op)->error == 0)
            image_resize(&run->model, offset);
    } else if (finish(run, file, (struct backend_op){.kind = OP_FSYNC})->error == 0) {
        assert_all_durable(run);
    }
}

static void let_ticket_lapse(struct run *run)
{
    struct rig *rig = run->rig;

    rig->write_error = rig->commit_error = -EKEYEXPIRED;
    for (size_t count = 1 + below(run, 12); count > 0; count--) {
        step_without_ticket(run, &run->files[below(run, OPENERS)]);
        stir(run);
    }
    rig->write_error = rig->commit_error = 0;
}

static void random_step(struct run *run)
{
    size_t who = below(run, OPENERS), choice = below(run, 113);
    struct user_file *file = &run->files[who];

    if (choice < 50) {
        random_write(run, below(run, 4) == 0 ? file : &run->files[0]);
    } else if (choice < 75) {
        random_reads(run, who);
    } else if (choice < 82) {
        assert_int_equal(finish(run, NULL, (struct backend_op){.kind = OP_GETATTR})->attr.size,
                         run->model.size);
    } else if (choice < 89) {
        /* Left to be answered at any later time. */
        start(run->rig, NULL, (struct backend_op){.kind = choice % 2 ? OP_LIST : OP_LOOKUP});
    } else if (choice < 93) {
        struct backend_op op = {.kind = OP_SETATTR, .set = SET_SIZE};
        op.new_attr.size = below(run, run->span);
        finish(run, NULL, op);
        image_resize(&run->model, op.new_attr.size);
    } else if (choice < 97) {
        finish(run, file, (struct backend_op){.kind = choice % 2 ? OP_FLUSH : OP_FSYNC});
        assert_all_durable(run);
    } else if (choice < 103) {
        random_range_change(run, file);
    } else if (choice < 107) {
        hand_over_lock(run, file);
    } else if (choice < 110) {
        let_ticket_lapse(run);
    } else {
        reopen(run, file);
    }
    for (size_t count = below(run, 4); count > 0; count--)
        stir(run);
}

static void run_seed(unsigned seed)
{
    struct run run = {.seed = seed};
    void *state;

    failing_seed = seed;
    rig_setup(&state);
    run.rig = state;
    run.span = below(&run, 3) == 0 ? 2000 : 700 * KIB;
    run.rig->remote.max_read = run.rig->remote.max_write = below(&run, 2) ? MIB : run.span / 20;
    run.rig->transfer_max = below(&run, 3) == 0 ? run.span / 30 : 0;
    run.rig->omits_attrs = below(&run, 3) == 0;
    rig_configure(run.rig, (struct buffer_config){0});
    for (uid_t uid = 0; uid < OPENERS; uid++)
        run.files[uid] = open_as(run.rig, uid, O_RDWR);
    for (int step = 0; step < STEPS; step++)
        random_step(&run);

    /* Left alone, everything becomes stable. */
    for (int round = 0; round < 2; round++) {
        pass_time(run.rig, SECOND);
        serve_all(run.rig);
    }
    assert_all_durable(&run);
    free(run.model.bytes);
    rig_teardown(&state);
}

static void agrees_with_a_plain_file(void **state)
{
    const char *only = getenv("BRISKFS_SEED");

    (void)state;
    if (only)
        run_seed(strtoul(only, NULL, 10));
    for (unsigned seed = 1; !only && seed <= SEEDS; seed++)
        run_seed(seed);
}

int run_random_tests(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(agrees_with_a_plain_file)};
    int failures = cmocka_run_group_tests_name("random", tests, NULL, NULL);

    if (failures)
        fprintf(stderr, "replay with BRISKFS_SEED=%u\n", failing_seed);
    return failures;
}
