/* Reads options by the table, and then works out what they mean together. */
#include "options.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

#define DEFAULT_FLAGS (MS_NOSUID | MS_NODEV)
#define FLAVOURS_BUILT (HAVE_KERBEROS ? FLAVOUR_BIT(FLAVOUR_COUNT) - 1 : FLAVOUR_BIT(FLAVOUR_SYS))
#define TRANSFER_SIZE_MAX ((size_t)1 << 20)
/* Room for 100 bytes of an option and the longest remedy. */
#define FAULT_SIZE_MAX 320

/* Everything that is wrong with a line is told at once, so that one edit can mend it. */
struct faults {
    struct log_complaint *complaint;
    unsigned untold;
};

__attribute__((format(printf, 2, 3))) static void refuse(struct faults *faults, const char *format,
                                                         ...)
{
    char *all = faults->complaint->text, fault[FAULT_SIZE_MAX];
    size_t used = strlen(all);
    size_t room = sizeof(faults->complaint->text) - used;
    va_list arguments;

    /* The spare half is for the words between faults, and for the count of those left out. */
    if (room < 2 * sizeof(fault)) {
        faults->untold++;
        return;
    }
    va_start(arguments, format);
    vsnprintf(fault, sizeof(fault), format, arguments);
    va_end(arguments);
    snprintf(all + used, room, "%s%s", used ? ". Also, " : "", fault);
}

static int conclude(const struct faults *faults)
{
    if (faults->untold) {
        AUTO_FREE char *told = xstrdup(faults->complaint->text);

        complain(faults->complaint, 0, "%s. And %u more", told, faults->untold);
    }
    return faults->complaint->text[0] ? -EINVAL : 0;
}

static void set(struct cli_settings *settings, enum cli_setting setting, uint64_t value)
{
    settings->given[setting] = true;
    settings->values[setting] = value;
}

static uint64_t get(const struct cli_settings *settings, enum cli_setting setting,
                    uint64_t fallback)
{
    return settings->given[setting] ? settings->values[setting] : fallback;
}

static bool is_spelling_of(const struct cli_option_row *row, const char *option)
{
    for (const char *word = row->spellings; *word; word += strspn(word, " ")) {
        size_t length = strcspn(word, " ");

        if (strncmp(option, word, length) == 0 &&
            (!option[length] || strchr("=-", word[length - 1])))
            return true;
        word += length;
    }
    return false;
}

const struct cli_option_row *options_find(const char *option)
{
    for (size_t i = 0; i < option_row_count; i++)
        if (is_spelling_of(&option_rows[i], option))
            return &option_rows[i];
    return NULL;
}

/* Cuts off the next option. Commas within double quotes belong to it, as in an SELinux context. */
static char *next_option(char **list)
{
    char *option = *list + strspn(*list, ","), *end = option;

    for (bool quoted = false; *end && (quoted || *end != ','); end++)
        quoted ^= *end == '"';
    *list = *end ? end + 1 : end;
    *end = '\0';
    return *option ? option : NULL;
}

static bool has_open_quote(const char *text)
{
    bool quoted = false;

    for (; *text; text++)
        quoted ^= *text == '"';
    return quoted;
}

static bool parse_number(const struct cli_option_row *row, const char *option, uint64_t *number,
                         struct faults *faults)
{
    static const char units[] = "KkMmGgTt";
    const char *text = strchr(option, '=') + 1;
    const char *rest = text + strspn(text, "0123456789");
    const char *unit = row->effect == EFFECT_SIZE && *rest ? strchr(units, *rest) : NULL;
    unsigned shift = unit ? 10 * ((unit - units) / 2 + 1) : 0;
    uint64_t count = strtoull(text, NULL, 10);

    *number = count << shift;
    if (rest > text && !rest[unit ? 1 : 0] && count <= row->most >> shift && *number >= row->value)
        return true;
    if (row->effect == EFFECT_SIZE)
        refuse(faults,
               "bad option '%.100s': give a size from %" PRIu64 "K to %" PRIu64 "T, such as 512M",
               option, row->value >> 10, row->most >> 40);
    else
        refuse(faults, "bad option '%.100s': give a whole number from %" PRIu64 " to %" PRIu64,
               option, row->value, row->most);
    return false;
}

/* As with mount.nfs, a list's order does not count: the server's does. */
static unsigned parse_flavours(const char *option)
{
    AUTO_FREE char *list = xasprintf(":%s:", strchr(option, '=') + 1);
    unsigned flavours = 0;

    for (enum nfs_flavour flavour = 0; flavour < FLAVOUR_COUNT; flavour++) {
        AUTO_FREE char *name = xasprintf(":%s:", nfs_flavour_name(flavour));

        if (strstr(list, name))
            flavours |= FLAVOUR_BIT(flavour);
    }
    return flavours & FLAVOURS_BUILT;
}

static void add_label(struct cli_options *options, const char *option, struct faults *faults)
{
    size_t used = strlen(options->labels), room = sizeof(options->labels) - used;

    if ((size_t)snprintf(options->labels + used, room, ",%s", option) < room)
        return;
    options->labels[used] = '\0';
    refuse(faults, "the SELinux options exceed %zu bytes; shorten them",
           sizeof(options->labels) - 1);
}

static void apply(const struct cli_option_row *row, const char *option,
                  struct cli_settings *settings, struct cli_options *options, struct faults *faults)
{
    uint64_t number = 0;

    if (row->verdict == VERDICT_REFUSED || row->is_not_built ||
        (row->effect == EFFECT_FLAVOURS && !parse_flavours(option))) {
        refuse(faults, "option '%.100s' is not supported: %s", option, row->remedy);
        return;
    }

    switch (row->effect) {
    case EFFECT_CONSTANT:
        set(settings, row->setting, row->value);
        break;
    case EFFECT_NUMBER:
    case EFFECT_SIZE:
        if (parse_number(row, option, &number, faults))
            set(settings, row->setting, number);
        break;
    case EFFECT_ALL_TIMES:
        if (parse_number(row, option, &number, faults))
            for (enum cli_setting time = SETTING_ACREGMIN; time <= SETTING_ACDIRMAX; time++)
                set(settings, time, number);
        break;
    case EFFECT_MOUNT_FLAG:
        options->mount_flags = (options->mount_flags & ~row->most) | row->value;
        break;
    case EFFECT_FLAVOURS:
        set(settings, row->setting, parse_flavours(option));
        break;
    case EFFECT_LABEL:
        add_label(options, option, faults);
        break;
    default:
        break;
    }
}

static void refuse_unknown(const char *option, struct faults *faults)
{
    int name_length = (int)strcspn(option, "=");
    AUTO_FREE char *name = xasprintf("%.*s", name_length, option);
    AUTO_FREE char *with_value = xasprintf("%s=", name);

    if (options_find(with_value))
        refuse(faults, "option '%.100s' needs a value; see briskfs(8)", name);
    else if (options_find(name))
        refuse(faults, "option '%.100s' takes no such value; write '%.100s'", option, name);
    else
        refuse(faults, "unknown option '%.100s'; see briskfs(8), or add 'sloppy' to ignore it",
               option);
}

static void read_options(const char *text, struct cli_settings *settings,
                         struct cli_options *options, struct faults *faults)
{
    AUTO_FREE char *first_pass = xstrdup(text), *second_pass = xstrdup(text);
    const char *option;

    for (char *list = first_pass; (option = next_option(&list));) {
        const struct cli_option_row *row = options_find(option);

        if (row)
            apply(row, option, settings, options, faults);
    }
    /* `sloppy` counts wherever it stands. */
    if (get(settings, SETTING_SLOPPY, false))
        return;
    for (char *list = second_pass; (option = next_option(&list));)
        if (!options_find(option))
            refuse_unknown(option, faults);
}

static uint64_t cache_time(const struct cli_settings *settings, enum cli_setting setting,
                           uint64_t fallback)
{
    if (get(settings, SETTING_NOAC, false))
        return 0;
    return settings->given[setting] ? settings->values[setting] * SECOND : fallback;
}

static struct core_config configure_core(const struct cli_settings *settings,
                                         const struct cli_source *source, unsigned long mount_flags)
{
    struct core_config core = core_default_config();

    core.acregmax = cache_time(settings, SETTING_ACREGMAX, core.acregmax);
    core.acdirmax = cache_time(settings, SETTING_ACDIRMAX, core.acdirmax);
    core.acregmin = min_u64(cache_time(settings, SETTING_ACREGMIN, core.acregmin), core.acregmax);
    core.acdirmin = min_u64(cache_time(settings, SETTING_ACDIRMIN, core.acdirmin), core.acdirmax);
    core.lookup_cache = get(settings, SETTING_LOOKUP_CACHE, core.lookup_cache);
    core.close_to_open = !get(settings, SETTING_NOCTO, false);
    core.debug = get(settings, SETTING_DEBUG, false);
    core.read_only = mount_flags & MS_RDONLY;
    core.cache_size = get(settings, SETTING_CACHE_SIZE, core.cache_size);
    core.max_inflight = get(settings, SETTING_MAX_INFLIGHT, core.max_inflight);

    /* What is read ahead is of no use unless it may be kept. */
    bool uncached = !core.acregmax || !core.acdirmax;
    core.prefetch = get(settings, SETTING_PREFETCH, !uncached);

    /* Whoever turns caching off, or asks for synchronous changes, wants no early answers. */
    bool strict = uncached || (mount_flags & (MS_SYNCHRONOUS | MS_DIRSYNC));
    core.deletes = get(settings, SETTING_DELETE, strict ? DELETE_SYNC : core.deletes);

    /*
     * Here they overrule even what is asked for: a new tree could keep none of their promises. A
     * local source has no write buffer to send one through.
     */
    if (!strict && !get(settings, SETTING_WAIT_FOR_WRITES, false) && source->host)
        core.creates = get(settings, SETTING_CREATE, core.creates);
    return core;
}

static void choose_permissions(const struct cli_settings *settings, const struct cli_source *source,
                               struct cli_options *options, struct faults *faults)
{
    enum cli_permissions asked = get(settings, SETTING_PERMISSIONS, PERMISSIONS_AUTO);
    bool devices = !(options->mount_flags & MS_NODEV);
    bool mode_bits = get(settings, SETTING_DEFAULT_PERMISSIONS, false);

    /* The kernel opens a device without asking the daemon. */
    if (asked == PERMISSIONS_SERVER && devices)
        refuse(faults, "option 'dev' with permissions=server would let anybody open a device; "
                       "drop it, or use permissions=kernel");
    if (asked == PERMISSIONS_SERVER && mode_bits)
        refuse(faults, "option 'default_permissions' contradicts permissions=server; "
                       "drop it, or use permissions=kernel");
    /* Only root's daemon can act as its callers, so nobody would judge the others. */
    if (asked == PERMISSIONS_SERVER && !source->host && geteuid() != 0 &&
        get(settings, SETTING_ALLOW_OTHER, false))
        refuse(faults, "option 'allow_other' with permissions=server would give everybody your "
                       "rights in a local source; drop it, or use permissions=kernel");
    options->permissions = asked == PERMISSIONS_AUTO && (devices || mode_bits || !source->host)
                               ? PERMISSIONS_KERNEL
                               : asked;
}

/* As nfs(5) rounds it. */
static size_t transfer_size(uint64_t asked)
{
    if (asked == 0)
        return 0;
    return asked < 1024 ? 4096 : min_u64(asked, TRANSFER_SIZE_MAX) / 1024 * 1024;
}

static void choose_version(const struct cli_settings *settings, struct nfs_config *nfs,
                           struct faults *faults)
{
    enum cli_version version = get(settings, SETTING_VERSION, VERSION_4);
    bool has_minor = settings->given[SETTING_MINOR_VERSION];
    int minor = (int)settings->values[SETTING_MINOR_VERSION];
    int named_minor = version >= VERSION_4_0 ? (int)(version - VERSION_4_0) : 0;

    if (has_minor && version != VERSION_4 && minor != named_minor)
        refuse(faults, "minorversion=%d contradicts vers; drop one of them", minor);
    if (has_minor || settings->given[SETTING_VERSION])
        nfs->version = version == VERSION_3 ? 3 : 4;
    if (version >= VERSION_4_0)
        nfs->minor_version = named_minor;
    else
        nfs->minor_version = has_minor && version == VERSION_4 ? minor : -1;
}

static void configure_nfs(const struct cli_settings *settings, const struct cli_source *source,
                          struct cli_options *options, struct faults *faults)
{
    int soft_error = (int)get(settings, SETTING_SOFT_ERROR, 0);

    options->nfs = (struct nfs_config){
        .host = source->host,
        .export_path = source->path,
        .family = (int)get(settings, SETTING_FAMILY, 0),
        .port = get(settings, SETTING_PORT, source->port),
        .mount_port = get(settings, SETTING_MOUNT_PORT, 0),
        .source_port = get(settings, SETTING_SOURCE_PORT, PORT_RESERVED_IF_ALLOWED),
        .flavours = get(settings, SETTING_FLAVOURS, FLAVOURS_BUILT),
        .xprtsec = get(settings, SETTING_XPRTSEC, XPRTSEC_NONE),
        .soft = soft_error != 0,
        .soft_error = soft_error ? -soft_error : -EIO,
        .timeout = get(settings, SETTING_TIMEO, 600) * DECISECOND,
        .retransmissions = get(settings, SETTING_RETRANS, 2),
        .rsize = transfer_size(get(settings, SETTING_RSIZE, 0)),
        .wsize = transfer_size(get(settings, SETTING_WSIZE, 0)),
        .nconnect = get(settings, SETTING_NCONNECT, 1),
        .single_connection = get(settings, SETTING_SINGLE_CONNECTION, false),
        .no_rdirplus = get(settings, SETTING_NO_RDIRPLUS, false),
        .no_acl = get(settings, SETTING_ACL, ACL_UNSAID) == ACL_OFF,
        .no_read_ahead = !options->core.prefetch,
        .no_close_to_open = get(settings, SETTING_NOCTO, false),
        .sync_writes = (options->mount_flags & MS_SYNCHRONOUS) ||
                       get(settings, SETTING_NOAC, false) ||
                       get(settings, SETTING_WAIT_FOR_WRITES, false),
    };
    if (source->port && options->nfs.port != source->port)
        refuse(faults, "port=%u contradicts the source's port; drop one of them",
               options->nfs.port);
    if (options->nfs.single_connection && options->nfs.nconnect > 1)
        refuse(faults, "nconnect=%u contradicts single_connection; drop one of them",
               options->nfs.nconnect);
    /* Ignoring these would promise a protection that is not there. */
    if (!source->host && !(options->nfs.flavours & FLAVOUR_BIT(FLAVOUR_SYS)))
        refuse(faults, "option 'sec' cannot secure a local source; drop it");
    if (!source->host && options->nfs.xprtsec != XPRTSEC_NONE)
        refuse(faults, "option 'xprtsec' cannot secure a local source; drop it");
    choose_version(settings, &options->nfs, faults);
}

/* Fills in all but the flags and the labels. */
static void work_out(struct cli_options *options, const struct cli_source *source,
                     struct faults *faults)
{
    const struct cli_settings *settings = &options->asked;

    choose_permissions(settings, source, options, faults);

    uint64_t local_locks = get(settings, SETTING_NOLOCK, false)
                               ? LOCAL_POSIX_LOCKS | LOCAL_FLOCKS
                               : get(settings, SETTING_LOCAL_LOCKS, 0);
    bool xattr = get(settings, SETTING_XATTR, get(settings, SETTING_ACL, ACL_UNSAID) == ACL_ON);
    options->frontend = (struct frontend_config){
        .xattr = xattr,
        .posix_acls = !source->host && xattr,
        .local_posix_locks = local_locks & LOCAL_POSIX_LOCKS,
        .local_flocks = local_locks & LOCAL_FLOCKS,
        .passthrough = !source->host && get(settings, SETTING_PASSTHROUGH, true),
        .debug = get(settings, SETTING_DEBUG, false),
    };

    options->core = configure_core(settings, source, options->mount_flags);
    options->allow_other = get(settings, SETTING_ALLOW_OTHER, false);
    options->background = get(settings, SETTING_BACKGROUND, false);
    options->netdev = get(settings, SETTING_NETDEV, false);
    options->shutdown_timeout = get(settings, SETTING_SHUTDOWN_TIMEOUT, 60) * SECOND;
    if (settings->given[SETTING_RETRY])
        options->retry = settings->values[SETTING_RETRY] * 60 * SECOND;
    configure_nfs(settings, source, options, faults);
}

static int read_line(const char *text, struct cli_options *options, struct faults *faults)
{
    *options = (struct cli_options){.mount_flags = DEFAULT_FLAGS, .retry = RETRY_UNSET};
    faults->complaint->text[0] = '\0';
    if (has_open_quote(text))
        return complain(faults->complaint, -EINVAL, "the options have an unclosed quote; close it");
    read_options(text, &options->asked, options, faults);
    return 0;
}

int options_parse(const char *text, const struct cli_source *source, struct cli_options *options,
                  struct log_complaint *complaint)
{
    struct faults faults = {.complaint = complaint};
    int error = read_line(text, options, &faults);

    if (error)
        return error;
    if (options->asked.given[SETTING_REMOUNT])
        refuse(&faults, "option 'remount' is for mount(8); run 'mount -o remount,OPTION DIR'");
    work_out(options, source, &faults);
    return conclude(&faults);
}

void options_read(const char *text, struct cli_options *options)
{
    struct log_complaint ignored;

    read_line(text, options, &(struct faults){.complaint = &ignored});
}

/* The second kind matters only while mounting, and comes along with the rest of an fstab line. */
static const bool may_change[SETTING_COUNT] = {
    [SETTING_DELETE] = true,     [SETTING_CREATE] = true,       [SETTING_PREFETCH] = true,
    [SETTING_CACHE_SIZE] = true, [SETTING_MAX_INFLIGHT] = true, [SETTING_SHUTDOWN_TIMEOUT] = true,

    [SETTING_RETRY] = true,      [SETTING_BACKGROUND] = true,   [SETTING_SLOPPY] = true,
    [SETTING_NETDEV] = true,     [SETTING_REMOUNT] = true,
};

static bool holds_already(enum cli_setting setting, uint64_t value,
                          const struct cli_settings *asked, const struct cli_settings *in_effect)
{
    if (setting == SETTING_PERMISSIONS && value == PERMISSIONS_AUTO)
        return true;
    if (setting == SETTING_VERSION && value == VERSION_4)
        return in_effect->values[setting] != VERSION_3;
    if (setting == SETTING_MINOR_VERSION)
        return in_effect->values[SETTING_VERSION] == VERSION_4_0 + value;
    /* What a mount says of itself leaves out the settings that are 0. */
    return (asked->given[setting] && asked->values[setting] == value) ||
           get(in_effect, setting, asked->values[setting]) == value;
}

/* An option that a later one overrides asks for nothing. */
static bool changes_fixed_setting(const char *option, const struct cli_options *line,
                                  const struct cli_options *old,
                                  const struct cli_options *in_effect)
{
    struct cli_options one;

    options_read(option, &one);
    for (enum cli_setting setting = 0; setting < SETTING_COUNT; setting++) {
        uint64_t value = one.asked.values[setting];

        if (one.asked.given[setting] && !may_change[setting] &&
            value == line->asked.values[setting] &&
            !holds_already(setting, value, &old->asked, &in_effect->asked))
            return true;
    }
    /* The kernel would ignore it. */
    return one.mount_flags & ~old->mount_flags & MS_DIRSYNC;
}

int options_remount(const char *text, const char *in_effect, const struct cli_source *source,
                    struct cli_options *options, struct log_complaint *complaint)
{
    struct faults faults = {.complaint = complaint};
    AUTO_FREE char *words = xstrdup(text);
    struct cli_options line, present;
    const char *option;
    int error = read_line(text, &line, &faults);

    if (error)
        return error;
    options_read(in_effect, &present);
    for (char *list = words; (option = next_option(&list));)
        if (changes_fixed_setting(option, &line, options, &present))
            refuse(&faults, "option '%.100s' cannot change on a remount; unmount and mount again",
                   option);
    for (enum cli_setting setting = 0; setting < SETTING_COUNT; setting++)
        if (may_change[setting] && line.asked.given[setting])
            set(&options->asked, setting, line.asked.values[setting]);
    set(&options->asked, SETTING_PERMISSIONS, present.asked.values[SETTING_PERMISSIONS]);
    options->mount_flags = line.mount_flags | (options->mount_flags & MS_DIRSYNC);
    work_out(options, source, &faults);
    return conclude(&faults);
}
