/* Any SOURCE is either understood or refused with a reason. */
#include "source.h"

#include "fuzz.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size);
    struct log_complaint complaint = {""};
    struct cli_source source;
    int error = source_parse(text, &source, &complaint);

    free(text);
    if (error) {
        require(complaint.text[0]);
        return 0;
    }
    require(source.path[0]);
    require(!source.host || (source.host[0] && !strstr(source.path, "//")));
    source_free(&source);
    return 0;
}
