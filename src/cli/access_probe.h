/* Finds out, with calls that change nothing, whether a server goes by more than the mode bits. */
#pragma once

#include "briskfs/backend.h"

enum cli_access_finding {
    ACCESS_STILL_ASKING,
    ACCESS_NOTHING_SHOWN, /* also after errors */
    ACCESS_EXCEEDS_MODES, /* it grants a stranger what the mode bits deny */
};

struct cli_access_probe;

/* For a backend that works on handles alone. The probe goes on as the backend's loop runs. */
struct cli_access_probe *access_probe_start(struct backend *backend);
enum cli_access_finding access_probe_finding(const struct cli_access_probe *probe);
/* At any time. Calls that are in flight stay valid, and none follows them. */
void access_probe_free(struct cli_access_probe *probe);
