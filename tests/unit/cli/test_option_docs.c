/* Keeps the table of options complete, and in step with the page that OPTIONS_PAGE names. */
#include "options.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static const char *const verdict_cells[] = {
    [VERDICT_HONOURED] = "| honoured |",
    [VERDICT_ACCEPTED] = "| accepted |",
    [VERDICT_REFUSED] = "| refused |",
};

#define for_each_word(word, text, separators)                                                      \
    for (char *rest = (text), *(word); ((word) = strtok_r(rest, separators, &rest));)

/* Adds " OPTION=VERDICT " to `*listed` for each option in the first cell of a row with a verdict.
 */
static void read_row(char *line, char **listed)
{
    char *second_cell = strncmp(line, "| `", 3) == 0 ? strchr(line + 1, '|') : NULL;

    for (size_t verdict = 0; second_cell && verdict < ARRAY_SIZE(verdict_cells); verdict++) {
        if (strncmp(second_cell, verdict_cells[verdict], strlen(verdict_cells[verdict])) != 0)
            continue;
        *second_cell = '\0';
        for_each_word(option, line, "|`, ")
        {
            char *longer = xasprintf("%s %s=%zu ", *listed, option, verdict);
            free(*listed);
            *listed = longer;
        }
    }
}

static char *read_page(void)
{
    const char *path = getenv("OPTIONS_PAGE");
    FILE *page = fopen(path ? path : "docs/options.md", "re");
    char *listed = xstrdup(""), line[1024];

    assert_non_null(page);
    while (fgets(line, sizeof(line), page))
        read_row(line, &listed);
    fclose(page);
    return listed;
}

static void test_the_page_has_exactly_the_table(void **state)
{
    AUTO_FREE char *listed = read_page();

    (void)state;
    for (size_t i = 0; i < option_row_count; i++) {
        AUTO_FREE char *spellings = xstrdup(option_rows[i].spellings);

        for_each_word(option, spellings, " ")
        {
            AUTO_FREE char *wanted = xasprintf(" %s=%d ", option, option_rows[i].verdict);
            char *place = strstr(listed, wanted);

            if (place)
                memset(place, ' ', strlen(wanted));
            else
                fail_msg("the page lacks '%s' %s", option, verdict_cells[option_rows[i].verdict]);
        }
    }
    assert_string_equal(listed + strspn(listed, " "), "");
}

static void test_no_row_hides_another(void **state)
{
    (void)state;
    for (size_t i = 0; i < option_row_count; i++) {
        AUTO_FREE char *spellings = xstrdup(option_rows[i].spellings);

        for_each_word(option, spellings, " ")
        {
            if (options_find(option) != &option_rows[i])
                fail_msg("an earlier row takes '%s'", option);
        }
        assert_true(option_rows[i].verdict != VERDICT_REFUSED || option_rows[i].remedy);
    }
}

static void test_every_option_of_nfs_has_a_verdict(void **state)
{
    char options[] =
        "ac noac acdirmax= acdirmin= acl noacl acregmax= acregmin= actimeo= addr= alignwrite "
        "noalignwrite bg bsize= clientaddr= cto nocto fg fsc nofsc fsc= hard intr nointr "
        "local_lock= lock nolock lookupcache= max_connect= migration nomigration minorversion= "
        "mountaddr= mounthost= mountport= mountproto= mountvers= namlen= nconnect= nfsvers= port= "
        "posix noposix proto= rdirplus nordirplus rdma resvport noresvport retrans= retry= rsize= "
        "sec= sharecache nosharecache sloppy soft softerr softreval nosoftreval tcp timeo= "
        "trunkdiscovery notrunkdiscovery udp v2 v3 v4 v4.0 v4.1 v4.2 vers= write= wsize= xprtsec=";

    (void)state;
    for_each_word(option, options, " ")
    {
        if (!options_find(option))
            fail_msg("'%s' has no verdict", option);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_page_has_exactly_the_table),
        cmocka_unit_test(test_no_row_hides_another),
        cmocka_unit_test(test_every_option_of_nfs_has_a_verdict),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
