# Runs as root of new mount and PID namespaces, with a /run of its own. The daemon is user 1, and
# admits group 50.
set -eu
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -m 777 /run/home /run/work
mkdir /run/own /run/theirs
cd /run/work
printf '#!/bin/sh\necho "%s" >/run/home/npm; exit 1\n' "the daemon's" >/run/own/npm
printf '#!/bin/sh\necho "%s" >/run/home/npm; exit 1\n' "the caller's" >/run/theirs/npm
echo 'socket_group = "50"' >/run/config.toml
chmod -R a+rx /run/own /run/theirs /run/config.toml
export HOME=/run/home CAVVY_SOCKET=/run/cavvy/cavvy.sock

owner() { setpriv --reuid 1 --regid 1 --groups 50 "$@"; }
primary() { setpriv --reuid 2 --regid 50 --clear-groups "$@"; }
member() { setpriv --reuid 3 --regid 3 --groups "$(seq -s, 10 60)" "$@"; }
outsider() { setpriv --reuid 4 --regid 4 --groups 49,51 "$@"; }
# Prints what came of a user's command.
try() {
    what=$1 who=$2
    shift 2
    if out=$($who "$BIN/cavvy" --json "$@"); then out=ok; fi
    echo "$what: $(echo "$out" | sed 's/.*"reason":"\([A-Z_]*\)".*/\1/')"
}

# The daemon makes the socket's folder itself.
chmod 777 /run
owner env PATH="/run/own:$PATH" "$BIN/cavvyd" --config /run/config.toml >&2 &
until owner "$BIN/cavvy" ls >/dev/null 2>&1; do
    kill -0 $!
    sleep 0.05
done
chmod 755 /run

stat -c 'socket: %a %g' "$CAVVY_SOCKET"
stat -c 'folder: %a %g' /run/cavvy
try primary primary ls
try supplementary member ls
try exec member exec -- true
session=$(member "$BIN/cavvy" ls --json | sed 's/.*"type":"session","session":"\([0-9a-f]*\)".*/\1/')
try 'its own session' member show "$session"
try "another member's session" primary show "$session"
try "a member's session, for the owner" owner show "$session"
for words in 'token create x' 'token ls' shutdown; do
    # shellcheck disable=SC2086
    try "$words" member $words
done
member env PATH="/run/theirs:$PATH" "$BIN/cavvy" install codex >&2 || true
echo "a member's npm: $(cat /run/home/npm)"
owner env PATH="/run/theirs:$PATH" "$BIN/cavvy" install codex >&2 || true
echo "the owner's npm: $(cat /run/home/npm)"

try outsider outsider ls
chmod 755 /run/cavvy
chmod 666 "$CAVVY_SOCKET"
try 'outsider, open mode' outsider ls
try root env ls

chmod 775 /run/cavvy
try 'folder that the group can write' member ls
chmod 755 /run/cavvy
chown 4 /run/cavvy
try 'folder of a third user' member ls
chown 1 /run/cavvy
mv /run/cavvy /run/other
try 'another path' member --socket /run/other/cavvy.sock ls
mv /run/other /run/cavvy
try owner owner shutdown
