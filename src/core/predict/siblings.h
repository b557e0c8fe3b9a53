/* Guesses which of a directory's siblings a program will come to next. */
#pragma once

#include "cache/dir.h"

#define SIBLINGS_AHEAD 512

/*
 * The program has come to the sibling named `previous`, and then to `dir`, which has a name. Fills
 * `next` from the parent's listing, without taking references, and gives the count.
 */
size_t siblings_after(const struct core_node *dir, const char *previous,
                      struct core_node *next[SIBLINGS_AHEAD]);
