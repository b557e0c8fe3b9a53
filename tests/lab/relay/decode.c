/* Names an RPC call: its procedure, or each operation of an NFSv4 COMPOUND. Never reads past it. */
#include "relay.h"

#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

enum {
    PORTMAP_PROGRAM = 100000,
    NFS_PROGRAM = 100003,
    MOUNT_PROGRAM = 100005,
    NLM_PROGRAM = 100021,
    NSM_PROGRAM = 100024,
    NFSACL_PROGRAM = 100227
};

/*
 * Arguments are spelled one letter to an item: a digit for that many words, `o` for counted
 * bytes, `n` for a file name, `b` for a bitmap, and a capital for a union in union_arm().
 * Without a spelling, nothing after the operation can be decoded.
 */
struct operation {
    const char *name, *arguments;
};

static const struct operation portmap[] = {
    {"NULL", ""}, {"SET", ""}, {"UNSET", ""}, {"GETPORT", ""}, {"DUMP", ""}};

static const struct operation mount[] = {{"NULL", ""}, {"MNT", ""},     {"DUMP", ""},
                                         {"UMNT", ""}, {"UMNTALL", ""}, {"EXPORT", ""}};

/* TEST and UNLOCK go by NFSv4's names, so that one selector serves every version. */
static const struct operation nlm[] = {
    {"NULL", ""}, {"LOCKT", ""}, {"LOCK", ""}, {"CANCEL", ""}, {"LOCKU", ""}};

static const struct operation nsm[] = {{"NULL", ""}, {"STAT", ""}};

static const struct operation nfsacl[] = {{"NULL", ""}, {"GETACL", ""}, {"SETACL", ""}};

static const struct operation nfs3[] = {
    {"NULL", ""},      {"GETATTR", ""}, {"SETATTR", ""},     {"LOOKUP", "on"}, {"ACCESS", ""},
    {"READLINK", ""},  {"READ", ""},    {"WRITE", ""},       {"CREATE", "on"}, {"MKDIR", "on"},
    {"SYMLINK", "on"}, {"MKNOD", "on"}, {"REMOVE", "on"},    {"RMDIR", "on"},  {"RENAME", "on"},
    {"LINK", "oon"},   {"READDIR", ""}, {"READDIRPLUS", ""}, {"FSSTAT", ""},   {"FSINFO", ""},
    {"PATHCONF", ""},  {"COMMIT", ""},
};

static const struct operation nfs4[] = {
    [3] = {"ACCESS", "1"},
    [4] = {"CLOSE", "5"},
    [5] = {"COMMIT", "3"},
    [6] = {"CREATE", "Tnbo"},
    [8] = {"DELEGRETURN", "4"},
    [9] = {"GETATTR", "b"},
    [10] = {"GETFH", ""},
    [11] = {"LINK", "n"},
    [12] = {"LOCK", "6L"},
    [13] = {"LOCKT", "7o"},
    [14] = {"LOCKU", "64"},
    [15] = {"LOOKUP", "n"},
    [16] = {"LOOKUPP", ""},
    [17] = {"NVERIFY", "bo"},
    [18] = {"OPEN", "5oHC"},
    [20] = {"OPEN_CONFIRM", "5"},
    [21] = {"OPEN_DOWNGRADE", "7"},
    [22] = {"PUTFH", "o"},
    [23] = {"PUTPUBFH", ""},
    [24] = {"PUTROOTFH", ""},
    [25] = {"READ", "7"},
    [26] = {"READDIR", "6b"},
    [27] = {"READLINK", ""},
    [28] = {"REMOVE", "n"},
    [29] = {"RENAME", "no"},
    [30] = {"RENEW", "2"},
    [31] = {"RESTOREFH", ""},
    [32] = {"SAVEFH", ""},
    [33] = {"SECINFO", "n"},
    [34] = {"SETATTR", "4bo"},
    [35] = {"SETCLIENTID", "2o1oo1"},
    [36] = {"SETCLIENTID_CONFIRM", "4"},
    [37] = {"VERIFY", "bo"},
    [38] = {"WRITE", "7o"},
    [39] = {"RELEASE_LOCKOWNER", "2o"},
    [41] = {"BIND_CONN_TO_SESSION", "6"},
    [42] = {"EXCHANGE_ID", NULL},
    [43] = {"CREATE_SESSION", NULL},
    [44] = {"DESTROY_SESSION", "4"},
    [45] = {"FREE_STATEID", "4"},
    [52] = {"SECINFO_NO_NAME", "1"},
    [53] = {"SEQUENCE", "8"},
    [55] = {"TEST_STATEID", NULL},
    [57] = {"DESTROY_CLIENTID", "2"},
    [58] = {"RECLAIM_COMPLETE", "1"},
    [59] = {"ALLOCATE", "8"},
    [60] = {"COPY", "863"},
    [62] = {"DEALLOCATE", "8"},
    [69] = {"SEEK", "7"},
    [71] = {"CLONE", "86"},
    [72] = {"GETXATTR", "o"},
    [73] = {"SETXATTR", "1oo"},
    [74] = {"LISTXATTRS", "3"},
    [75] = {"REMOVEXATTR", "o"},
};

struct reader {
    const uint8_t *next;
    size_t left;
    bool ended, sealed;
    struct call *call;
};

uint32_t word_at(const uint8_t *bytes)
{
    return (uint32_t)bytes[0] << 24 | (uint32_t)bytes[1] << 16 | (uint32_t)bytes[2] << 8 | bytes[3];
}

static const uint8_t *take(struct reader *reader, uint64_t size)
{
    const uint8_t *start = reader->next;

    size = (size + 3) & ~UINT64_C(3);
    if (reader->ended || size > reader->left) {
        reader->ended = true;
        return NULL;
    }
    reader->next += size;
    reader->left -= size;
    return start;
}

static uint32_t take_word(struct reader *reader)
{
    const uint8_t *bytes = take(reader, 4);

    return bytes ? word_at(bytes) : 0;
}

static void take_name(struct reader *reader)
{
    size_t size = take_word(reader);
    const uint8_t *bytes = take(reader, size);

    if (!bytes || size * 2 >= sizeof(reader->call->name))
        return;
    for (size_t i = 0; i < size; i++) {
        reader->call->name[i * 2] = "0123456789abcdef"[bytes[i] >> 4];
        reader->call->name[i * 2 + 1] = "0123456789abcdef"[bytes[i] & 15];
        reader->call->name[i * 2 + 2] = '\0';
    }
}

/* The spelling of the arm that a union's discriminant selects. */
static const char *union_arm(char letter, uint32_t choice)
{
    static const char *const create_modes[] = {"bo", "bo", "2", "2bo"};
    static const char *const claims[] = {"n", "1", "4n", "n", "", "4", ""};

    switch (letter) {
    case 'T': /* createtype4 */
        return choice == 5 ? "o" : choice == 3 || choice == 4 ? "2" : "";
    case 'L': /* locker4 */
        return choice ? "8o" : "5";
    case 'H': /* openflag4 */
        return choice ? "M" : "";
    case 'M': /* createhow4 */
        return choice < COUNT(create_modes) ? create_modes[choice] : NULL;
    case 'C': /* open_claim4 */
        return choice < COUNT(claims) ? claims[choice] : NULL;
    default:
        return NULL;
    }
}

static void skip(struct reader *reader, const char *spelling)
{
    if (!spelling) {
        reader->ended = true;
        return;
    }
    for (; *spelling; spelling++) {
        if (*spelling >= '1' && *spelling <= '9')
            take(reader, (uint64_t)(*spelling - '0') * 4);
        else if (*spelling == 'o')
            take(reader, take_word(reader));
        else if (*spelling == 'b')
            take(reader, (uint64_t)take_word(reader) * 4);
        else if (*spelling == 'n')
            take_name(reader);
        else
            skip(reader, union_arm(*spelling, take_word(reader)));
    }
}

static void append(struct call *call, const char *text)
{
    strncat(call->signature, text, sizeof(call->signature) - strlen(call->signature) - 1);
}

static void decode_operation(struct reader *reader, const struct operation *table, size_t count,
                             uint32_t number)
{
    bool known = number < count && table[number].name;

    append(reader->call, known ? table[number].name : "UNKNOWN");
    skip(reader, known ? table[number].arguments : NULL);
}

/* Goes past the credential and the verifier, to the arguments. Those of krb5p cannot be read. */
static void skip_authentication(struct reader *reader)
{
    enum {
        RPCSEC_GSS = 6,
        INTEGRITY = 2,
        PRIVACY = 3
    };
    uint32_t flavor = take_word(reader), size = take_word(reader);
    const uint8_t *body = take(reader, size);
    uint32_t service = flavor == RPCSEC_GSS && body && size >= 16 ? word_at(body + 12) : 0;

    skip(reader, service == INTEGRITY ? "1o2" : "1o"); /* then a length and a sequence number */
    if (service == PRIVACY)
        reader->ended = reader->sealed = true;
}

static void decode_compound(struct reader *reader)
{
    if (reader->sealed)
        append(reader->call, "SEALED");
    skip(reader, "o1");
    uint32_t count = take_word(reader);

    for (uint32_t i = 0; i < count && !reader->ended; i++) {
        if (i > 0)
            append(reader->call, ",");
        if (i < COUNT(reader->call->operations) && reader->left >= 4)
            reader->call->operations[reader->call->operation_count++] = reader->next;
        decode_operation(reader, nfs4, COUNT(nfs4), take_word(reader));
    }
}

void decode_call(const uint8_t *message, size_t size, struct call *call)
{
    struct reader reader = {.next = message, .left = size, .call = call};

    skip(&reader, "3");
    uint32_t program = take_word(&reader);
    uint32_t version = take_word(&reader);
    uint32_t procedure = take_word(&reader);
    skip_authentication(&reader);

    call->signature[0] = '\0';
    call->operation_count = 0;
    memcpy(call->name, "-", 2);
    if (program == PORTMAP_PROGRAM) {
        append(call, "portmap:");
        decode_operation(&reader, portmap, COUNT(portmap), procedure);
    } else if (program == MOUNT_PROGRAM) {
        append(call, "mount:");
        decode_operation(&reader, mount, COUNT(mount), procedure);
    } else if (program == NSM_PROGRAM) {
        append(call, "nsm:");
        decode_operation(&reader, nsm, COUNT(nsm), procedure);
    } else if (program == NLM_PROGRAM) {
        append(call, "nfs3-nlm:");
        decode_operation(&reader, nlm, COUNT(nlm), procedure);
    } else if (program == NFSACL_PROGRAM) {
        append(call, "nfs3-acl:");
        decode_operation(&reader, nfsacl, COUNT(nfsacl), procedure);
    } else if (program == NFS_PROGRAM && version == 3) {
        append(call, "nfs3:");
        decode_operation(&reader, nfs3, COUNT(nfs3), procedure);
    } else if (program == NFS_PROGRAM && version == 4 && procedure == 1) {
        append(call, "nfs4:");
        decode_compound(&reader);
    } else {
        append(call, program == NFS_PROGRAM && version == 4 ? "nfs4:NULL" : "other:UNKNOWN");
    }
}
