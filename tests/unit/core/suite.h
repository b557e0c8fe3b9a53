/*
 * What the core's cmocka tests share. A test mounts, and is unmounted and checked for litter when
 * it returns. harness/model.h judges all that it does, beyond its own assertions.
 * BRISKFS_TRACE=1 prints every request and RPC, and an argument picks tests by a pattern.
 */
#pragma once

#include "harness/world.h"

#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>

#include <cmocka.h>

struct test {
    const char *name;
    void (*run)(void);
};

// clang-format off
#define TEST(function) {#function, function}
// clang-format on

int run_suite(const struct test *tests, size_t count, int argc, char **argv);

#define assert_ok(call) assert_int_equal(call, 0)
#define assert_fails(call, error) assert_int_equal(-(call), error)
#define assert_at_most(value, limit) assert_in_range(value, 0, limit)

/* Gives the job time to end, if it is going to. */
#define assert_waits(job) (pass_time(20 * ROUND_TRIP), assert_false((job)->ended.happened))

/* The call returns in no time at all, so it has not waited for the server. */
#define assert_early(call)                                                                         \
    do {                                                                                           \
        uint64_t early_began = loop_now(test_loop);                                                \
        assert_ok(call);                                                                           \
        assert_int_equal(loop_now(test_loop) - early_began, 0);                                    \
    } while (0)
#define assert_stored(path, expected)                                                              \
    (assert_non_null(store_resolve(path)),                                                         \
     assert_string_equal(store_resolve(path)->contents, expected))

/* `expected` holds the names, sorted and with spaces between them. */
#define assert_lists(path, expected) assert_string_equal(sorted_listing(path), expected)
#define assert_reads(path, expected) assert_string_equal(contents_of(path), expected)

/* A new process each time, so that it is neither walking a tree nor deleting in bulk. */
struct process *alice(void);
struct process *bob(void);
struct process *root(void);

/* Mounts, with `count` files in the directory "d", which has been still for a while. */
void mount_with_files(const struct personality *personality, const struct core_config *config,
                      unsigned count);
/* Mounts with create=eager, and has Alice make the new tree "t" beside "d", which holds 2 files. */
void mount_with_new_tree(struct personality personality);
struct core_config eager_config(void);
/* How many calls that change something the server has been sent. */
unsigned changes_sent(void);
int set_mode(struct process *process, const char *path, uint32_t mode);
/* Unlinks DIR/fN for each N from `first` up to but not including `end`. */
void unlink_range(struct process *process, const char *dir, unsigned first, unsigned end);
/* Whether the removal returns while the server has not been allowed to answer. */
bool is_early(struct process *process, program *remove, const char *path);
/* Returns once a rule holds such an RPC. */
struct rpc *await_rpc(enum backend_op_kind kind, const char *name);

const char *sorted_listing(const char *path);
const char *contents_of(const char *path);
uint64_t inode_at(const char *path);
const struct core_stats *stats(void);
