/* Any SOURCE is either understood or refused with a reason. */
#include "source.h"

#include "fuzz.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AUTO_FREE char *text = strndup((const char *)data, size);
    struct complaint complaint = {""};
    struct source source;

    if (source_parse(text, &source, &complaint) != 0) {
        require(complaint.text[0]);
        return 0;
    }
    require(source.path[0]);
    require(!source.host || (source.host[0] && !strstr(source.path, "//")));
    source_free(&source);
    return 0;
}
