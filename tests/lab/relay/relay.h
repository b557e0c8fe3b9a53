/*
 * A TCP relay for ONC RPC that plays a slow or faulty network. link.c moves the bytes, decode.c
 * names the calls, rules.c counts them and picks out chosen ones, and control.c takes commands
 * from tests/lab/link.py. It has one thread, and exits when its standard input ends.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum direction {
    TO_SERVER,
    TO_CLIENT
};

/* One RPC message, with its record marks. */
struct record {
    unsigned connection;
    enum direction direction;
    const uint8_t *bytes;
    size_t size;
};

struct call {
    char signature[512];           /* "nfs3:REMOVE", "nfs4:PUTFH,VERIFY,REMOVE", "mount:MNT" */
    char name[511];                /* the last file name in the arguments, in hexadecimal; or "-" */
    const uint8_t *operations[16]; /* where those of a COMPOUND begin in the message */
    size_t operation_count;
};

struct link_settings {
    uint64_t one_way_delay;    /* nanoseconds */
    uint64_t bytes_per_second; /* each way; 0 for no limit */
    bool stalled;
};

/* link.c */
extern struct link_settings settings;
void link_init(const char *listen_address, const char *server_address, const char *server_netns);
void link_add_port(const char *port);
void link_listen(bool listening);
void link_cut(void);
/* Sends a record on its way, unless its connection has closed. */
void link_forward(const struct record *record);
/* Relays until standard input is readable. */
void link_run(void);
unsigned link_open_connections(void);
unsigned link_accepted_connections(void);
uint64_t link_bytes(enum direction direction);
void *must(void *allocation);
_Noreturn void die(const char *what);

/* decode.c */
uint32_t word_at(const uint8_t *bytes);
void decode_call(const uint8_t *message, size_t size, struct call *call);

/* rules.c */
void rules_trace_to(FILE *file);
/* Forwards, holds or drops a record. False asks for the link to be cut. */
bool rules_apply(const struct record *record);
/* The rule's number, or -1 for an unknown action. A negative count has no end. */
int rules_add(const char *action, const char *operations, const char *name, long skip, long count);
long rules_caught(int number);
void rules_release(int number);
void rules_print_counts(void);
