/*
 * The relay's command line and commands. Each command is one line on standard input, and gets one
 * line in answer; the next is sent only after that.
 */
#include "relay.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#define MAX_WORDS 6

static long number(const char *word)
{
    return strtol(word, NULL, 10);
}

static void obey(char **words, size_t count)
{
    const char *command = count > 0 ? words[0] : "";

    if (count == 2 && strcmp(command, "delay") == 0)
        settings.one_way_delay = (uint64_t)number(words[1]);
    else if (count == 2 && strcmp(command, "bandwidth") == 0)
        settings.bytes_per_second = (uint64_t)number(words[1]);
    else if (count == 2 && strcmp(command, "stall") == 0)
        settings.stalled = number(words[1]);
    else if (count == 2 && strcmp(command, "listen") == 0)
        link_listen(number(words[1]));
    else if (strcmp(command, "cut") == 0)
        link_cut();
    else if (count == 6 && strcmp(command, "rule") == 0)
        printf("%d", rules_add(words[1], words[2], words[3], number(words[4]), number(words[5])));
    else if (count == 2 && strcmp(command, "caught") == 0)
        printf("%ld", rules_caught((int)number(words[1])));
    else if (count == 2 && strcmp(command, "release") == 0)
        rules_release((int)number(words[1]));
    else if (strcmp(command, "counts") == 0)
        rules_print_counts();
    else if (strcmp(command, "traffic") == 0)
        printf("%u %u %" PRIu64 " %" PRIu64, link_open_connections(), link_accepted_connections(),
               link_bytes(TO_SERVER), link_bytes(TO_CLIENT));
    else
        printf("error");
}

int main(int argc, char **argv)
{
    char line[2048];
    FILE *trace = NULL;

    if (argc < 6) {
        fprintf(stderr, "usage: slow-link ADDRESS SERVER_ADDRESS SERVER_NETNS TRACE PORT...\n"
                        "SERVER_NETNS and TRACE are files, or empty for none.\n");
        return 2;
    }
    prctl(PR_SET_TIMERSLACK, 1000UL);
    if (argv[4][0] && !(trace = fopen(argv[4], "w")))
        die(argv[4]);
    rules_trace_to(trace);
    link_init(argv[1], argv[2], argv[3]);
    for (int i = 5; i < argc; i++)
        link_add_port(argv[i]);

    for (link_run(); fgets(line, sizeof(line), stdin); link_run()) {
        char *words[MAX_WORDS], *rest = line;
        size_t count = 0;

        while (count < MAX_WORDS && (words[count] = strtok_r(rest, " \n", &rest)))
            count++;
        obey(words, count);
        if (trace)
            fflush(trace);
        printf("\n");
        fflush(stdout);
    }
    link_cut();
    return 0;
}
