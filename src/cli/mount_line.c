/* Reads fstab and mount(8)'s arguments. In doubt it finds nothing, which leaves the safe default.
 */
#include "mount_line.h"

#include "briskfs/mount.h"

#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* mount(8)'s short flags that take no value, and so may stand before the o of -o. */
#define PLAIN_FLAGS "acfFilnrsvw"

/* Not realpath(3), which could hang on another line's server. */
static bool same_path(const char *a, const char *b)
{
    while (*a && *a == *b) {
        a++;
        b++;
    }
    return !a[strspn(a, "/")] && !b[strspn(b, "/")];
}

char *mount_line_in_fstab(const char *source, const char *mount_point)
{
    FILE *fstab = setmntent("/etc/fstab", "re");
    char *options = NULL;

    for (const struct mntent *line; fstab && !options && (line = getmntent(fstab));)
        if ((strcmp(line->mnt_type, "briskfs") == 0 || strcmp(line->mnt_type, MOUNT_TYPE) == 0) &&
            same_path(line->mnt_fsname, source) && same_path(line->mnt_dir, mount_point))
            options = xstrdup(line->mnt_opts);
    if (fstab)
        endmntent(fstab);
    return options;
}

static bool names(const char *options, const char *word)
{
    return options && hasmntopt(&(struct mntent){.mnt_opts = (char *)options}, word);
}

/* The options in this argument; "" if they are in the next one, and NULL if it is no -o. */
static const char *options_in(const char *argument)
{
    if (strncmp(argument, "--options", 9) == 0 && (!argument[9] || argument[9] == '='))
        return argument[9] ? argument + 10 : "";
    if (argument[0] != '-')
        return NULL;
    argument += 1 + strspn(argument + 1, PLAIN_FLAGS);
    return *argument == 'o' ? argument + 1 : NULL;
}

static bool parent_names(const char *word)
{
    AUTO_FREE char *path = xasprintf("/proc/%d/cmdline", getppid());
    AUTO_FREE char *argument = NULL;
    FILE *arguments = fopen(path, "re");
    size_t size = 0;
    bool found = false;

    if (!arguments)
        return false;
    if (getdelim(&argument, &size, '\0', arguments) > 0 &&
        strcmp(basename(argument), "mount") == 0) {
        for (bool is_value = false; !found && getdelim(&argument, &size, '\0', arguments) > 0;) {
            const char *options = is_value ? argument : options_in(argument);

            found = names(options, word);
            is_value = !is_value && options && !*options;
        }
    }
    fclose(arguments);
    return found;
}

char *mount_line_dropped_options(const char *fstab_options)
{
    bool suid = names(fstab_options, "suid") || parent_names("suid");
    bool dev = names(fstab_options, "dev") || parent_names("dev");

    return xasprintf("%s,%s", suid ? "suid" : "", dev ? "dev" : "");
}
