libnfs = dependency('libnfs')

# libnfs's version numbers differ between its build systems, so look for the features.
libnfs_prefix = '''
#include <netinet/in.h>
#include <stdint.h>
#include <sys/time.h>
#include <nfsc/libnfs.h>
#include <nfsc/libnfs-raw.h>
'''
libnfs_features = []
foreach feature : [
  ['SESSIONS', 'nfsc/libnfs-raw-nfs4.h', 'zdr_EXCHANGE_ID4args'],
  ['LARGE_COMPOUNDS', 'nfsc/libnfs-raw.h', 'rpc_nfs4_compound_async2'],
  ['LARGE_COMPOUNDS', 'nfsc/libnfs-raw.h', 'rpc_nfs4_compound_task2'],
  ['HASH_SIZE', 'nfsc/libnfs-raw.h', 'rpc_set_hash_size'],
]
  if cc.has_header_symbol(
    feature[1],
    feature[2],
    prefix: libnfs_prefix,
    args: '-D_GNU_SOURCE',
    dependencies: libnfs,
  )
    libnfs_features += '-DLIBNFS_HAS_' + feature[0]
  endif
endforeach

# For code that includes the headers under this directory.
nfs_internals = declare_dependency(
  include_directories: include_directories('.'),
  compile_args: libnfs_features,
  dependencies: [base, libnfs],
)

subdir('nfs4')

# All but the transport, which the fuzzer replaces.
nfs_protocol_sources = nfs4_sources + files(
  'nfs3/attributes.c',
  'nfs3/backend.c',
  'nfs3/create.c',
  'nfs3/data.c',
  'nfs3/list.c',
  'nfs3/mount.c',
  'nfs3/remove.c',
  'nfs3/request.c',
  'rpc/common.c',
  'rpc/identity.c',
  'rpc/libnfs.c',
  'rpc/xdr.c',
)

nfs_library = static_library(
  'nfs_backend',
  nfs_protocol_sources,
  files(
    'nfs.c',
    'rpc/channel.c',
    'rpc/client.c',
    'rpc/connection.c',
    'rpc/portmap.c',
    'rpc/report.c',
  ),
  # libnfs's results share their first fields, and are read through one type.
  c_args: '-fno-strict-aliasing',
  dependencies: [nfs_internals, buffer_backend],
)
nfs_backend = declare_dependency(
  link_with: nfs_library,
  dependencies: [base, libnfs, buffer_backend],
)
