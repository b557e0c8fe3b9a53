/* What options mean, alone and together. */
#include "options.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/socket.h>

#include <cmocka.h>

static const struct cli_source remote = {.host = "filer", .path = "/srv"};
static const struct cli_source local = {.path = "/srv"};

static struct cli_options parse_for(const struct cli_source *source, const char *text)
{
    struct log_complaint complaint;
    struct cli_options options;

    if (options_parse(text, source, &options, &complaint) < 0)
        fail_msg("%s", complaint.text);
    return options;
}

static struct cli_options parse(const char *text)
{
    return parse_for(&remote, text);
}

static void expect_refusal(const struct cli_source *source, const char *text, const char *advice)
{
    struct log_complaint complaint;
    struct cli_options options;

    if (options_parse(text, source, &options, &complaint) != -EINVAL)
        fail_msg("'%s' was taken", text);
    if (!strstr(complaint.text, advice))
        fail_msg("no '%s' in: %s", advice, complaint.text);
}

static void test_defaults(void **state)
{
    struct cli_options options = parse(",,defaults,");

    (void)state;
    assert_int_equal(options.mount_flags, MS_NOSUID | MS_NODEV);
    assert_int_equal(options.nfs.version, 0);
    assert_int_equal(options.nfs.minor_version, -1);
    assert_int_equal(options.nfs.timeout, 60 * SECOND);
    assert_int_equal(options.nfs.retransmissions, 2);
    assert_int_equal(options.nfs.nconnect, 1);
    assert_int_equal(options.nfs.source_port, PORT_RESERVED_IF_ALLOWED);
    assert_false(options.nfs.soft || options.nfs.sync_writes || options.background);
    assert_int_equal(options.core.acregmin, 3 * SECOND);
    assert_int_equal(options.core.acdirmin, 30 * SECOND);
    assert_int_equal(options.core.cache_size, 512 << 20);
    assert_int_equal(options.core.max_inflight, 1024);
    assert_true(options.core.deletes == DELETE_PIPELINED && options.core.close_to_open);
    assert_true(options.retry == RETRY_UNSET);
    assert_int_equal(options.shutdown_timeout, 60 * SECOND);
    assert_false(options.frontend.passthrough);
    assert_true(parse_for(&local, "").frontend.passthrough);
}

static void test_versions(void **state)
{
    static const struct {
        const char *text;
        int version, minor;
    } cases[] = {
        {"vers=3", 3, -1},
        {"vers=3,minorversion=0", 3, -1},
        {"nfsvers=4", 4, -1},
        {"v4.0", 4, 0},
        {"nfsvers=4.1", 4, 1},
        {"v4.2", 4, 2},
        {"vers=4.2,minorversion=2", 4, 2},
        {"minorversion=1", 4, 1},
        {"minorversion=0,vers=4", 4, 0},
        {"vers=4,minorversion=1", 4, 1},
        {"vers=4.1,vers=3", 3, -1},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        assert_int_equal(parse(cases[i].text).nfs.version, cases[i].version);
        assert_int_equal(parse(cases[i].text).nfs.minor_version, cases[i].minor);
    }
}

static void test_transport(void **state)
{
    struct cli_options options =
        parse("proto=tcp6,port=1,mountport=65535,noresvport,softerr,timeo=14,"
              "retrans=0,nconnect=16,retry=3,bg,nordirplus,sec=krb5:sys");

    (void)state;
    assert_int_equal(options.nfs.family, AF_INET6);
    assert_int_equal(options.nfs.port, 1);
    assert_int_equal(options.nfs.mount_port, 65535);
    assert_int_equal(options.nfs.source_port, PORT_ANY);
    assert_true(options.nfs.soft && options.background && options.nfs.no_rdirplus);
    assert_int_equal(options.nfs.soft_error, -ETIMEDOUT);
    assert_int_equal(options.nfs.timeout, 1400 * MILLISECOND);
    assert_int_equal(options.nfs.retransmissions, 0);
    assert_int_equal(options.nfs.nconnect, 16);
    assert_int_equal(options.retry, 180 * SECOND);
    assert_int_equal(parse("soft").nfs.soft_error, -EIO);
    assert_false(parse("soft,hard").nfs.soft);
}

static void test_port_in_the_source(void **state)
{
    const struct cli_source url = {.host = "filer", .path = "/", .port = 12049};

    (void)state;
    assert_int_equal(parse_for(&url, "").nfs.port, 12049);
    assert_int_equal(parse_for(&url, "port=12049").nfs.port, 12049);
    expect_refusal(&url, "port=2049", "contradicts");
}

static void test_sizes(void **state)
{
    (void)state;
    assert_int_equal(parse("rsize=1000").nfs.rsize, 4096);
    assert_int_equal(parse("rsize=33000").nfs.rsize, 32768);
    assert_int_equal(parse("wsize=4194304").nfs.wsize, 1 << 20);
    assert_int_equal(parse("cache_size=65536").core.cache_size, 65536);
    assert_int_equal(parse("cache_size=100k").core.cache_size, 102400);
    assert_int_equal(parse("cache_size=8G").core.cache_size, UINT64_C(8) << 30);
}

static void test_caching(void **state)
{
    struct cli_options options = parse("actimeo=10,acdirmax=20,acregmax=5,nocto,lookupcache=pos");

    (void)state;
    assert_int_equal(options.core.acregmin, 5 * SECOND);
    assert_int_equal(options.core.acregmax, 5 * SECOND);
    assert_int_equal(options.core.acdirmin, 10 * SECOND);
    assert_int_equal(options.core.acdirmax, 20 * SECOND);
    assert_true(options.nfs.no_close_to_open && !options.core.close_to_open);
    assert_int_equal(options.core.lookup_cache, LOOKUP_CACHE_POSITIVE);

    options = parse("noac,actimeo=10");
    assert_int_equal(options.core.acregmax + options.core.acdirmax, 0);
    assert_true(options.nfs.sync_writes);
    assert_false(parse("actimeo=0").nfs.sync_writes);
    assert_int_equal(parse("noac,ac").core.acregmax, 60 * SECOND);
}

static void test_what_turns_early_deletes_off(void **state)
{
    static const char *const strict[] = {"delete=sync", "noac", "actimeo=0", "sync", "dirsync"};

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(strict); i++)
        assert_int_equal(parse(strict[i]).core.deletes, DELETE_SYNC);
    assert_int_equal(parse("delete=pipelined,actimeo=0").core.deletes, DELETE_PIPELINED);
    assert_int_equal(parse("delete=sync,delete=eager").core.deletes, DELETE_EAGER);
    assert_int_equal(parse("acregmin=0,acdirmin=0").core.deletes, DELETE_PIPELINED);
}

static void test_creation_is_eager_only_on_nfs_and_if_asked(void **state)
{
    static const char *const waiting[] = {"create=sync", "noac",    "actimeo=0", "acdirmax=0",
                                          "sync",        "dirsync", "write=wait"};

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(waiting); i++) {
        AUTO_FREE char *text = xasprintf("create=eager,%s", waiting[i]);

        assert_int_equal(parse(text).core.creates, CREATE_SYNC);
    }
    assert_int_equal(parse("").core.creates, CREATE_SYNC);
    assert_int_equal(parse("delete=eager").core.creates, CREATE_SYNC);
    assert_int_equal(parse("noac,create=eager").core.creates, CREATE_SYNC);
    assert_int_equal(parse("create=eager").core.creates, CREATE_EAGER);
    assert_int_equal(parse("create=eager").core.deletes, DELETE_PIPELINED);
    assert_int_equal(parse("create=eager,delete=sync,write=eager").core.creates, CREATE_EAGER);
    assert_int_equal(parse_for(&local, "create=eager").core.creates, CREATE_SYNC);
}

static void test_what_turns_prefetch_off(void **state)
{
    static const struct {
        const char *text;
        bool prefetch;
    } cases[] = {
        {"", true},
        {"prefetch=off", false},
        {"noac", false},
        {"actimeo=0", false},
        {"acregmax=0", false},
        {"acdirmax=0", false},
        {"prefetch=on,noac", true},
        {"acregmin=0,acdirmin=0,sync,dirsync", true},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        assert_int_equal(parse(cases[i].text).core.prefetch, cases[i].prefetch);
        assert_int_equal(parse(cases[i].text).nfs.no_read_ahead, !cases[i].prefetch);
    }
}

static void test_permissions(void **state)
{
    static const struct {
        const struct cli_source *source;
        const char *text;
        enum cli_permissions permissions;
    } cases[] = {
        {&remote, "", PERMISSIONS_AUTO},
        {&remote, "permissions=server,permissions=auto", PERMISSIONS_AUTO},
        {&remote, "permissions=kernel,dev,default_permissions", PERMISSIONS_KERNEL},
        {&remote, "permissions=server,dev,nodev,suid", PERMISSIONS_SERVER},
        {&remote, "dev", PERMISSIONS_KERNEL},
        {&remote, "default_permissions,permissions=auto", PERMISSIONS_KERNEL},
        {&local, "", PERMISSIONS_KERNEL},
        {&local, "permissions=server", PERMISSIONS_SERVER},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        assert_int_equal(parse_for(cases[i].source, cases[i].text).permissions,
                         cases[i].permissions);
}

static void test_locks(void **state)
{
    static const struct {
        const char *text;
        bool posix, flock;
    } cases[] = {
        {"nolock", true, true},
        {"nolock,lock", false, false},
        {"local_lock=posix", true, false},
        {"local_lock=flock", false, true},
        {"nolock,local_lock=all", true, true},
        {"nolock,local_lock=none", true, true},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        assert_int_equal(parse(cases[i].text).frontend.local_posix_locks, cases[i].posix);
        assert_int_equal(parse(cases[i].text).frontend.local_flocks, cases[i].flock);
    }
}

static void test_acls_and_extended_attributes(void **state)
{
    static const struct {
        const char *line;
        bool shows_them, no_acl;
    } cases[] = {
        {"", false, false},          {"xattr", true, false},        {"xattr,vers=3", true, false},
        {"acl", true, false},        {"noxattr,acl", false, false}, {"noacl", false, true},
        {"noacl,xattr", true, true}, {"acl,noacl", false, true},    {"noacl,acl", true, false},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct cli_options options = parse(cases[i].line);

        assert_int_equal(options.frontend.xattr, cases[i].shows_them);
        assert_int_equal(options.nfs.no_acl, cases[i].no_acl);
        assert_false(options.frontend.posix_acls);
    }
}

static void test_mount_flags(void **state)
{
    (void)state;
    assert_int_equal(parse("ro,rw,dev,nodiratime,noexec,norelatime,nosuid").mount_flags,
                     MS_NOSUID | MS_NOEXEC | MS_NODIRATIME);
    assert_int_equal(parse("suid,dev,noatime,strictatime").mount_flags, MS_STRICTATIME);
    assert_true(parse("ro").core.read_only);
    assert_string_equal(parse("context=\"a:b:s0:c1,c2\",ro,fscontext=d").labels,
                        ",context=\"a:b:s0:c1,c2\",fscontext=d");
}

static void test_a_kernel_mount_line_moves_over(void **state)
{
    (void)state;
    assert_int_equal(
        parse("rw,relatime,vers=3,rsize=1048576,wsize=1048576,namlen=255,hard,proto=tcp,timeo=600,"
              "retrans=2,sec=sys,mountaddr=10.0.0.1,mountvers=3,mountport=635,mountproto=udp,"
              "local_lock=none,addr=10.0.0.1,x-systemd.automount,X-mount.mkdir,nofail,user=alice")
            .nfs.mount_port,
        635);
}

static void test_refusals(void **state)
{
    static const char *const cases[][2] = {
        {"sec=lkey:none", "sec=sys"},
        {"sec=system", "sec=sys"},
        {"tls,iam", "'tls'"},
        {"sloppy,xprtsec=ssl", "'xprtsec=ssl'"},
        {"proto=rdma", "only TCP"},
        {"vers=4.3", "vers=4"},
        {"vers=4.2,minorversion=1", "contradicts"},
        {"single_connection,nconnect=2", "contradicts"},
        {"vers=4.0,minorversion=1", "contradicts"},
        {"vers=3,minorversion=1", "contradicts"},
        {"delete=fast", "delete=sync"},
        {"create=pipelined", "'create=pipelined' is not supported: use create=sync or"},
        {"create", "needs a value"},
        {"prefetch=no", "prefetch=off"},
        {"prefetch", "needs a value"},
        {"permissions=none", "auto, kernel or server"},
        {"dev,permissions=server", "'dev'"},
        {"permissions=server,dev,sloppy", "permissions=kernel"},
        {"permissions=server,default_permissions", "'default_permissions'"},
        {"user_id=0,remount", "mount -o remount"},
        {"hard,colour=blue", "unknown option 'colour=blue'"},
        {"hardly", "unknown option"},
        {"=", "unknown option"},
        {"timeo", "needs a value"},
        {"hard=1", "write 'hard'"},
        {"timeo=", "whole number"},
        {"timeo=0", "from 1"},
        {"port=65536", "to 65535"},
        {"port=-1", "whole number"},
        {"port= 1", "whole number"},
        {"actimeo=1s", "whole number"},
        {"rsize=1M", "whole number"},
        {"retrans=18446744073709551617", "whole number"},
        {"cache_size=1", "from 64K"},
        {"cache_size=1MB", "such as 512M"},
        {"cache_size=16777217T", "to 16T"},
        {"context=\"a,b", "quote"},
    };
    AUTO_FREE char *long_label = xasprintf("context=%02000d", 0);
    AUTO_FREE char *long_flavour = xasprintf("sec=%0200d", 0);

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        expect_refusal(&remote, cases[i][0], cases[i][1]);
    expect_refusal(&remote, long_label, "shorten");
    expect_refusal(&remote, long_flavour,
                   HAVE_KERBEROS ? "krb5i or krb5p" : "give that directory as the source");
}

static void test_every_fault_of_a_line_is_named(void **state)
{
    static const char line[] = "colour=blue,sec=lkey,hard,timeo=0,dev,permissions=server,fsc,"
                               "size,vers=3,minorversion=1";
    static const char *const faults[] = {"'colour=blue'", "'sec=lkey'", "'timeo=0'",     "'dev'",
                                         "'fsc'",         "'size'",     "minorversion=1"};

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(faults); i++)
        expect_refusal(&remote, line, faults[i]);
}

static void test_faults_that_do_not_fit_are_counted(void **state)
{
    struct log_complaint complaint;
    struct cli_options options;
    char line[2 * 100 + 1], *end = line;
    unsigned told = 0;

    (void)state;
    for (unsigned i = 0; i < 100; i++)
        end = stpcpy(end, "q,");
    assert_int_equal(options_parse(line, &remote, &options, &complaint), -EINVAL);
    for (const char *next = complaint.text; (next = strstr(next, "'q'")); next++)
        told++;

    AUTO_FREE char *ending = xasprintf("ignore it. And %u more", 100 - told);
    assert_in_range(told, 10, 99);
    assert_string_equal(complaint.text + strlen(complaint.text) - strlen(ending), ending);
}

static void test_sloppy_counts_wherever_it_stands(void **state)
{
    (void)state;
    assert_true(parse("colour=blue,ro,sloppy").core.read_only);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_defaults),
        cmocka_unit_test(test_versions),
        cmocka_unit_test(test_transport),
        cmocka_unit_test(test_port_in_the_source),
        cmocka_unit_test(test_sizes),
        cmocka_unit_test(test_caching),
        cmocka_unit_test(test_what_turns_early_deletes_off),
        cmocka_unit_test(test_creation_is_eager_only_on_nfs_and_if_asked),
        cmocka_unit_test(test_what_turns_prefetch_off),
        cmocka_unit_test(test_permissions),
        cmocka_unit_test(test_locks),
        cmocka_unit_test(test_acls_and_extended_attributes),
        cmocka_unit_test(test_mount_flags),
        cmocka_unit_test(test_a_kernel_mount_line_moves_over),
        cmocka_unit_test(test_refusals),
        cmocka_unit_test(test_every_fault_of_a_line_is_named),
        cmocka_unit_test(test_faults_that_do_not_fit_are_counted),
        cmocka_unit_test(test_sloppy_counts_wherever_it_stands),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
