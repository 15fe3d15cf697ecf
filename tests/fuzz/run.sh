#!/bin/sh
# run.sh FOLDER SECONDS [FILTER]: runs each fuzz target whose name holds FILTER, one on each
# processor. FOLDER keeps the build, the corpora, the logs and any input that fails.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
out=$1 seconds=$2 filter=${3:-}
cargo=${CARGO:-cargo}

PATH=$PATH:$out/tools/bin
command -v cargo-fuzz >/dev/null || "$cargo" install --locked --debug --root "$out/tools" cargo-fuzz
# The targets are built from the same versions as the daemon.
cp "$here/../../Cargo.lock" "$here/Cargo.lock"
# A sanitizer needs a nightly compiler, and these parsers are safe Rust.
"$cargo" fuzz build --dev --sanitizer none --fuzz-dir "$here" --target-dir "$out"
programs=$out/$("$cargo" -vV | sed -n 's/^host: //p')/debug

# Each runs in a network of its own, so that no input can lead the proxy anywhere.
# shellcheck disable=SC2016
one='
    out=$1 programs=$2 seeds=$3 seconds=$4 name=$5
    log=$out/$name.log
    rm -rf "$out/scratch/$name"
    mkdir -p "$out/corpus/$name" "$out/scratch/$name"
    ip link set lo up
    if TMPDIR=$out/scratch/$name "$programs/$name" "$out/corpus/$name" "$seeds/$name" \
        -max_total_time="$seconds" -timeout=10 -rss_limit_mb=1024 -max_len=4096 \
        -artifact_prefix="$out/$name-" >"$log" 2>&1
    then
        echo "$name: $(tail -n 1 "$log")"
    else
        echo "$name failed: $log"
        grep -a -A 3 -e "panicked at" -e "ERROR:" -e "Test unit written" "$log"
        exit 1
    fi'
names=$(cd "$here/seeds" && printf '%s\n' * | grep -F -e "$filter")
echo "$names" | env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin xargs -n 1 -P "$(nproc)" \
    unshare --map-root-user --net sh -ec "$one" sh "$out" "$programs" "$here/seeds" "$seconds"
