/* Reads fstab and mount(8)'s arguments. In doubt it finds nothing, which leaves the safe default.
 */
#include "mount_line.h"

#include "briskfs/mount.h"

#include <libmount.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* mount(8)'s short flags that take no value, and so may stand before the o of -o. */
#define PLAIN_FLAGS "acfFilnrsvw"

static int is_our_line(struct libmnt_fs *line, void *context)
{
    const char *const *wanted = context;

    /* These compare the words alone. Resolving a path could hang on another line's server. */
    return mnt_fs_match_fstype(line, "briskfs," MOUNT_TYPE) &&
           mnt_fs_streq_srcpath(line, wanted[0]) && mnt_fs_streq_target(line, wanted[1]);
}

char *mount_line_in_fstab(const char *source, const char *mount_point)
{
    struct libmnt_table *fstab = mnt_new_table();
    struct libmnt_iter *lines = mnt_new_iter(MNT_ITER_FORWARD);
    const char *wanted[] = {source, mount_point};
    struct libmnt_fs *line = NULL;
    char *options = NULL;

    if (fstab && lines && mnt_table_parse_fstab(fstab, NULL) == 0 &&
        mnt_table_find_next_fs(fstab, lines, is_our_line, wanted, &line) == 0)
        options = xstrdup(mnt_fs_get_options(line) ? mnt_fs_get_options(line) : "");
    mnt_free_iter(lines);
    mnt_unref_table(fstab);
    return options;
}

bool mount_line_names(const char *options, const char *word)
{
    return options && mnt_optstr_get_option(options, word, NULL, NULL) == 0;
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

            found = mount_line_names(options, word);
            is_value = !is_value && options && !*options;
        }
    }
    fclose(arguments);
    return found;
}

char *mount_line_dropped_options(const char *fstab_options)
{
    bool suid = mount_line_names(fstab_options, "suid") || parent_names("suid");
    bool dev = mount_line_names(fstab_options, "dev") || parent_names("dev");

    return xasprintf("%s,%s", suid ? "suid" : "", dev ? "dev" : "");
}
