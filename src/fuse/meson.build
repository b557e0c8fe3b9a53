mount_table_deps = [base, dependency('mount', include_type: 'system')]
mount_table = declare_dependency(
  link_with: static_library('mount_table', files('mount_table.c'), dependencies: mount_table_deps),
  dependencies: mount_table_deps,
)

fuse_deps = [base, mount_table, dependency('fuse3', version: '>= 3.10')]
fuse_frontend = declare_dependency(
  link_with: static_library(
    'fuse_frontend',
    files(
      'activity.c',
      'busy_names.c',
      'callers.c',
      'detach_all.c',
      'exchange.c',
      'handlers.c',
      'identity.c',
      'interrupts.c',
      'mount.c',
      'notices.c',
      'passthrough.c',
      'proc.c',
      'session.c',
      'wire.c',
    ),
    dependencies: fuse_deps,
  ),
  dependencies: fuse_deps,
)
