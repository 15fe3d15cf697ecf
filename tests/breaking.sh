#!/bin/sh
# breaking.sh [FOLDER]
#
# Fails if the .proto files in FOLDER, by default proto/, break the API of a pinned release.
set -eu
root=$(dirname "$0")/..
for image in "$root"/tests/pinned/*/api.binpb; do
    "$root/daemon/web/node_modules/.bin/buf" breaking "${1:-$root/proto}" --against "$image"
done
