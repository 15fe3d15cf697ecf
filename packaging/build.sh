#!/bin/sh
# build.sh BINARIES OUT
#
# Packs the cavvy and cavvyd in the folder BINARIES into a .deb for /usr and a tarball for
# /usr/local, both in the folder OUT, and prints their paths. MAINTAINER goes into the .deb.
set -eu
umask 022
here=$(cd "$(dirname "$0")" && pwd)
binaries=$1
out=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git -C "$here" log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

usr=$work/deb/usr
put() {
    install -D -m "$1" "$here/$2" "$usr/$3"
}
mkdir -p "$usr/bin" "$usr/share/man/man1"
for program in cavvy cavvyd; do
    strip -o "$usr/bin/$program" "$binaries/$program"
done
cavvy() {
    env -i "$usr/bin/cavvy" "$@"
}
version=$(cavvy --version | cut -d ' ' -f 2)

for manager in system user; do
    put 644 $manager/cavvyd.service lib/systemd/$manager/cavvyd.service
    put 644 $manager/cavvyd.socket lib/systemd/$manager/cavvyd.socket
done
put 644 system/cavvy-hub.service lib/systemd/system/cavvy-hub.service
put 644 system/hub.toml share/cavvy/hub.toml
put 644 system/sysusers.conf lib/sysusers.d/cavvy.conf
put 644 system/tmpfiles.conf lib/tmpfiles.d/cavvy.conf
put 644 system/config.toml share/cavvy/config.toml
put 644 apparmor share/cavvy/apparmor
put 755 drain share/cavvy/drain
put 755 setup share/cavvy/setup
put 755 teardown share/cavvy/teardown
"$here/docs.sh" "$usr/share/doc/cavvy"

cavvy manual "$usr/share/man/man1"
env -i "$usr/bin/cavvyd" --manual >"$usr/share/man/man1/cavvyd.1"
gzip -9n "$usr"/share/man/man1/*.1
complete() {
    mkdir -p "$usr/share/$(dirname "$2")"
    cavvy completions "$1" >"$usr/share/$2"
}
complete bash bash-completion/completions/cavvy
complete fish fish/vendor_completions.d/cavvy.fish
complete zsh zsh/vendor-completions/_cavvy

# The tarball has the same files, with their paths changed.
name=cavvy-$version-$(uname -m)-linux
cp -al "$usr" "$work/$name"
(
    cd "$work/$name"
    sed -i 's,/usr/bin/cavvyd,/usr/local/bin/cavvyd,; s,/usr/share/doc/cavvy,/usr/local/share/doc/cavvy,' \
        lib/systemd/system/* share/cavvy/apparmor share/cavvy/*.toml
    mv share/zsh/vendor-completions share/zsh/site-functions
)
tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" \
    -I "gzip -n -${COMPRESSION:-9}" -cf "$out/$name.tar.gz" "$name"

control=$work/deb/DEBIAN
mkdir "$control"
install -m 755 -t "$control" "$here/debian/postinst" "$here/debian/prerm" "$here/debian/postrm"
(cd "$work/deb" && find usr -type f -print0 | sort -z | xargs -0 md5sum) >"$control/md5sums"
architecture=$(dpkg --print-architecture)
# The newest version of glibc that the programs ask for.
glibc=$(objdump -p "$usr"/bin/* | sed -n 's/.* GLIBC_\([0-9.]*\)$/\1/p' | sort -V | tail -n 1)
maintainer=$(printf %s "${MAINTAINER:-cavvy <cavvy@example.com>}" | sed 's/[\\&/]/\\&/g')
# In Debian's order, a tilde puts a prerelease before its release.
sed "s/@VERSION@/$(echo "$version" | tr - '~')/; s/@ARCHITECTURE@/$architecture/; s/@GLIBC@/$glibc/
     s/@SIZE@/$(du -sk --apparent-size "$usr" | cut -f 1)/; s/@MAINTAINER@/$maintainer/" \
    "$here/debian/control" >"$control/control"
deb=$out/cavvy_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip "-z${COMPRESSION:-9}" --build "$work/deb" "$deb" >/dev/null
printf '%s\n' "$deb" "$out/$name.tar.gz"
