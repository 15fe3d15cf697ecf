#!/bin/sh
# run.sh BINARIES [FILTER [FILE...]]
#
# Boots an emulated guest, and runs in it the scenarios whose name holds FILTER. The guest gets the
# cavvy and cavvyd in the folder BINARIES, packaging/, and each FILE in /opt/files. It has no
# network, and whatever it writes is thrown away.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
binaries=$1
filter=${2:-}
shift "$(($# < 2 ? $# : 2))"
# Emulation is slow, and slower on a busy machine.
time_limit=30m

cache=${CAVVY_TEST_CACHE:-/var/tmp/cavvy-tests-$(id -u)}
mkdir -p "$cache"
if [ -L "$cache" ] || [ -z "$(find "$cache" -maxdepth 0 -user "$(id -u)" ! -perm /022)" ]; then
    echo "$cache is not a folder that only you can write; set CAVVY_TEST_CACHE to another" >&2
    exit 1
fi
image=$cache/guest-$(sha256sum <"$here/image.sh" | cut -c 1-12)
mkdir -p "$image"
(
    flock 9
    [ -e "$image/root.img" ] || "$here/image.sh" "$image"
) 9>"$image/lock"

run=$(mktemp -d)
trap 'rm -rf "$run"' EXIT
mkdir -p "$run/opt/bin" "$run/opt/scenarios" "$run/opt/files"
for program in cavvy cavvyd; do
    strip -o "$run/opt/bin/$program" "$binaries/$program"
done
cp -r "$here/guest.sh" "$here/../../packaging" "$run/opt"
cp "$here"/scenarios/*"$filter"*.sh "$run/opt/scenarios"
[ $# = 0 ] || cp "$@" "$run/opt/files"
tar -cf "$run/opt.tar" -C "$run/opt" --owner=0 --group=0 --mode=a+rX .

# The first serial port is the console, and the second has the results.
timeout --foreground "$time_limit" qemu-system-x86_64 -accel tcg -cpu Nehalem -smp 1 -m 1G \
    -nic none -display none -monitor none -no-reboot -snapshot \
    -kernel "$image/vmlinuz" -initrd "$image/initrd.img" \
    -append 'root=/dev/vda rw console=ttyS0 loglevel=3 panic=-1 mitigations=off' \
    -drive "file=$image/root.img,format=raw,if=virtio" \
    -drive "file=$run/opt.tar,format=raw,if=virtio" \
    -serial "file:$run/console" -serial stdio </dev/null | tee "$run/results"

total=0
bad=0
for scenario in "$run"/opt/scenarios/*.sh; do
    for check in $(sed -n 's/^check_\([a-z0-9_]*\)().*/\1/p' "$scenario"); do
        name=$(basename "$scenario" .sh)/$check
        total=$((total + 1))
        if ! tr -d '\r' <"$run/results" | grep -qx "ok $name"; then
            echo "failed or missing: $name" >&2
            bad=$((bad + 1))
        fi
    done
done
if [ "$bad" != 0 ] || [ "$total" = 0 ]; then
    tail -n 20 "$run/console" >&2
    echo "$bad of $total checks did not pass" >&2
    exit 1
fi
echo "all $total checks passed"
