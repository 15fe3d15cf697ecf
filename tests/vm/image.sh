#!/bin/sh
# Builds the guest into the folder $1: Debian 12 with systemd, cgroup v2 and Linux 6.1.
# It gives root.img, vmlinuz and initrd.img. The packages come from this machine's Debian mirror,
# or from DEBIAN_MIRROR.
set -eu
PATH=$PATH:/usr/sbin:/sbin
out=$1
# apt expands this, not the shell.
# shellcheck disable=SC2016
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)}
if [ -z "$mirror" ]; then
    echo "apt knows no Debian mirror: run apt-get update, or set DEBIAN_MIRROR" >&2
    exit 1
fi
# Only root can give the guest's files their owners.
[ "$(id -u)" = 0 ] || exec sudo env DEBIAN_MIRROR="$mirror" "$0" "$out"

tree=$(mktemp -d "$out/tree.XXXXXX")
trap 'rm -rf --one-file-system "$tree"' EXIT
chmod 755 "$tree"
mmdebstrap --quiet --variant=apt --architectures=amd64 \
    --include=systemd,systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,apparmor \
    --include=linux-image-cloud-amd64,jq,procps \
    bookworm "$tree" "deb $mirror bookworm main"
chroot "$tree" useradd --create-home --uid 1000 tester

# The second disk is a tar file, so that a new build or scenario needs no new image.
cat >"$tree/etc/systemd/system/scenarios.service" <<'UNIT'
[Unit]
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=oneshot
ExecStart=/bin/tar -xf /dev/vdb -C /opt
ExecStart=/bin/bash /opt/guest.sh
StandardOutput=file:/dev/ttyS1
StandardError=inherit
UNIT
ln -s ../scenarios.service "$tree/etc/systemd/system/multi-user.target.wants/"
echo '/dev/vda / ext4 defaults 0 0' >"$tree/etc/fstab"

install -m 644 "$tree"/boot/vmlinuz-* "$out/vmlinuz"
install -m 644 "$tree"/boot/initrd.img-* "$out/initrd.img"
mkfs.ext4 -q -F -d "$tree" "$out/root.part" 2G
chmod 644 "$out/root.part"
mv "$out/root.part" "$out/root.img"
