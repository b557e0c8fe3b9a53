project(
  'briskfs',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 0.56',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-D_FILE_OFFSET_BITS=64',
  '-DBRISKFS_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments(
    '-Wshadow',
    '-Wformat=2',
    '-Wmissing-prototypes',
    '-Wstrict-prototypes',
    '-Wvla',
  ),
  language: 'c',
)
# musl gives each thread this much stack, and 128 KiB without it. glibc goes by ulimit -s.
add_project_link_arguments('-Wl,-z,stack-size=2097152', language: 'c')

gssapi = dependency('krb5-gssapi', required: get_option('kerberos'))
gnutls = dependency('gnutls', version: '>= 3.6.5', required: get_option('tls'))
add_project_arguments(
  '-DHAVE_KERBEROS=@0@'.format(gssapi.found().to_int()),
  '-DHAVE_TLS=@0@'.format(gnutls.found().to_int()),
  language: 'c',
)

includes = include_directories('include')
threads = dependency('threads')

subdir('src/base')
subdir('src/core')
subdir('src/backend/buffer')
subdir('src/backend/local')
subdir('src/backend')
subdir('src/fuse')
subdir('src/control')
subdir('src/cli')
subdir('mount-helpers')
subdir('docs/man')
subdir('tests')
