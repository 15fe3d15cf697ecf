#!/bin/sh
# docs.sh FOLDER
#
# Installs the manual into FOLDER, with all that it links to. Files keep their places in the
# repository, so that relative links work.
set -eu
umask 022
mkdir -p "$1"
out=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."

find README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT docs proto/cavvy -type f |
    while read -r file; do
        install -D -m 644 "$file" "$out/$file"
    done
install -m 644 packaging/config.example.toml "$out"
cat LICENSE-MIT LICENSE-APACHE >"$out/copyright"
# The daemon has this table and the web console in it.
{
    printf '\nThe table of prices:\n'
    sed -n '2,$s/^# \{0,1\}//p' daemon/src/gateway/prices.tsv
    echo
    cat daemon/web/dist/licenses.txt
} >>"$out/copyright"
