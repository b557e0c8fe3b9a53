/* A circular, intrusive, doubly linked list. A zeroed link is on no list. */
#pragma once

#include "briskfs/util.h"

struct list {
    struct list *next, *prev;
};

static inline void list_init(struct list *head)
{
    head->next = head->prev = head;
}

static inline bool list_is_empty(const struct list *head)
{
    return head->next == head;
}

static inline bool list_is_linked(const struct list *link)
{
    return link->next != NULL;
}

static inline void list_insert_after(struct list *place, struct list *link)
{
    link->prev = place;
    link->next = place->next;
    place->next->prev = link;
    place->next = link;
}

static inline void list_append(struct list *head, struct list *link)
{
    list_insert_after(head->prev, link);
}

/* Does nothing to a link that is on no list. */
static inline void list_remove(struct list *link)
{
    if (!list_is_linked(link))
        return;
    link->prev->next = link->next;
    link->next->prev = link->prev;
    link->next = link->prev = NULL;
}

/* Unlinks and returns the first link, or NULL. */
static inline struct list *list_pop(struct list *head)
{
    struct list *link = head->next;

    if (link == head)
        return NULL;
    head->next = link->next;
    link->next->prev = head;
    link->next = link->prev = NULL;
    return link;
}

/* Moves everything on `from` to the end of `head`. */
static inline void list_splice(struct list *head, struct list *from)
{
    if (list_is_empty(from))
        return;
    from->next->prev = head->prev;
    head->prev->next = from->next;
    from->prev->next = head;
    head->prev = from->prev;
    list_init(from);
}

/* The body may unlink or free the current item, and no other. */
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a declarator and a type
#define list_for_each(item, head, type, member)                                                    \
    for (type *item = NULL, *item##_next = list_item_or_null((head)->next, head, type, member);    \
         (item = item##_next) &&                                                                   \
         (item##_next = list_item_or_null(item->member.next, head, type, member), true);)
// NOLINTEND(bugprone-macro-parentheses)

#define list_item_or_null(link, head, type, member)                                                \
    ((link) == (head) ? NULL : container_of(link, type, member))
