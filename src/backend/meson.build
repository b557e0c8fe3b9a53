nfs_libraries = [dependency('libnfs'), dependency('libnfsidmap'), gssapi]
if gssapi.found()
  nfs_libraries += dependency('krb5')
endif

# For code that includes the headers under this directory.
nfs_internals = declare_dependency(
  include_directories: include_directories('.'),
  dependencies: [base, nfs_libraries],
)

subdir('nfs4')
subdir('nlm')
subdir('rpc/gss')

# All but the transport and the lock journal, which the fuzzer of replies replaces.
nfs_protocol_sources = nfs4_sources + nlm_sources + files(
  'nfs3/acl.c',
  'nfs3/acl_format.c',
  'nfs3/attributes.c',
  'nfs3/backend.c',
  'nfs3/create.c',
  'nfs3/data.c',
  'nfs3/list.c',
  'nfs3/mount.c',
  'nfs3/procedures.c',
  'nfs3/remove.c',
  'nfs3/request.c',
  'rpc/birthmark.c',
  'rpc/codecs.c',
  'rpc/common.c',
  'rpc/flavours.c',
  'rpc/identity.c',
  'rpc/resend.c',
  'rpc/xdr.c',
)

tls_sources = files('rpc/tls_absent.c')
if gnutls.found()
  tls_sources = files('rpc/tls.c', 'rpc/tls_keys.c', 'rpc/tls_words.c')
endif

nfs_library = static_library(
  'nfs_backend',
  nfs_protocol_sources,
  nlm_journal_sources,
  gss_sources,
  tls_sources,
  files(
    'nfs.c',
    'rpc/authenticate.c',
    'rpc/channel.c',
    'rpc/client.c',
    'rpc/connection.c',
    'rpc/host.c',
    'rpc/message.c',
    'rpc/portmap.c',
    'rpc/record.c',
    'rpc/report.c',
    'rpc/socket.c',
    'rpc/starttls.c',
    'rpc/tls_config.c',
  ),
  dependencies: [nfs_internals, buffer_backend, gnutls],
)
nfs_backend = declare_dependency(
  link_with: nfs_library,
  dependencies: [base, nfs_libraries, buffer_backend],
)
