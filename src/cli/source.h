/* Parses SOURCE. A pure function: it looks at neither the network nor the file system. */
#pragma once

#include "briskfs/log.h"

struct cli_source {
    char *host;    /* without brackets; NULL for a local directory */
    char *path;    /* the directory as given, or the export without repeated or trailing slashes */
    uint16_t port; /* from a URL, or 0 */
};

/* On failure there is nothing to free. */
int source_parse(const char *text, struct cli_source *source, struct log_complaint *complaint);
void source_free(struct cli_source *source);
