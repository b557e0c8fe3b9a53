/*
 * Asks libnfsidmap, as the kernel's client does, so that a site's methods apply: nsswitch, sssd,
 * LDAP or a static table.
 *
 * One thing differs. Where no Domain is configured, the library guesses one from DNS, and every
 * owner of a server that has guessed otherwise would be nobody. Here the server's domain is then
 * taken for our own.
 */
#include "idmap.h"

#include "attributes.h"
#include "briskfs/log.h"

#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/types.h>

/* It needs <sys/types.h> before it. */
#include <nfsidmap.h>

/* What the library gives when there is no user called nobody. */
#define NO_NOBODY ((uint32_t)-2)

/* The library's state is global, and unguarded. */
static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;

/* It would write to syslog for each unknown name, unescaped. */
__attribute__((format(printf, 1, 2))) static void forward_log(const char *format, ...)
{
    va_list arguments;
    char line[512];

    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    log_debug("%s", line);
}

static void enter_library(void)
{
    pthread_mutex_lock(&library_lock);
    nfs4_set_debug(0, forward_log);
    nfs4_init_name_mapping(NULL);
}

static bool file_sets_domain(const char *path)
{
    FILE *file = fopen(path, "re");
    char line[512], key[16], value[2];
    bool found = false;

    if (!file)
        return false;
    while (!found && fgets(line, sizeof(line), file))
        found = sscanf(line, " %15[A-Za-z-] = %1s", key, value) == 2 && !strcasecmp(key, "Domain");
    fclose(file);
    return found;
}

/* Not every supported version of the library tells a configured domain from a guessed one. */
static bool domain_is_configured(void)
{
    glob_t files;
    bool found = file_sets_domain("/etc/idmapd.conf");

    if (found || glob("/etc/idmapd.conf.d/*.conf", 0, NULL, &files) != 0)
        return found;
    for (size_t i = 0; i < files.gl_pathc; i++)
        found |= file_sets_domain(files.gl_pathv[i]);
    globfree(&files);
    return found;
}

static bool look_up(enum nfs4_owner_kind kind, char *owner, uint32_t *id)
{
    return (kind == OWNER_USER ? nfs4_name_to_uid(owner, id) : nfs4_name_to_gid(owner, id)) == 0;
}

static bool look_up_in_own_domain(enum nfs4_owner_kind kind, const char *owner, uint32_t *id)
{
    const char *at = strrchr(owner, '@');
    char domain[NFS4_MAX_DOMAIN_LEN];

    if ((at && domain_is_configured()) || nfs4_get_default_domain(NULL, domain, sizeof(domain)))
        return false;

    AUTO_FREE char *ours = xasprintf("%.*s@%s", (int)(at ? at - owner : INT_MAX), owner, domain);
    return look_up(kind, ours, id);
}

/* Never with the server's text, which these calls would read as a number if it began with one. */
static uint32_t find_nobody(enum nfs4_owner_kind kind)
{
    uint32_t id = NO_NOBODY;
    char no_name[] = "@";

    (kind == OWNER_USER ? nfs4_owner_to_uid : nfs4_group_owner_to_gid)(no_name, &id);
    return id == NO_NOBODY ? ID_NOBODY : id;
}

bool idmap_find_id(enum nfs4_owner_kind kind, const char *owner, uint32_t *id)
{
    AUTO_FREE char *copy = xstrdup(owner);

    enter_library();
    bool found = look_up(kind, copy, id) || look_up_in_own_domain(kind, owner, id);
    if (!found)
        *id = find_nobody(kind);
    pthread_mutex_unlock(&library_lock);
    return found;
}

char *idmap_find_name(enum nfs4_owner_kind kind, uint32_t id, const char *server_domain)
{
    AUTO_FREE char *domain =
        server_domain && !domain_is_configured() ? xstrdup(server_domain) : NULL;
    char name[OWNER_LENGTH_MAX + 1];

    enter_library();
    int error =
        (kind == OWNER_USER ? nfs4_uid_to_name : nfs4_gid_to_name)(id, domain, name, sizeof(name));
    pthread_mutex_unlock(&library_lock);
    return error ? NULL : xstrdup(name);
}
