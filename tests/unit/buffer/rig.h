/*
 * The buffer on a simulated loop, over a remote that serves one file. Each call to the remote
 * waits until the test runs it, and then until the test delivers its reply.
 */
#pragma once

#include "briskfs/buffer.h"

#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <cmocka.h>

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)

struct image {
    char *bytes;
    size_t size, capacity;
};

struct remote_call {
    struct list link;
    struct backend_op *op;
    bool has_run;
    uint64_t due; /* on a modelled link */
};

struct rig {
    struct backend remote;
    struct loop *loop;
    struct backend *buffer;
    struct list calls, answered_calls, requests;

    struct image cached, durable; /* what the server shows, and what survives its restart */
    bool keeps_no_data;           /* only sizes, for tests that move a lot */
    uint64_t verifier, change;
    uint32_t mode;
    size_t transfer_max; /* shortens reads and writes, if set */
    int write_error, commit_error, read_error, getattr_error;
    int range_error; /* comes after the change has been made */
    bool omits_attrs, locks_omit_attrs;

    unsigned counts[OP_KIND_COUNT], stable_writes, open_files;
    uint64_t bytes_read, bytes_written;
};

struct core_request {
    struct backend_op op;
    struct list link;
    bool done;
};

struct user_file {
    struct backend_file *file;
    struct backend_credentials *credentials;
};

int rig_setup(void **state);
int rig_teardown(void **state);
/* Replaces the buffer, to take on a new config or the remote's new limits. */
void rig_configure(struct rig *rig, struct buffer_config config);

void image_resize(struct image *image, size_t size);
void image_write(struct image *image, uint64_t offset, const void *source, size_t size);
/* Does what an OP_ALLOCATE or an OP_COPY has done. */
void image_change_range(struct image *image, const struct backend_op *op);
/* Different for every offset and salt. */
void fill_pattern(char *bytes, uint64_t offset, size_t size, unsigned salt);

/* The remote's side. */
struct remote_call *oldest_call(struct rig *rig, enum backend_op_kind kind);
unsigned count_calls(struct rig *rig);
void run_call(struct rig *rig, struct remote_call *call);
void deliver(struct rig *rig, struct remote_call *call);
void serve_all(struct rig *rig);
void restart_server(struct rig *rig);
void write_as_other_client(struct rig *rig, uint64_t offset, const void *source, size_t size);

/* The core's side. A request lives until request_free() or the end of the test. */
struct core_request *start(struct rig *rig, const struct user_file *file, struct backend_op op);
/* Serves calls in order until it is done. */
struct backend_op *await(struct rig *rig, struct core_request *request);
struct backend_op *perform(struct rig *rig, const struct user_file *file, struct backend_op op);
void request_free(struct core_request *request);
struct user_file open_as(struct rig *rig, uid_t uid, int flags);
int close_file(struct rig *rig, struct user_file *file);
struct backend_op write_op(uint64_t offset, const void *source, size_t size);
struct backend_op read_op(uint64_t offset, size_t size);
void pass_time(struct rig *rig, uint64_t duration);

#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, rig_setup, rig_teardown)

int run_write_tests(void);
int run_read_tests(void);
int run_link_tests(void);
int run_random_tests(void);
