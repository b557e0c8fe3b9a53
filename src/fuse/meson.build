fuse_deps = [base, dependency('fuse3', version: '>= 3.14')]
fuse_frontend = declare_dependency(
  link_with: static_library(
    'fuse_frontend',
    files(
      'busy_names.c',
      'callers.c',
      'exchange.c',
      'handlers.c',
      'identity.c',
      'interrupts.c',
      'mount.c',
      'mount_table.c',
      'notices.c',
      'proc.c',
      'session.c',
      'wire.c',
    ),
    dependencies: fuse_deps,
  ),
  dependencies: fuse_deps,
)
