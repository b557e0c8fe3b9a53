/*
 * Stands in for the RPC layer. It makes a plausible reply to each call, and lets the fuzzer's input
 * damage it or lose it.
 */
#pragma once

#include "rpc/codecs.h"
#include "rpc/rpc.h"

#define REPLY_WORDS_MAX 2048

struct wire {
    uint32_t words[REPLY_WORDS_MAX];
    size_t count;
    uint32_t file_type; /* of whatever it describes */
};

void input_start(const uint8_t *data, size_t size);
/* 0 once the input is used up, which leaves replies undamaged. */
uint8_t input_byte(void);
bool input_is_over(void);

/* plausible.c. Appends the result of the call in `message`. */
void plausible_reply(struct wire *wire, uint32_t program, uint32_t version, uint32_t procedure,
                     const struct rpc_writer *message);
