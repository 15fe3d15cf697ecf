# Runs in the guest, as root. A scenario is a file of functions: `prepare`, then each `check_NAME`
# in turn, then `finish`. They run under `set -e`, which ignores `!`, so there is `refused`.

export PATH=/usr/local/bin:/usr/bin:/usr/sbin
install -m 755 /opt/bin/* /usr/local/bin
WORK=/srv/work
SOCKET=/srv/state/cavvy.sock
# The daemon's user, who is also the client's.
OWNER=tester

refused() {
    if "$@"; then return 1; fi
}

# Waits for up to two minutes until a command succeeds.
eventually() {
    local deadline=$((SECONDS + 120))
    until "$@"; do
        [ $SECONDS -lt $deadline ] || return 1
        sleep 0.3
    done
}

as_owner() {
    setpriv --reuid "$OWNER" --regid "$OWNER" --clear-groups env -i PATH="$PATH" "$@"
}

client() {
    as_owner CAVVY_SOCKET=$SOCKET cavvy "$@" </dev/null
}

# Runs `cavvy exec` and keeps its events for `done_has`, whatever its exit code.
turn() {
    client exec --json -C $WORK "$@" >/tmp/events || true
}

# Whether a jq expression holds for the last turn's last line.
done_has() {
    tail -n 1 /tmp/events | jq -e "debug | $1"
}

last_session() {
    tail -n 1 /tmp/events | jq -r .session
}

# start_unit [PROPERTY...] COMMAND...: runs the daemon in the system unit cavvyd, with new folders.
start_unit() {
    rm -rf $WORK /srv/state
    install -d -o "$OWNER" $WORK /srv/state
    systemd-run --quiet --collect --unit=cavvyd --uid="$OWNER" \
        --setenv=CAVVY_SOCKET=$SOCKET --setenv=CAVVY_STATE_DIR=/srv/state "$@"
    eventually test -S $SOCKET
}

stop_unit() {
    systemctl stop cavvyd
    [ ! -e $UNIT ]
}

UNIT=/sys/fs/cgroup/system.slice/cavvyd.service

# Leaves a process behind in a warm sandbox. It writes to the file `ticks` for ever, and has a timer
# that sends it SIGCONT.
leave_a_ticker() {
    cat >$WORK/ticker.pl <<'PERL'
my ($event, $timer, $times) = (pack('qiix48', 0, 18, 0), pack('i', 0), pack('q4', 1, 0, 1, 0));
syscall(222, 1, $event, $timer) == 0 or die "timer_create: $!";
syscall(223, unpack('i', $timer), 0, $times, 0) == 0 or die "timer_settime: $!";
# It is opened once, since a held call would stop the ticker whether or not it is frozen.
open my $file, '>>', 'ticks';
while (1) { syswrite $file, 'x'; select undef, undef, undef, 0.1 }
PERL
    rm -f $WORK/ticks
    turn --keep -- sh -c 'perl ticker.pl & until [ -s ticks ]; do sleep 0.1; done'
    done_has '.exit_code == 0'
}

# Whether the ticker writes within three of its timer's periods.
ticks() {
    local before
    before=$(stat -c %s $WORK/ticks)
    sleep 3
    [ "$(stat -c %s $WORK/ticks)" != "$before" ]
}

step() {
    (set -ex -o pipefail; "$1") >/tmp/step 2>&1
    # As a condition, the line above would run without `set -e`.
    if [ $? = 0 ]; then
        echo "ok $2"
    else
        echo "FAILED $2"
        { grep -v '^+* \(as_owner\|setpriv\)' /tmp/step | tail -n 30; journalctl -q -n 8 -o cat; } | cut -c 1-700 | sed 's/^/    /'
    fi
}

uname -sr
for scenario in /opt/scenarios/*.sh; do
    (
        # shellcheck disable=SC1090
        . "$scenario"
        for name in $(sed -n 's/^\(prepare\|finish\|check_[a-z0-9_]*\)().*/\1/p' "$scenario"); do
            step "$name" "$(basename "$scenario" .sh)/${name#check_}"
        done
    )
done
