/* The daemon's side of briskctl. Everything here runs on the loop's thread. */
#pragma once

#include "briskfs/frontend.h"

struct control;

/* The mount's options, which the daemon keeps. */
struct control_settings {
    char *in_effect;
    /* Takes up all of these options, or none. */
    int (*remount)(struct control_settings *settings, const char *options, bool only_check,
                   struct log_complaint *complaint);
};

/* All that it points to must outlive the control. */
struct control_config {
    const char *source;
    const char *mountpoint; /* canonical; it is looked up in the mount table, and never touched */
    struct control_settings *settings;
};

/* Starts listening for the mount that was just made. NULL, with a complaint, on failure. */
struct control *control_new(struct loop *loop, struct frontend *frontend, struct core *core,
                            struct backend *backend, const struct control_config *config,
                            struct log_complaint *complaint);
/*
 * The mount is gone, and the kernel may give its device number to another. From now on new clients
 * get only a status, and those that wait for the backlog are kept. May be called more than once.
 */
void control_unmounted(struct control *control);
/* Call it just before core_free(): the umount helper takes it as the daemon's end. */
void control_free(struct control *control);
