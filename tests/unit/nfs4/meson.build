test(
  'nfs4 replies',
  executable('test_replies', 'test_replies.c', dependencies: [cmocka, nfs_backend, nfs_internals]),
  suite: 'unit',
)
