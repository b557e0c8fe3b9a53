executable(
  'umount.fuse.briskfs',
  'umount.c',
  dependencies: control_client,
  install: true,
  install_dir: helper_dir,
)

install_subdir('examples', install_dir: get_option('datadir') / 'doc/briskfs')
install_data(
  'completion/briskctl.bash',
  'completion/briskfs.bash',
  rename: ['briskctl', 'briskfs'],
  install_dir: get_option('datadir') / 'bash-completion/completions',
)
install_data(
  'prune-updatedb',
  install_dir: get_option('libexecdir') / 'briskfs',
  install_mode: 'rwxr-xr-x',
)
