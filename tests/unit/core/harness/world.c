/* Also takes the place of the log, and of the secret that would make a seed run differently. */
#include "world.h"

#include "briskfs/log.h"

#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct names log_lines;

/* The linker's --wrap sends the core's calls here. */
void record_log_line(int priority, const char *format, ...) __asm__("__wrap_log_at")
    __attribute__((format(printf, 2, 3)));

void record_log_line(int priority, const char *format, ...)
{
    char line[1024];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    trace("  log: %s", line);
    if (priority != LOG_DEBUG || model.config.debug)
        names_add(&log_lines, text("%s\n", line));
}

unsigned logged(const char *first, const char *second)
{
    unsigned count = 0;

    for (size_t i = 0; i < log_lines.count; i++)
        count += strstr(log_lines.items[i], first) && strstr(log_lines.items[i], second);
    return count;
}

static void fill_predictably(void *const buffer, const size_t size)
{
    memset(buffer, 0x5a, size);
}

void world_start(const struct personality *personality, const struct core_config *config)
{
    static randombytes_implementation predictable = {.buf = fill_predictably};
    static const struct personality plain;
    struct core_config defaults = core_default_config();

    personality = personality ? personality : &plain;
    config = config ? config : &defaults;
    randombytes_set_implementation(&predictable);
    tracing |= getenv("BRISKFS_TRACE") != NULL;
    names_clear(&log_lines);
    fibers_start();
    model_start(config, !personality->store.ignores_case && !personality->lies);
    server_start(personality);
    kernel_start(config);
}

static bool is_settled(void)
{
    return server.in_flight == 0 && kernel.notices == 0 && list_is_empty(&kernel.messages) &&
           core_stats(kernel.core)->backlog == 0 && core_stats(kernel.core)->pending_creations == 0;
}

static bool is_finished(void)
{
    return core_is_finished(kernel.core);
}

static void wait_until(bool (*condition)(void), const char *what)
{
    uint64_t step = MILLISECOND;

    do {
        require(step < PATIENCE, "%s, with %u RPCs in flight and a backlog of %ju", what,
                server.in_flight, (uintmax_t)core_stats(kernel.core)->backlog);
        pass_time(step);
        step += step / 4;
    } while (!condition());
}

void world_settle(void)
{
    wait_until(is_settled, "the core never comes to rest");
}

void world_free(void)
{
    kernel_stop();
    programs_stop();
    store_stop();
    model_stop();
    fibers_stop();
}

static void check_no_litter(void)
{
    table_for_each (link, &store.names) {
        struct stored_name *entry = container_of(link, struct stored_name, link);
        if (model.enabled && is_stand_in(entry->text))
            require(!history_of(entry->dir->id, entry->text)->ran_step || server.faults > 0,
                    "P7: %ju/%s is left on the server", (uintmax_t)entry->dir->id, entry->text);
    }
}

static bool has_no_requests(void)
{
    return kernel.notices == 0 && list_is_empty(&kernel.messages);
}

void world_shut_down(void)
{
    wait_until(has_no_requests, "a request is never answered");
    core_shut_down(kernel.core);
    wait_until(is_finished, "the core never finishes");
    model_all_created();
    /* The close of a file whose open was answered with a lie is not waited for. */
    require(server.open_files == 0 || server.personality.lies,
            "%u files are left open on the server", server.open_files);
    require(core_stats(kernel.core)->pending_creations == 0 &&
                core_stats(kernel.core)->pending_creation_bytes == 0,
            "the core has finished, and counts pending creations");
}

void world_stop(void)
{
    for (unsigned i = 0; i < server.rule_count; i++)
        lift(&server.rules[i]);
    world_settle();
    check_no_litter();
    model_all_written();
    require(server.open_files == 0, "%u files are left open on the server", server.open_files);
    require(core_stats(kernel.core)->open_files == 0, "the core counts open files");
    world_shut_down();
    world_free();
}
