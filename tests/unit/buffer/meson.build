test(
  'buffer',
  executable(
    'test-buffer',
    files('main.c', 'rig.c', 'test_link.c', 'test_random.c', 'test_reads.c', 'test_writes.c'),
    dependencies: [buffer_backend, cmocka],
  ),
  suite: 'unit',
  timeout: 300,
)
