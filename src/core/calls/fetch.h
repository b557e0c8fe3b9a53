/* Reads directories from the backend into listings. */
#pragma once

#include "cache/listing.h"

/* Starts a fetch in place of the directory's listing, which no pass may be waiting on. */
struct core_listing *fetch_start(struct core *core, struct core_dir *dir,
                                 struct backend_credentials *credentials, bool want_attrs,
                                 bool background, const char *why);
/* A fetch that no pass reads pauses after one page. This lets it have more. */
void fetch_allow_pages(struct core *core, struct core_listing *listing, unsigned pages);
/* A pass begins to read the listing, which lets its fetch go on to the end. */
void fetch_attach(struct core *core, struct core_listing *listing);
/* Reads a page's attributes again, and wakes the directory. */
void fetch_page_again(struct core *core, struct core_listing *listing,
                      struct core_listing_page *page, struct backend_credentials *credentials);
