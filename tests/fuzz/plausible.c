/* Well-formed, successful results, so that the fuzzer starts past the first checks. */
#include "fake_server.h"

static void put(struct wire *wire, uint32_t word)
{
    if (wire->count < REPLY_WORDS_MAX)
        wire->words[wire->count++] = htonl(word);
}

static void put_attributes4(struct wire *wire, const bitmap4 *wanted);

/*
 * A digit is that word. The letters are s, a string or a handle; m, a limit; r, all rights; t, a
 * type; f, a fattr3; and F, a fattr4 with what is `wanted`.
 */
static void put_all(struct wire *wire, const char *layout, const bitmap4 *wanted)
{
    for (; *layout; layout++) {
        if (*layout == 's') {
            put(wire, 4);
            put(wire, 0x31323334);
        } else if (*layout == 'm') {
            put(wire, 65536);
        } else if (*layout == 'r') {
            put(wire, 0x3f);
        } else if (*layout == 't') {
            put(wire, wire->file_type);
        } else if (*layout == 'f') {
            put_all(wire, "t7100 04 04 00 01 05 10 10 10", NULL);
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

static void put_attributes4(struct wire *wire, const bitmap4 *wanted)
{
    put(wire, wanted->bitmap4_len);
    for (unsigned i = 0; i < wanted->bitmap4_len; i++)
        put(wire, wanted->bitmap4_val[i]);

    size_t length_at = wire->count;
    put(wire, 0);
    for (unsigned bit = 0; bit < 32 * wanted->bitmap4_len; bit++)
        if (wanted->bitmap4_val[bit / 32] >> (bit % 32) & 1)
            put_all(wire, attribute_layout(bit), NULL);
    if (length_at < wire->count)
        wire->words[length_at] = htonl(4 * (wire->count - length_at - 1));
}

static void put_compound(struct wire *wire, const COMPOUND4args *compound)
{
    /* What follows the status, by operation number. */
    static const char *const layouts[64] = {
        [3] = "rr",
        [4] = "1111",
        [5] = "01",
        [6] = "10102 0",
        [9] = "F",
        [10] = "s",
        [11] = "10102",
        [12] = "1111",
        [14] = "1111",
        [18] = "1111 10102 4 0 0",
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
    };

    put_all(wire, "00", NULL);
    put(wire, compound->argarray.argarray_len);
    for (unsigned i = 0; i < compound->argarray.argarray_len; i++) {
        const nfs_argop4 *operation = &compound->argarray.argarray_val[i];

        put(wire, operation->argop);
        put(wire, NFS4_OK);
        if (operation->argop < ARRAY_SIZE(layouts) && layouts[operation->argop])
            put_all(wire, layouts[operation->argop],
                    operation->argop == OP_READDIR
                        ? &operation->nfs_argop4_u.opreaddir.attr_request
                        : &operation->nfs_argop4_u.opgetattr.attr_request);
    }
}

#define RESULT3(procedure, layout) [NFS3_##procedure] = {layout, (zdrproc_t)zdr_##procedure##3res}

zdrproc_t plausible_reply(struct wire *wire, uint32_t program, uint32_t version, uint32_t procedure,
                          const void *arguments)
{
    static const struct {
        const char *layout;
        zdrproc_t codec;
    } results3[] = {
        [NFS3_NULL] = {"", (zdrproc_t)zdr_nfsstat3},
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

    if (program == MOUNT_PROGRAM) {
        put_all(wire, "0 s 11", NULL);
        return (zdrproc_t)zdr_mountres3;
    }
    if (version == NFS_V4) {
        put_compound(wire, arguments);
        return (zdrproc_t)zdr_COMPOUND4res;
    }
    put(wire, NFS3_OK);
    put_all(wire, results3[procedure].layout, NULL);
    return results3[procedure].codec;
}
