/* Files are never freed or reused within a test, so a handle to a removed one stays stale. */
#include "store.h"

#include "fiber.h"
#include "model.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct store store;

const char *text(const char *format, ...)
{
    static char buffers[16][512];
    static unsigned turn;
    char *buffer = buffers[turn++ % ARRAY_SIZE(buffers)];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(buffer, sizeof(buffers[0]), format, arguments);
    va_end(arguments);
    return buffer;
}

void store_start(const struct store_traits *traits)
{
    store = (struct store){.traits = *traits, .last_cookie = 2};
    store.root = store_new_file(S_IFDIR | 0777, 0, 0);
    store.root->attr.nlink = 2;
}

void store_stop(void)
{
    table_for_each (link, &store.names) {
        table_remove(&store.names, link);
        free(container_of(link, struct stored_name, link));
    }
    table_trim(&store.names);
    for (size_t i = 0; i < store.file_count; i++)
        free(store.files[i]);
    free(store.files);
}

struct backend_file_time store_time(void)
{
    uint64_t now = loop_wall_clock(test_loop);

    if (store.traits.clock_tick)
        now -= now % store.traits.clock_tick;
    return (struct backend_file_time){now / SECOND, now % SECOND};
}

void store_touch(struct stored_file *file, bool contents)
{
    model_file_touched(file->id, contents);
    file->attr.ctime = store_time();
    if (contents)
        file->attr.mtime = file->attr.ctime;
    if (contents && S_ISREG(file->attr.mode))
        model_contents_changed(file->id, ++file->attr.blocks);
    file->attr.change += store.traits.counts_changes;
}

struct stored_file *store_file(uint64_t id)
{
    require(id >= 1 && id <= store.file_count, "there never was a file %ju", (uintmax_t)id);
    return store.files[id - 1];
}

struct stored_file *store_reserve(struct stored_file *dir)
{
    struct stored_file *file = xzalloc(sizeof(*file));

    if ((store.file_count & (store.file_count + 1)) == 0)
        store.files = xreallocarray(store.files, 2 * store.file_count + 1, sizeof(*store.files));
    store.files[store.file_count++] = file;
    file->id = store.file_count;
    file->parent = dir;
    list_init(&file->names);
    return file;
}

void store_make(struct stored_file *file, uint32_t mode, uid_t uid, gid_t gid)
{
    file->attr = (struct backend_attr){.volume = 1,
                                       .inode = file->id,
                                       .size = S_ISDIR(mode) ? 4096 : 0,
                                       .mode = mode,
                                       .uid = uid,
                                       .gid = gid};
    store_touch(file, true);
}

struct stored_file *store_new_file(uint32_t mode, uid_t uid, gid_t gid)
{
    struct stored_file *file = store_reserve(NULL);

    store_make(file, mode, uid, gid);
    return file;
}

static uint32_t hash_name(const struct stored_file *dir, const char *name)
{
    uint32_t hash = dir->id;

    for (; *name; name++)
        hash = (hash ^ tolower((unsigned char)*name)) * 16777619;
    return hash ^ hash >> 15;
}

struct stored_name *store_find(const struct stored_file *dir, const char *name)
{
    int (*compare)(const char *, const char *) = store.traits.ignores_case ? strcasecmp : strcmp;

    for (struct table_link *link = table_find(&store.names, hash_name(dir, name)); link;
         link = table_find_next(link)) {
        struct stored_name *entry = container_of(link, struct stored_name, link);
        if (entry->dir == dir && compare(entry->text, name) == 0)
            return entry;
    }
    return NULL;
}

struct stored_file *store_child(const struct stored_file *dir, const char *name)
{
    struct stored_name *entry = dir ? store_find(dir, name) : NULL;

    return entry ? entry->file : NULL;
}

static struct stored_file *resolve_parent(const char *path, const char **leaf)
{
    struct stored_file *dir = store.root;

    for (const char *slash; (slash = strchr(path, '/')); path = slash + 1) {
        char name[NAME_LENGTH_MAX + 1];
        snprintf(name, sizeof(name), "%.*s", (int)(slash - path), path);
        dir = store_child(dir, name);
    }
    *leaf = path;
    return dir && S_ISDIR(dir->attr.mode) ? dir : NULL;
}

struct stored_file *store_resolve(const char *path)
{
    const char *leaf;
    struct stored_file *dir = resolve_parent(path, &leaf);

    return *path ? store_child(dir, leaf) : store.root;
}

bool store_is_within(const struct stored_file *file, const struct stored_file *dir)
{
    while (file && file != dir)
        file = file->parent;
    return file != NULL;
}

unsigned store_rights(const struct stored_file *file, const struct backend_credentials *credentials)
{
    unsigned bits = file->attr.mode;

    if (credentials->uid == 0)
        bits = 7;
    else if (credentials->uid == file->denied_uid)
        bits = 0;
    else if (credentials->uid == file->attr.uid)
        bits >>= 6;
    else if (credentials_in_group(credentials, file->attr.gid))
        bits >>= 3;
    if (file->read_only)
        bits &= ~2U;
    return (bits & 4 ? RIGHT_READ : 0) | (bits & 2 ? RIGHT_WRITE : 0) |
           (bits & 1 ? RIGHT_EXECUTE : 0) |
           ((bits & 3) == 3 && S_ISDIR(file->attr.mode) ? RIGHT_DELETE : 0);
}

bool is_stand_in(const char *name)
{
    return strncmp(name, STAND_IN_PREFIX, strlen(STAND_IN_PREFIX)) == 0;
}

size_t store_count_stand_ins(void)
{
    size_t count = 0;

    table_for_each (link, &store.names)
        count += is_stand_in(container_of(link, struct stored_name, link)->text);
    return count;
}

static void add_name(struct stored_file *dir, const char *name, struct stored_file *file)
{
    size_t size = strlen(name) + 1;
    struct stored_name *entry = xzalloc(sizeof(*entry) + size);
    struct list *place = dir->names.prev;

    memcpy(entry->text, name, size);
    entry->dir = dir;
    entry->file = file;
    entry->cookie = store.traits.hashed_order ? stable_hash(name, size) : ++store.last_cookie;
    while (place != &dir->names &&
           container_of(place, struct stored_name, dir_link)->cookie > entry->cookie)
        place = place->prev;
    list_insert_after(place, &entry->dir_link);
    table_insert(&store.names, &entry->link, hash_name(dir, name));
}

/* The one place where a name changes its meaning. `file` is NULL to remove it. */
static void bind_name(struct stored_file *dir, const char *name, struct stored_file *file)
{
    struct stored_name *entry = store_find(dir, name);

    if (!store.serving)
        trace("remote: %ju/%s is now %ju", (uintmax_t)dir->id, name,
              (uintmax_t)(file ? file->id : 0));
    model_name_changed(dir->id, name, file ? file->id : 0);
    store_touch(dir, true);
    if (file) {
        file->attr.nlink += S_ISDIR(file->attr.mode) ? 2 : 1;
        file->parent = dir;
        store_touch(file, false);
    }
    if (!entry) {
        add_name(dir, name, file);
        return;
    }
    entry->file->attr.nlink -= S_ISDIR(entry->file->attr.mode) ? 2 : 1;
    store_touch(entry->file, false);
    entry->file = file;
    if (!file) {
        table_remove(&store.names, &entry->link);
        list_remove(&entry->dir_link);
        free(entry);
    }
}

int store_link(struct stored_file *dir, const char *name, struct stored_file *file)
{
    if (store_find(dir, name))
        return -EEXIST;
    bind_name(dir, name, file);
    return 0;
}

static int check_removable(const struct stored_file *file, bool is_dir)
{
    if (S_ISDIR(file->attr.mode) != is_dir)
        return is_dir ? -ENOTDIR : -EISDIR;
    return list_is_empty(&file->names) ? 0 : -ENOTEMPTY;
}

int store_remove(struct stored_file *dir, const char *name, bool is_dir)
{
    struct stored_file *file = store_child(dir, name);
    int error = file ? check_removable(file, is_dir) : -ENOENT;

    if (!error)
        bind_name(dir, name, NULL);
    return error;
}

int store_rename(struct stored_file *dir, const char *name, struct stored_file *new_dir,
                 const char *new_name)
{
    struct stored_file *file = store_child(dir, name), *victim = store_child(new_dir, new_name);

    if (!file || !new_dir)
        return -ENOENT;
    if (file == victim)
        return 0;
    if (store_is_within(new_dir, file))
        return -EINVAL;
    int error = victim ? check_removable(victim, S_ISDIR(file->attr.mode)) : 0;
    if (error)
        return error;
    model.dirs_have_moved |= S_ISDIR(file->attr.mode);
    bind_name(new_dir, new_name, file);
    bind_name(dir, name, NULL);
    return 0;
}

static struct stored_file *remote_make(const char *path, uint32_t mode)
{
    const char *leaf;
    struct stored_file *dir = resolve_parent(path, &leaf), *file = store_resolve(path);

    if (file || !dir)
        return file && (file->attr.mode & S_IFMT) == (mode & S_IFMT) ? file : NULL;
    file = store_new_file(mode, 0, 0);
    bind_name(dir, leaf, file);
    return file;
}

struct stored_file *remote_mkdir(const char *path)
{
    return remote_make(path, S_IFDIR | 0777);
}

struct stored_file *remote_write(const char *path, const char *contents)
{
    struct stored_file *file = remote_make(path, S_IFREG | 0666);

    if (file) {
        memset(file->contents, 0, sizeof(file->contents));
        file->attr.size = snprintf(file->contents, sizeof(file->contents), "%s", contents);
        file->written_at = file->replaced_at = moment_now().step;
        store_touch(file, true);
    }
    return file;
}

struct stored_file *remote_fill(const char *path, unsigned count)
{
    AUTO_FREE char *dir = xstrdup(path);

    remote_mkdir(dir);
    for (unsigned i = 0; i < count; i++)
        remote_write(text("%s/f%u", dir, i), "old");
    return store_resolve(dir);
}

void remote_tree(const char *path, unsigned depth, unsigned width, unsigned files)
{
    AUTO_FREE char *dir = xstrdup(path);

    remote_fill(dir, files);
    for (unsigned i = 0; depth > 0 && i < width; i++)
        remote_tree(text("%s/d%u", dir, i), depth - 1, width, files);
}

int remote_link(const char *path, const char *new_path)
{
    const char *leaf;
    struct stored_file *file = store_resolve(path), *dir = resolve_parent(new_path, &leaf);

    if (!file || !dir)
        return -ENOENT;
    return S_ISDIR(file->attr.mode) ? -EPERM : store_link(dir, leaf, file);
}

int remote_remove(const char *path)
{
    const char *leaf;
    struct stored_file *dir = resolve_parent(path, &leaf), *file = store_child(dir, leaf);

    return file ? store_remove(dir, leaf, S_ISDIR(file->attr.mode)) : -ENOENT;
}

int remote_rename(const char *path, const char *new_path)
{
    const char *leaf, *new_leaf;
    struct stored_file *dir = resolve_parent(path, &leaf);
    struct stored_file *new_dir = resolve_parent(new_path, &new_leaf);

    return store_rename(dir, leaf, new_dir, new_leaf);
}

void remote_chmod(const char *path, uint32_t mode, uid_t uid, gid_t gid)
{
    struct stored_file *file = store_resolve(path);

    file->attr.mode = (file->attr.mode & S_IFMT) | mode;
    file->attr.uid = uid;
    file->attr.gid = gid;
    store_touch(file, false);
}

void remote_setxattr(const char *path)
{
    struct stored_file *file = store_resolve(path);

    if (!file)
        return;
    file->xattr_version++;
    store_touch(file, false);
}

size_t remote_count(const char *path)
{
    struct stored_file *dir = store_resolve(path);
    size_t count = 0;

    require(dir, "%s is not on the server", path);
    list_for_each (entry, &dir->names, struct stored_name, dir_link)
        count++;
    return count;
}
