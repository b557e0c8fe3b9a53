/* Well-formed, successful results, so that the fuzzer starts past the first checks. */
#include "../lab/relay/relay.h"
#include "fake_server.h"
#include "nfs3/internal.h"
#include "nfs4/attributes.h"

#include <arpa/inet.h>

static void put(struct wire *wire, uint32_t word)
{
    if (wire->count < REPLY_WORDS_MAX)
        wire->words[wire->count++] = htonl(word);
}

static void put_attributes4(struct wire *wire, uint64_t wanted);

/*
 * A digit is that word. The letters are s, a string or a handle; m, a limit; r, all rights; a, all
 * bits; t, a type; f, a fattr3; and F, a fattr4 with what is `wanted`.
 */
static void put_all(struct wire *wire, const char *layout, uint64_t wanted)
{
    for (; *layout; layout++) {
        if (*layout == 's') {
            put(wire, 4);
            put(wire, 0x31323334);
        } else if (*layout == 'm') {
            put(wire, 65536);
        } else if (*layout == 'r') {
            put(wire, 0x3f);
        } else if (*layout == 'a') {
            put(wire, UINT32_MAX);
        } else if (*layout == 't') {
            put(wire, wire->file_type);
        } else if (*layout == 'f') {
            put_all(wire, "t7100 04 04 00 01 05 10 10 10", 0);
        } else if (*layout == 'F' && wanted) {
            put_attributes4(wire, wanted);
        } else if (*layout != ' ') {
            put(wire, *layout - '0');
        }
    }
}

static const char *attribute_layout(unsigned attribute)
{
    switch (attribute) {
    case FATTR4_SUPPORTED_ATTRS:
        return "3aaa";
    case FATTR4_TYPE:
        return "t";
    case FATTR4_FH_EXPIRE_TYPE:
    case FATTR4_RDATTR_ERROR:
    case FATTR4_CASE_INSENSITIVE:
        return "0";
    case FATTR4_LEASE_TIME:
    case FATTR4_MAXNAME:
    case FATTR4_MODE:
    case FATTR4_NUMLINKS:
        return "9";
    case FATTR4_FSID:
        return "0101";
    case FATTR4_FILEHANDLE:
    case FATTR4_OWNER:
    case FATTR4_OWNER_GROUP:
        return "s";
    case FATTR4_TIME_ACCESS:
    case FATTR4_TIME_METADATA:
    case FATTR4_TIME_MODIFY:
        return "010";
    default:
        return "0m";
    }
}

static void put_attributes4(struct wire *wire, uint64_t wanted)
{
    put(wire, 2);
    put(wire, (uint32_t)wanted);
    put(wire, wanted >> 32);

    size_t length_at = wire->count;
    put(wire, 0);
    for (unsigned bit = 0; bit < 64; bit++)
        if (wanted >> bit & 1)
            put_all(wire, attribute_layout(bit), 0);
    if (length_at < wire->count)
        wire->words[length_at] = htonl(4 * (wire->count - length_at - 1));
}

static void put_compound(struct wire *wire, const struct rpc_writer *message)
{
    /* What follows the status, by operation number. */
    static const char *const layouts[] = {
        [3] = "rr",
        [4] = "1111",
        [5] = "01",
        [6] = "10102 0",
        [9] = "F",
        [10] = "s",
        [11] = "10102",
        [12] = "1111",
        [14] = "1111",
        [18] = "1111 10102 4 0 1 2222 0 000s",
        [20] = "1111",
        [21] = "1111",
        [25] = "1s",
        [26] = "01 1 03 sF 1 04 sF 0 1",
        [27] = "s",
        [28] = "10102",
        [29] = "10102 10102",
        [34] = "0",
        [35] = "01 01",
        [38] = "42 01",
        [42] = "01 1 0 0 01 s s 0",
        [43] = "1111 1 0 0mmm940 0mmm940",
        [53] = "1111 1 0 3 3 0",
        [55] = "1 0",
        [60] = "0 04 0 01 11",
        [69] = "0 04",
        [72] = "s",
        [73] = "10102",
        [74] = "01 2 ss 1",
        [75] = "10102",
    };

    struct call call;

    decode_call((const uint8_t *)message->bytes, message->used, &call);
    put_all(wire, "00", 0);
    put(wire, call.operation_count);
    for (size_t i = 0; i < call.operation_count; i++) {
        const char *start = (const char *)call.operations[i];
        struct rpc_reader operation = {start, message->bytes + message->used - start, false};
        uint32_t opcode = xdr_get_u32(&operation);

        put(wire, opcode);
        put(wire, NFS4_OK);
        xdr_take(&operation, opcode == V4_READDIR ? 24 : 0);
        if (opcode < ARRAY_SIZE(layouts) && layouts[opcode])
            put_all(wire, layouts[opcode], get_bitmap(&operation));
    }
}

static void put_acl_result(struct wire *wire, uint32_t procedure)
{
    /* Each entry is a tag, an id and rights. One ACL names a user, and the other only has a mask.
     */
    static const uint32_t acls[] = {5,      5, 32, 0,      4, 2, 9,      6, 1,      0, 6,
                                    4,      0, 4,  16,     0, 6, 4,      4, 0x1001, 0, 7,
                                    0x1004, 0, 5,  0x1010, 0, 5, 0x1020, 0, 0};

    put_all(wire, procedure == ACL_GET ? "0 1f r" : "0 1f", 0);
    for (size_t i = 0; procedure == ACL_GET && i < ARRAY_SIZE(acls); i++)
        put(wire, acls[i]);
}

#define RESULT3(procedure, layout) [NFS3_##procedure] = "0" layout

void plausible_reply(struct wire *wire, uint32_t program, uint32_t version, uint32_t procedure,
                     const struct rpc_writer *message)
{
    static const char *const results3[] = {
        [NFS3_NULL] = "",
        RESULT3(GETATTR, "f"),
        RESULT3(SETATTR, "0 1f"),
        RESULT3(LOOKUP, "s 1f 1f"),
        RESULT3(ACCESS, "1f r"),
        RESULT3(READLINK, "1f s"),
        RESULT3(READ, "1f 4 1 s"),
        RESULT3(WRITE, "0 1f 4 0 01"),
        RESULT3(CREATE, "1s 1f 0 1f"),
        RESULT3(MKDIR, "1s 1f 0 1f"),
        RESULT3(SYMLINK, "1s 1f 0 1f"),
        RESULT3(MKNOD, "0 0 0 0"),
        RESULT3(REMOVE, "0 1f"),
        RESULT3(RMDIR, "0 1f"),
        RESULT3(RENAME, "0 1f 0 1f"),
        RESULT3(LINK, "1f 0 1f"),
        RESULT3(READDIR, "1f 01 1 05 s 03 1 06 s 04 0 1"),
        RESULT3(READDIRPLUS, "1f 01 1 05 s 03 1f 1s 1 06 s 04 0 0 0 1"),
        RESULT3(FSSTAT, "1f 0m 0m 0m 0m 0m 0m 0"),
        RESULT3(FSINFO, "1f mmmmmmm 0m 01 0"),
        RESULT3(PATHCONF, "1f m m 1101"),
        RESULT3(COMMIT, "0 1f 01"),
    };

    if (program == MOUNT_PROGRAM)
        put_all(wire, "0 s 11", 0);
    else if (program == NLM_PROGRAM)
        put_all(wire, "s 0 1 7 s 00 09", 0); /* only a test that is denied reads past the status */
    else if (program == NSM_PROGRAM)
        put_all(wire, "0 1", 0);
    else if (program == ACL_PROGRAM)
        put_acl_result(wire, procedure);
    else if (version == 4)
        put_compound(wire, message);
    else
        put_all(wire, results3[procedure], 0);
}
