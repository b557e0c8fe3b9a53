install_man('briskctl.1', 'umount.fuse.briskfs.8')
install_man('briskfs.8', 'mount.briskfs.8', 'mount.fuse.briskfs.8')
