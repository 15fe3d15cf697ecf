#!/bin/sh
# Installs the Debian packages that the build, the tests and the demo need, if any is missing.
set -eu

missing=
need() {
    command -v "$1" >/dev/null || missing="$missing $2"
}
need cc build-essential
need make make
need npm npm
# LiteLLM is installed into a virtual environment.
python3 -c 'import ensurepip' 2>/dev/null || missing="$missing python3-venv"
# These run inside sandboxes, which see only the system's folders.
PATH=/usr/local/bin:/usr/bin:/bin
need curl curl
need git git
need mount mount
need openssl openssl
need python3 python3
need unshare util-linux
[ -e /etc/ssl/certs/ca-certificates.crt ] || [ ! -e /etc/debian_version ] ||
    missing="$missing ca-certificates"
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
