buffer_backend = declare_dependency(
  link_with: static_library(
    'buffer',
    files('buffer.c', 'files.c', 'flush.c', 'reads.c', 'tickets.c', 'window.c', 'writes.c'),
    dependencies: base,
  ),
  dependencies: base,
)
