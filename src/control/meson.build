control_deps = [base, mount_table, dependency('json-c', include_type: 'system')]
control_shared = static_library(
  'control-shared',
  files('protocol.c'),
  dependencies: control_deps,
)

control = declare_dependency(
  link_with: static_library(
    'control',
    files(
      'census.c',
      'client.c',
      'commands.c',
      'guests.c',
      'listeners.c',
      'probe.c',
      'report.c',
      'server.c',
    ),
    link_with: control_shared,
    dependencies: control_deps,
  ),
  dependencies: control_deps,
)

control_client = declare_dependency(
  link_with: static_library(
    'control-client',
    files('connection.c', 'locate.c', 'waiting.c'),
    link_with: control_shared,
    dependencies: control_deps,
  ),
  include_directories: include_directories('.'),
  dependencies: control_deps,
)

briskctl = executable(
  'briskctl',
  files('briskctl.c', 'metrics.c', 'status.c', 'top.c', 'top_text.c', 'unmounted.c'),
  dependencies: control_client,
  install: true,
)
