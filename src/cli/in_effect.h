/* The options that a mount runs with, defaults and the server's limits included. */
#pragma once

#include "options.h"

/* A list that `-o` would take. It leaves out the flags that the mount table shows. */
char *options_in_effect(const struct cli_options *options, struct backend *backend,
                        bool server_permissions);
