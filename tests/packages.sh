#!/bin/sh
# Installs the Debian packages that the build, the tests and the demo need, if any is missing.
# With `bench`, `fuzz`, `projects`, `slow` or `vm`, also those of the make target that ends in that word.
set -eu

missing=
need() {
    command -v "$1" >/dev/null || missing="$missing $2"
}
need cc build-essential
need make make
# LiteLLM is installed into a virtual environment.
python3 -c 'import ensurepip' 2>/dev/null || missing="$missing python3-venv"
[ -x /usr/sbin/nats-server ] || need nats-server nats-server
# These run inside sandboxes, which see only the system's folders.
PATH=/usr/local/bin:/usr/bin:/bin
need chattr e2fsprogs
# The web console's tests use this and npm too.
need chromium chromium
need curl curl
need gdb gdb
need git git
need git-lfs git-lfs
need hg mercurial
need hostname hostname
need less less
need mount mount
need npm npm
need openssl openssl
need pgrep procps
need pre-commit pre-commit
need python3 python3
python3 -m pip --version >/dev/null 2>&1 || missing="$missing python3-pip"
# The SDKs run in a sandbox, in a virtual environment of the system's Python.
python3 -c 'import ensurepip' 2>/dev/null || missing="$missing python3-venv"
need ssh-keygen openssh-client
need strace strace
need unshare util-linux
need vim vim
need xz xz-utils
[ -e /etc/ssl/certs/ca-certificates.crt ] || [ ! -e /etc/debian_version ] ||
    missing="$missing ca-certificates"
case ${1:-} in
bench)
    need bwrap bubblewrap
    # sandbox-runtime relays its proxies with this.
    need socat socat
    ;;
fuzz)
    need c++ build-essential
    need ip iproute2
    ;;
projects)
    need chromium chromium
    need cmake cmake
    need dpkg-source dpkg-dev
    need go golang-go
    python3-config --includes >/dev/null 2>&1 || missing="$missing python3-dev"
    ;;
slow)
    need systemd-run systemd
    ;;
vm)
    need qemu-system-x86_64 qemu-system-x86
    need mmdebstrap mmdebstrap
    need /sbin/mkfs.ext4 e2fsprogs
    [ -e /usr/share/keyrings/debian-archive-keyring.gpg ] ||
        missing="$missing debian-archive-keyring"
    ;;
esac
sudo=
if [ "$(id -u)" != 0 ]; then
    sudo=sudo
    # An ordinary user needs a subordinate id to play another user.
    need newuidmap uidmap
fi
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "Install these, or what your system calls them, and try again:$missing" >&2
    exit 1
fi
echo "Installing with apt-get:$missing" >&2
PATH=$PATH:/usr/sbin:/sbin
$sudo apt-get update
# The list is meant to be split into words.
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $missing
