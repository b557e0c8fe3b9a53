# mount(8) looks for helpers in /sbin, and never in /usr/local/sbin.
helper_dir = get_option('prefix') in ['/usr', '/usr/local'] ? '/sbin' : get_option('sbindir')

# The parsers are pure, so that unit tests and fuzzers can use them alone.
cli_parser_sources = files('option_table.c', 'options.c', 'source.c')
cli_parsers = declare_dependency(
  link_with: static_library('cli_parsers', cli_parser_sources, dependencies: [base, core]),
  include_directories: include_directories('.'),
  dependencies: [base, core],
)

cli_deps = [cli_parsers, fuse_frontend, control, local_backend, nfs_backend]
cli = declare_dependency(
  link_with: static_library(
    'cli',
    files('access_probe.c', 'daemon.c', 'in_effect.c', 'plan.c', 'process.c'),
    dependencies: cli_deps,
  ),
  dependencies: cli_deps,
)

briskfs = executable('briskfs', 'briskfs.c', dependencies: cli, install: true)
mount_helper = executable(
  'mount.briskfs',
  files('mount_helper.c', 'mount_line.c', 'remount.c'),
  dependencies: [cli, control_client],
  install: true,
  install_dir: helper_dir,
)
if meson.version().version_compare('>= 0.61')
  install_symlink('mount.fuse.briskfs', pointing_to: 'mount.briskfs', install_dir: helper_dir)
else
  # `ninja uninstall` does not know of this one.
  meson.add_install_script(
    'sh',
    '-c',
    'ln -sf mount.briskfs "$DESTDIR$0/mount.fuse.briskfs"',
    get_option('prefix') / helper_dir,
  )
endif
