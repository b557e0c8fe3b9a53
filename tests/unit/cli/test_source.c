/* Sources as people write them, and as they get them wrong. */
#include "source.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static void test_good_sources(void **state)
{
    static const struct {
        const char *text, *host, *path;
        int port;
    } cases[] = {
        {"filer:/vol/home", "filer", "/vol/home", 0},
        {"fs-1.efs.example.com:/", "fs-1.efs.example.com", "/", 0},
        {"10.0.0.1://vol//home///", "10.0.0.1", "/vol/home", 0},
        {"filer:/my share/a:b,c%20", "filer", "/my share/a:b,c%20", 0},
        {"[2001:db8::1]:/srv/", "2001:db8::1", "/srv", 0},
        {"[fe80::1%eth0]:/srv", "fe80::1%eth0", "/srv", 0},
        {"nfs://filer/my%20share%2f", "filer", "/my share", 0},
        {"NFS://filer:65535//srv", "filer", "/srv", 65535},
        {"nfs://[::1]:2049/", "::1", "/", 2049},
        {"/srv/a:b/", NULL, "/srv/a:b/", 0},
        {"./a:b", NULL, "./a:b", 0},
        {"data", NULL, "data", 0},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct log_complaint complaint;
        struct cli_source source;

        if (source_parse(cases[i].text, &source, &complaint) < 0)
            fail_msg("%s", complaint.text);
        assert_string_equal(source.host ? source.host : "-", cases[i].host ? cases[i].host : "-");
        assert_string_equal(source.path, cases[i].path);
        assert_int_equal(source.port, cases[i].port);
        source_free(&source);
    }
}

static void expect_refusal(const char *text, const char *advice)
{
    struct log_complaint complaint;
    struct cli_source source;

    assert_int_equal(source_parse(text, &source, &complaint), -EINVAL);
    assert_null(source.host);
    assert_null(source.path);
    if (!strstr(complaint.text, advice))
        fail_msg("no '%s' in: %s", advice, complaint.text);
}

static void test_bad_sources(void **state)
{
    static const char *const cases[][2] = {
        {"", "empty"},
        {":/srv", "names no server"},
        {"filer:", "absolute path"},
        {"filer:srv", "absolute path"},
        {"filer:2049:/srv", "port=N"},
        {"2001:db8::1:/srv", "brackets"},
        {"::1:/srv", "brackets"},
        {"[::1:/srv", "not closed"},
        {"[::1]/srv", "absolute path"},
        {"[filer]:/srv", "IPv6 address"},
        {"[fe80::1%]:/srv", "IPv6 address"},
        {"one,two:/srv", "one host"},
        {"me@filer:/srv", "one host"},
        {"nfs://", "names no server"},
        {"nfs://filer", "names no export"},
        {"nfs://filer:/srv", "from 1 to 65535"},
        {"nfs://filer:65536/srv", "from 1 to 65535"},
        {"nfs://filer:99999999999999999999999/srv", "from 1 to 65535"},
        {"nfs://filer/srv?version=4", "-o"},
        {"nfs://filer/100%", "%25"},
        {"nfs://filer/a%00b", "%00"},
    };

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        expect_refusal(cases[i][0], cases[i][1]);
}

static void test_long_sources_keep_their_advice(void **state)
{
    AUTO_FREE char *host = xasprintf("%0256d:/srv", 0);
    AUTO_FREE char *export = xasprintf("filer:/%01024d", 0);
    AUTO_FREE char *directory = xasprintf("/%04095d", 0);

    (void)state;
    expect_refusal(host, "255 bytes");
    expect_refusal(export, "1024 bytes");
    expect_refusal(directory, "4095 bytes");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_good_sources),
        cmocka_unit_test(test_bad_sources),
        cmocka_unit_test(test_long_sources_keep_their_advice),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
