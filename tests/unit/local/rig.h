/* The local backend on a scratch directory, driven one operation at a time. */
#pragma once

#include "briskfs/local.h"

#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

/* A test runs in the source. Beside that is the directory "outside", which is the mount point. */
struct rig {
    char *top;
    struct loop *loop;
    struct backend *backend;
    struct backend_credentials *caller;
    struct list results;
};

int rig_setup(void **state);
int rig_teardown(void **state);
void rig_reopen(struct rig *rig);

/* The result lasts until the end of the test. */
struct backend_op *start(struct rig *rig, struct backend_op op);
bool is_done(const struct backend_op *op);
struct backend_op *perform(struct rig *rig, struct backend_op op);
/* Looks up each name of a path in turn, and keeps the path as the hint. */
struct backend_object find(struct rig *rig, const char *path);
struct backend_file *open_file(struct rig *rig, const char *path, int flags);
void make_file(const char *path, mode_t mode);
/* Skips the test unless it runs as root. */
void act_as(struct rig *rig, uid_t uid, const gid_t *groups, unsigned group_count);

#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, rig_setup, rig_teardown)
