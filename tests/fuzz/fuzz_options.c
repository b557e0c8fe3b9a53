/* Any list of options is either understood or refused with a reason, for both kinds of source. */
#include "fuzz.h"
#include "options.h"

#include <string.h>
#include <sys/mount.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct cli_source sources[] = {{.path = "/srv"},
                                                {.host = "server", .path = "/export"}};
    char *text = strndup((const char *)data, size);

    for (size_t i = 0; i < ARRAY_SIZE(sources); i++) {
        struct log_complaint complaint = {""};
        struct cli_options options;

        if (options_parse(text, &sources[i], &options, &complaint) != 0)
            require(complaint.text[0]);
        else
            require(memchr(options.labels, '\0', sizeof(options.labels)));

        require(options_parse("", &sources[i], &options, &complaint) == 0);
        if (options_remount(text, "vers=4.1,permissions=server", &sources[i], &options, &complaint))
            require(complaint.text[0]);
        else
            require(options.mount_flags & MS_NODEV);
    }
    free(text);
    return 0;
}
