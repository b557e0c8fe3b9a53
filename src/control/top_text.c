/* One sample of briskctl top for people: a screen on a terminal, and plain lines elsewhere. */
#include "top.h"

#include "briskfs/log.h"
#include "waiting.h"

#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define CLEAR_SCREEN "\033[H\033[J"
#define TABLES 4
/* Of one mount: its summary, and a blank line and a heading for each table. */
#define FIXED_LINES (4 + 2 * TABLES)

struct row {
    const char *name;
    json_object *rates;
};

static int busiest_first(const void *first, const void *second)
{
    double a = get_seconds(((const struct row *)first)->rates, "per_second");
    double b = get_seconds(((const struct row *)second)->rates, "per_second");

    return (a < b) - (a > b);
}

static void print_operations(const char *title, json_object *operations, size_t most)
{
    size_t count = 0;
    AUTO_FREE struct row *rows =
        xreallocarray(NULL, json_object_object_length(operations), sizeof(*rows));
    json_object_iter member;

    json_object_object_foreachC(operations, member)
    {
        rows[count++] = (struct row){member.key, member.val};
    }
    qsort(rows, count, sizeof(*rows), busiest_first);
    if (count > 0)
        printf("\n  %-24s %12s %12s %12s\n", title, "a second", "mean ms", "errors/s");
    for (const struct row *row = rows; row < rows + min_u64(count, most); row++) {
        AUTO_FREE char *name = escape_bytes(row->name);

        printf("  %-24s %12.1f %12.3f %12.1f\n", name, get_seconds(row->rates, "per_second"),
               1000 * get_seconds(row->rates, "mean_seconds"),
               get_seconds(row->rates, "errors_per_second"));
    }
}

static char *describe_user(uint64_t uid)
{
    const struct passwd *user = getpwuid((uid_t)uid);

    return user ? escape_bytes(user->pw_name) : xasprintf("%" PRIu64, uid);
}

static char *describe_process(json_object *sender, const char *name)
{
    AUTO_FREE char *shown = escape_bytes(name);

    if (get_count(sender, "pid") == 0)
        return xstrdup("(not known)");
    return xasprintf("%" PRIu64 " %s", get_count(sender, "pid"), shown);
}

static void print_senders(const char *title, json_object *senders, size_t most)
{
    size_t count = min_u64(json_object_array_length(senders), most);

    if (count > 0)
        printf("\n  %-24s %12s %12s\n", title, "requests/s", "data/s");
    for (size_t i = 0; i < count; i++) {
        json_object *sender = json_object_array_get_idx(senders, i);
        AUTO_FREE char *name = get_name(sender, "name");
        AUTO_FREE char *user = describe_user(get_count(sender, "uid"));
        AUTO_FREE char *process = name ? describe_process(sender, name) : NULL;
        AUTO_FREE char *data = format_size(get_seconds(sender, "bytes_per_second"));

        printf("  %-24s %12.1f %12s%s%s\n", process ? process : user,
               get_seconds(sender, "requests_per_second"), data, process ? "  " : "",
               process ? user : "");
    }
}

static bool has_creations(json_object *mount)
{
    return get_count(mount, "creations_pending") > 0 ||
           get_seconds(mount, "creations_per_second") > 0;
}

static void print_creations(json_object *mount)
{
    AUTO_FREE char *data = format_size((double)get_count(mount, "creation_bytes_pending"));

    printf("  creations %" PRIu64 " pending (%s), %.1f finished a second\n",
           get_count(mount, "creations_pending"), data, get_seconds(mount, "creations_per_second"));
}

static void print_mount(json_object *mount, const char *when, size_t rows)
{
    AUTO_FREE char *point = get_name(mount, "mountpoint"), *source = get_name(mount, "source");
    AUTO_FREE char *shown_point = escape_bytes(point), *shown_source = escape_bytes(source);
    AUTO_FREE char *cached = format_size((double)get_count(mount, "cache_bytes"));
    double hits = get_seconds(mount, "cache_hits_per_second");
    double asked = hits + get_seconds(mount, "cache_misses_per_second");

    printf("%s %s from %s%s\n", when, shown_point, shown_source,
           get_flag(mount, "reachable") ? "" : ": NOT ANSWERING");
    printf("  calls     %.1f a second, %" PRIu64 " in flight, %" PRIu64 " deletes pending\n",
           get_seconds(mount, "calls_per_second"), get_count(mount, "calls_in_flight"),
           get_count(mount, "deletes_pending"));
    if (has_creations(mount))
        print_creations(mount);
    printf("  cache     %s", cached);
    if (asked > 0)
        printf(", %.0f%% hits of %.1f a second", 100 * hits / asked, asked);
    putchar('\n');
    print_operations("FROM THE KERNEL", get_member(mount, "requests", json_type_object), rows);
    print_operations("TO THE SERVER", get_member(mount, "backend_operations", json_type_object),
                     rows);
    print_senders("USER", get_member(mount, "users", json_type_array), rows);
    print_senders("PROCESS", get_member(mount, "processes", json_type_array), rows);
    putchar('\n');
}

/* How many rows of each table fit on the screen. */
static size_t rows_for(json_object *mounts)
{
    size_t count = json_object_array_length(mounts), fixed = FIXED_LINES;
    struct winsize screen = {0};

    if (count == 0 || ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen) < 0 || screen.ws_row == 0)
        return SIZE_MAX;
    for (size_t i = 0; i < count; i++)
        if (has_creations(json_object_array_get_idx(mounts, i)))
            fixed = FIXED_LINES + 1;

    size_t lines = (screen.ws_row - 1) / count;
    return lines >= fixed + TABLES ? (lines - fixed) / TABLES : 1;
}

void print_top_text(json_object *document)
{
    json_object *mounts = get_member(document, "mounts", json_type_array);
    size_t count = json_object_array_length(mounts), rows = rows_for(mounts);
    time_t seconds = (time_t)get_count(document, "time");
    struct tm local;
    char when[16] = "";

    if (localtime_r(&seconds, &local))
        strftime(when, sizeof(when), "%T", &local);
    if (isatty(STDOUT_FILENO))
        fputs(CLEAR_SCREEN, stdout);
    for (size_t i = 0; i < count; i++)
        print_mount(json_object_array_get_idx(mounts, i), when, rows);
}
