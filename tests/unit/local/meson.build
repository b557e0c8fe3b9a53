test(
  'local',
  executable(
    'test-local',
    files('rig.c', 'test_local.c'),
    dependencies: [local_backend, cmocka],
  ),
  suite: 'unit',
  timeout: 300,
)
