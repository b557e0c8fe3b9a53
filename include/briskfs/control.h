/* The daemon's side of briskctl. Everything here runs on the loop's thread. */
#pragma once

#include "briskfs/core.h"
#include "briskfs/log.h"

struct control;

/*
 * Starts listening for the fuse.briskfs mount just made on `mountpoint`, a canonical path, which
 * is looked up in the mount table and never touched. NULL, with a complaint, on failure.
 */
struct control *control_new(struct loop *loop, struct core *core, struct backend *backend,
                            const char *mountpoint, struct log_complaint *complaint);
/*
 * The mount is gone, and the kernel may give its device number to another. Takes no new clients,
 * and keeps those that wait for the backlog. May be called more than once.
 */
void control_unmounted(struct control *control);
/* Call it just before core_free(): the umount helper takes it as the daemon's end. */
void control_free(struct control *control);
