test(
  'rpc',
  executable('test_rpc', 'test_rpc.c', dependencies: [cmocka, nfs_backend, nfs_internals]),
  suite: 'unit',
)
