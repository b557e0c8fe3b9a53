base_deps = [threads, dependency('libsodium')]
base = declare_dependency(
  link_with: static_library(
    'base',
    files('alloc.c', 'backend.c', 'log.c', 'loop.c', 'offload.c', 'ranges.c', 'table.c', 'thread.c'),
    include_directories: includes,
    dependencies: base_deps,
  ),
  include_directories: includes,
  dependencies: base_deps,
)
