install_man('briskctl.1', 'umount.fuse.briskfs.8')
