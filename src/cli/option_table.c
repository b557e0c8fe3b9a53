/* The one table of options. docs/options.md says what each does, and a test keeps the two in step.
 */
#include "option_table.h"

#include "briskfs/core.h"
#include "briskfs/nfs.h"

#include <errno.h>
#include <linux/mount.h>
#include <sys/socket.h>

#define HONOURED(words, kind) .spellings = (words), .verdict = VERDICT_HONOURED, .effect = (kind)
#define SETS(words, what, constant)                                                                \
    HONOURED(words, EFFECT_CONSTANT), .setting = SETTING_##what, .value = (constant)
#define NUMBER(words, what, least, greatest)                                                       \
    HONOURED(words, EFFECT_NUMBER), .setting = SETTING_##what, .value = (least), .most = (greatest)
#define FLAGS(words, set, cleared)                                                                 \
    HONOURED(words, EFFECT_MOUNT_FLAG), .value = (set), .most = (cleared)
#define ACCEPTED(words) .spellings = (words), .verdict = VERDICT_ACCEPTED
#define REFUSED(words, why) .spellings = (words), .verdict = VERDICT_REFUSED, .remedy = (why)

#define ATIME_FLAGS (MS_NOATIME | MS_RELATIME | MS_STRICTATIME)
#define USE_THE_KERNEL                                                                             \
    "mount the share with the kernel's client, and give that directory as the source"
#define NO_TLS "this build has no TLS; " USE_THE_KERNEL

const struct cli_option_row option_rows[] = {
    /* briskfs's own */
    {SETS("delete=pipelined", DELETE, DELETE_PIPELINED)},
    {SETS("delete=sync", DELETE, DELETE_SYNC)},
    {SETS("delete=eager", DELETE, DELETE_EAGER)},
    {REFUSED("delete=", "use delete=pipelined, delete=sync or delete=eager")},
    {SETS("create=sync", CREATE, CREATE_SYNC)},
    {SETS("create=eager", CREATE, CREATE_EAGER)},
    {REFUSED("create=", "use create=sync or create=eager")},
    {SETS("prefetch=on", PREFETCH, true)},
    {SETS("prefetch=off", PREFETCH, false)},
    {REFUSED("prefetch=", "use prefetch=on or prefetch=off")},
    {SETS("permissions=auto", PERMISSIONS, PERMISSIONS_AUTO)},
    {SETS("permissions=kernel", PERMISSIONS, PERMISSIONS_KERNEL)},
    {SETS("permissions=server", PERMISSIONS, PERMISSIONS_SERVER)},
    {REFUSED("permissions=", "use permissions=auto, kernel or server")},
    {HONOURED("cache_size=", EFFECT_SIZE), .setting = SETTING_CACHE_SIZE, .value = 64 << 10,
     .most = UINT64_C(1) << 44},
    {NUMBER("max_inflight=", MAX_INFLIGHT, 1, 65536)},
    {NUMBER("shutdown_timeout=", SHUTDOWN_TIMEOUT, 1, INT32_MAX)},
    {SETS("xattr", XATTR, true)},
    {SETS("noxattr", XATTR, false)},
    {SETS("passthrough", PASSTHROUGH, true)},
    {SETS("nopassthrough", PASSTHROUGH, false)},
    {SETS("single_connection", SINGLE_CONNECTION, true)},
    {SETS("debug", DEBUG, true)},

    /* nfs(5): protocol and transport */
    {SETS("vers=3 nfsvers=3 v3", VERSION, VERSION_3)},
    {SETS("vers=4 nfsvers=4 v4", VERSION, VERSION_4)},
    {SETS("vers=4.0 nfsvers=4.0 v4.0", VERSION, VERSION_4_0)},
    {SETS("vers=4.1 nfsvers=4.1 v4.1", VERSION, VERSION_4_1)},
    {SETS("vers=4.2 nfsvers=4.2 v4.2", VERSION, VERSION_4_2)},
    {REFUSED("vers= nfsvers= v2", "briskfs speaks NFS 3, 4.0, 4.1 and 4.2; use vers=4 or vers=3")},
    {SETS("minorversion=0", MINOR_VERSION, 0)},
    {SETS("minorversion=1", MINOR_VERSION, 1)},
    {SETS("minorversion=2", MINOR_VERSION, 2)},
    {REFUSED("minorversion=", "briskfs speaks NFS 4.0, 4.1 and 4.2; use 0, 1 or 2, or drop it")},
    {SETS("tcp", FAMILY, AF_UNSPEC)},
    {SETS("proto=tcp", FAMILY, AF_INET)},
    {SETS("proto=tcp6", FAMILY, AF_INET6)},
    {REFUSED("udp rdma notcp proto=",
             "briskfs speaks only TCP; use proto=tcp, or " USE_THE_KERNEL)},
    {NUMBER("port=", PORT, 0, UINT16_MAX)},
    {NUMBER("mountport=", MOUNT_PORT, 0, UINT16_MAX)},
    {ACCEPTED("mountproto=tcp mountproto=tcp6 mountproto=udp mountproto=udp6 mountvers=3 noudp")},
    {REFUSED("mountproto= mountvers= mounthost=",
             "briskfs asks the NFS server itself, with MOUNT 3 over TCP; drop it, or use vers=4")},
    {ACCEPTED("addr= mountaddr= clientaddr=")},
    {SETS("resvport", SOURCE_PORT, PORT_RESERVED)},
    {SETS("noresvport", SOURCE_PORT, PORT_ANY)},
    {NUMBER("nconnect=", NCONNECT, 1, 16)},
    {ACCEPTED("max_connect= notrunkdiscovery nomigration")},
    {REFUSED("trunkdiscovery migration",
             "briskfs stays with one server address; drop it, or " USE_THE_KERNEL)},
    {HONOURED("sec=", EFFECT_FLAVOURS), .setting = SETTING_FLAVOURS,
     .remedy = HAVE_KERBEROS ? "use sec=sys, krb5, krb5i or krb5p"
                             : "this build has no Kerberos; use sec=sys, or " USE_THE_KERNEL},
    {SETS("xprtsec=none", XPRTSEC, XPRTSEC_NONE)},
    {SETS("xprtsec=tls", XPRTSEC, XPRTSEC_TLS), .is_not_built = !HAVE_TLS, .remedy = NO_TLS},
    {SETS("xprtsec=mtls", XPRTSEC, XPRTSEC_MTLS), .is_not_built = !HAVE_TLS, .remedy = NO_TLS},
    {REFUSED("xprtsec=", "use xprtsec=none, tls or mtls")},
    {REFUSED("tls iam accesspoint=", "that is for Amazon's mount helper; " USE_THE_KERNEL)},

    /* nfs(5): failures */
    {SETS("hard", SOFT_ERROR, 0)},
    {SETS("soft", SOFT_ERROR, EIO)},
    {SETS("softerr", SOFT_ERROR, ETIMEDOUT)},
    {NUMBER("timeo=", TIMEO, 1, INT32_MAX)},
    {NUMBER("retrans=", RETRANS, 0, INT32_MAX)},
    {NUMBER("retry=", RETRY, 0, 10000000)},
    {SETS("bg", BACKGROUND, true)},
    {SETS("fg", BACKGROUND, false)},
    {ACCEPTED("intr nointr nosoftreval fatal_neterrors=default fatal_neterrors=none")},
    {REFUSED("softreval", "briskfs never serves attributes older than acregmax; drop it")},
    {REFUSED("fatal_neterrors=", "briskfs treats all network errors alike; use soft")},

    /* nfs(5): data and caching */
    {NUMBER("rsize=", RSIZE, 0, UINT32_MAX)},
    {NUMBER("wsize=", WSIZE, 0, UINT32_MAX)},
    {SETS("write=lazy write=eager", WAIT_FOR_WRITES, false)},
    {SETS("write=wait", WAIT_FOR_WRITES, true)},
    {REFUSED("write=", "use write=lazy, write=eager or write=wait")},
    {SETS("ac", NOAC, false)},
    {SETS("noac", NOAC, true)},
    {NUMBER("acregmin=", ACREGMIN, 0, INT32_MAX)},
    {NUMBER("acregmax=", ACREGMAX, 0, INT32_MAX)},
    {NUMBER("acdirmin=", ACDIRMIN, 0, INT32_MAX)},
    {NUMBER("acdirmax=", ACDIRMAX, 0, INT32_MAX)},
    {HONOURED("actimeo=", EFFECT_ALL_TIMES), .most = INT32_MAX},
    {SETS("cto", NOCTO, false)},
    {SETS("nocto", NOCTO, true)},
    {SETS("lookupcache=all", LOOKUP_CACHE, LOOKUP_CACHE_ALL)},
    {SETS("lookupcache=pos lookupcache=positive", LOOKUP_CACHE, LOOKUP_CACHE_POSITIVE)},
    {SETS("lookupcache=none", LOOKUP_CACHE, LOOKUP_CACHE_NONE)},
    {REFUSED("lookupcache=", "use lookupcache=all, positive or none")},
    {SETS("rdirplus rdirplus=force", NO_RDIRPLUS, false)},
    {SETS("nordirplus rdirplus=none", NO_RDIRPLUS, true)},
    {REFUSED("rdirplus=", "use rdirplus or nordirplus")},
    {ACCEPTED("sharecache nosharecache nofsc alignwrite noalignwrite")},
    {REFUSED("fsc fsc=", "briskfs has no cache on disk; drop it, or " USE_THE_KERNEL)},
    {SETS("acl", ACL, ACL_ON)},
    {SETS("noacl", ACL, ACL_OFF)},
    {ACCEPTED("posix noposix namlen= bsize=")},

    /* nfs(5): locks and the rest */
    {SETS("lock", NOLOCK, false)},
    {SETS("nolock", NOLOCK, true)},
    {SETS("local_lock=none", LOCAL_LOCKS, 0)},
    {SETS("local_lock=all", LOCAL_LOCKS, LOCAL_POSIX_LOCKS | LOCAL_FLOCKS)},
    {SETS("local_lock=posix", LOCAL_LOCKS, LOCAL_POSIX_LOCKS)},
    {SETS("local_lock=flock", LOCAL_LOCKS, LOCAL_FLOCKS)},
    {REFUSED("local_lock=", "use local_lock=none, posix, flock or all")},
    {SETS("sloppy", SLOPPY, true)},

    /* mount(8) */
    {FLAGS("ro", MS_RDONLY, 0)},
    {FLAGS("rw", 0, MS_RDONLY)},
    {FLAGS("nosuid", MS_NOSUID, 0)},
    {FLAGS("suid", 0, MS_NOSUID)},
    {FLAGS("nodev", MS_NODEV, 0)},
    {FLAGS("dev", 0, MS_NODEV)},
    {FLAGS("noexec", MS_NOEXEC, 0)},
    {FLAGS("exec", 0, MS_NOEXEC)},
    {FLAGS("sync", MS_SYNCHRONOUS, 0)},
    {FLAGS("async", 0, MS_SYNCHRONOUS)},
    {FLAGS("dirsync", MS_DIRSYNC, 0)},
    {FLAGS("nosymfollow", MS_NOSYMFOLLOW, 0)},
    {FLAGS("symfollow", 0, MS_NOSYMFOLLOW)},
    {FLAGS("noatime", MS_NOATIME, ATIME_FLAGS)},
    {FLAGS("atime", 0, MS_NOATIME)},
    {FLAGS("relatime", MS_RELATIME, ATIME_FLAGS)},
    {FLAGS("norelatime", 0, MS_RELATIME)},
    {FLAGS("strictatime", MS_STRICTATIME, ATIME_FLAGS)},
    {FLAGS("nostrictatime", 0, MS_STRICTATIME)},
    {FLAGS("nodiratime", MS_NODIRATIME, 0)},
    {FLAGS("diratime", 0, MS_NODIRATIME)},
    {HONOURED("context= fscontext= defcontext= rootcontext=", EFFECT_LABEL)},
    {SETS("_netdev", NETDEV, true)},
    {ACCEPTED("defaults auto noauto nofail comment= x- X- helper= uhelper=")},
    {ACCEPTED("user user= nouser users nousers owner noowner group nogroup")},
    {ACCEPTED("lazytime nolazytime iversion noiversion silent loud nomand seclabel")},
    {REFUSED("mand", "Linux has no mandatory locks any more; drop it")},
    {SETS("remount", REMOUNT, true)},
    {REFUSED("bind rbind move shared rshared slave rslave private rprivate unbindable runbindable",
             "that is mount(8)'s job; mount first, and then give it to mount")},

    /* FUSE */
    {SETS("allow_other", ALLOW_OTHER, true)},
    {SETS("default_permissions", DEFAULT_PERMISSIONS, true)},
    {ACCEPTED("nonempty user_id= group_id=")},
    {REFUSED("allow_root", "use allow_other; permissions are checked for every user")},
    {REFUSED("auto_unmount", "it would expose the bare directory after a crash; drop it, since "
                             "mounting again clears a dead mount")},
    {REFUSED("uid= gid= umask=", "briskfs shows the source's own owners and modes; drop it")},
};

const size_t option_row_count = ARRAY_SIZE(option_rows);
