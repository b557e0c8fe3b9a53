local_backend = declare_dependency(
  link_with: static_library(
    'local',
    files(
      'attributes.c',
      'call.c',
      'descriptors.c',
      'files.c',
      'identity.c',
      'listing.c',
      'local.c',
      'locks.c',
      'names.c',
      'pool.c',
      'ranges.c',
      'resolve.c',
      'writeout.c',
    ),
    dependencies: base,
  ),
  dependencies: base,
)
