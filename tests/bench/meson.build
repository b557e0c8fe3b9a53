# The benchmark's two floors.
executable('bare-nfs', 'bare_nfs.c', dependencies: dependency('libnfs'))
executable('null-fs', 'null_fs.c', dependencies: dependency('fuse3'))
