# No scriptlet touches a mount: an upgrade replaces the programs and leaves mounts running.
Name:           briskfs
Version:        0.1.0
Release:        1%{?dist}
Summary:        File system for slow NFS shares, with fast listing and removal
License:        MIT
Source0:        %{name}-%{version}.tar.gz

BuildRequires:  gcc
BuildRequires:  meson >= 0.56
BuildRequires:  pkgconfig(fuse3) >= 3.10
BuildRequires:  pkgconfig(gnutls) >= 3.6.5
BuildRequires:  pkgconfig(json-c)
BuildRequires:  pkgconfig(krb5)
BuildRequires:  pkgconfig(krb5-gssapi)
BuildRequires:  pkgconfig(libnfs)
BuildRequires:  pkgconfig(libnfsidmap)
BuildRequires:  pkgconfig(libsodium)
BuildRequires:  pkgconfig(mount)
Requires:       fuse3
Requires:       util-linux
Requires(post): grep sed
Requires(preun): sed

%description
briskfs mounts an NFS export or a local directory through FUSE. It keeps
directory listings consistent, fetches each one once for all its readers, and
overlaps the deletes of a large removal, so that unmodified ls and rm stay
fast across a slow link.

It takes the mount options of nfs(5), and works from fstab, autofs and systemd.
briskctl shows what a mount is doing, and prints metrics for Prometheus.

%prep
%setup -q

# Without meson's RPM macros, which not every system that has rpmbuild ships.
%build
CFLAGS="%{optflags}" LDFLAGS="%{?build_ldflags}" meson setup build --buildtype=plain \
    --prefix=%{_prefix} --libexecdir=%{_libexecdir}
ninja -C build %{?_smp_mflags} src/cli/briskfs src/cli/mount.briskfs src/control/briskctl \
    mount-helpers/umount.fuse.briskfs

%install
DESTDIR=%{buildroot} meson install -C build --no-rebuild
# /sbin is a link on systems that use RPM.
mkdir -p %{buildroot}%{_sbindir}
mv %{buildroot}/sbin/* %{buildroot}%{_sbindir}
install -m 644 README.md docs/*.md %{buildroot}%{_datadir}/doc/briskfs

%post
%{_libexecdir}/briskfs/prune-updatedb add || :

%triggerin -- plocate, mlocate
%{_libexecdir}/briskfs/prune-updatedb add || :

%preun
[ "$1" != 0 ] || %{_libexecdir}/briskfs/prune-updatedb remove || :

%files
%license LICENSE
%{_bindir}/briskctl
%{_bindir}/briskfs
%{_sbindir}/mount.briskfs
%{_sbindir}/mount.fuse.briskfs
%{_sbindir}/umount.fuse.briskfs
%{_libexecdir}/briskfs/
%{_datadir}/bash-completion/completions/brisk*
%doc %{_datadir}/doc/briskfs/
%{_mandir}/man[18]/*brisk*
