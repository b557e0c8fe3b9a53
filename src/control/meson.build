control_deps = [base, dependency('json-c', include_type: 'system')]
control_shared = static_library(
  'control-shared',
  files('mounts.c', 'protocol.c'),
  dependencies: control_deps,
)

control = declare_dependency(
  link_with: static_library(
    'control',
    files('report.c', 'server.c'),
    link_with: control_shared,
    dependencies: control_deps,
  ),
  dependencies: control_deps,
)
