# Upgrades the package while the system's daemon runs a turn.

WORK=/srv/cavvy/upgraded
OWNER=upgrader

as_owner() {
    setpriv --reuid "$OWNER" --regid "$OWNER" --init-groups env -i PATH="$PATH" HOME="/home/$OWNER" "$@"
}

client() {
    as_owner cavvy "$@" </dev/null
}

daemon() {
    systemctl show --value -p MainPID cavvyd
}

# Starts a turn that runs until `release`.
hold() {
    rm -f $WORK/began $WORK/over
    client exec --json -C $WORK -- sh -c ': >began; until [ -e over ]; do sleep 1; done' >/tmp/held &
    held=$!
    eventually test -e $WORK/began
    before=$(daemon)
}

release() {
    touch $WORK/over
    wait $held
    tail -n 1 /tmp/held | jq -e '.stop_reason == "done" and .exit_code == 0'
}

takes_turns() {
    turn -- true
    done_has '.stop_reason == "done"'
}

prepare() {
    rm -f /usr/local/bin/cavvy /usr/local/bin/cavvyd
    dpkg -i /opt/files/cavvy_*.deb
    useradd -m -G cavvy $OWNER
    as_owner mkdir $WORK
    # A turn that had only the time after SIGTERM would be interrupted.
    printf '%s\n' '[limits]' 'drain = "1s"' >>/etc/cavvy/config.toml
}

check_a_turn_that_runs_during_an_upgrade_ends_as_done() {
    hold
    dpkg -i /opt/files/cavvy_*.deb >/tmp/upgrade 2>&1 &
    upgrade=$!
    eventually grep 'Waiting for 1 turn' /tmp/upgrade
    turn -- true
    done_has '.reason == "DRAINING"'
    sleep 3
    release
    wait $upgrade
    [ "$(daemon)" != "$before" ]
    takes_turns
}

check_an_upgrade_that_runs_out_of_time_or_is_aborted_leaves_the_daemon_serving() {
    hold
    CAVVY_DRAIN_SECONDS=10 /usr/share/cavvy/setup >/tmp/upgrade 2>&1
    grep 'Waiting for 1 turn' /tmp/upgrade
    grep 'still runs the old' /tmp/upgrade
    takes_turns

    setsid /usr/share/cavvy/setup >/tmp/aborted 2>&1 &
    upgrade=$!
    eventually grep 'Waiting for 1 turn' /tmp/aborted
    kill -TERM -- -$upgrade
    eventually takes_turns
    [ "$(daemon)" = "$before" ]
    release
}

# The client is wrapped so that it fails as it does on a daemon that lacks the call.
check_a_daemon_that_cannot_be_drained_is_restarted_once_it_is_idle() {
    mv /usr/bin/cavvy /usr/bin/cavvy-real
    printf '%s\n' '#!/bin/sh' '[ "$3" != drain ] || exit 1' 'exec /usr/bin/cavvy-real "$@"' >/usr/bin/cavvy
    chmod 755 /usr/bin/cavvy
    hold
    /usr/share/cavvy/setup >/tmp/older 2>&1 &
    upgrade=$!
    eventually grep 'cannot be drained' /tmp/older
    sleep 8
    release
    wait $upgrade
    mv /usr/bin/cavvy-real /usr/bin/cavvy
    [ "$(daemon)" != "$before" ]
    takes_turns
}

finish() {
    dpkg --purge cavvy
    refused pgrep -u cavvy
    rm -rf /var/lib/cavvy* /etc/cavvy /srv/cavvy
    install -m 755 /opt/bin/* /usr/local/bin
}
