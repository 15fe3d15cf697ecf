# A user's own daemon: one that a client starts from a login, and one in the packaged user unit.

SOCKET=/run/user/1000/cavvy/cavvy.sock

# Runs a command in a login session of its own, and logs out.
log_in() {
    runuser --login tester --command "cd $WORK; ${*@Q}" </dev/null
}

limits_work() {
    turn --memory 32M --pids 10 --cpus 1 -- perl -e 'my $x = "x"; $x x= 100 << 20'
    done_has '.stop_reason == "runtime_error" and (.text | test("--memory"))'
}

prepare() {
    rm -rf $WORK
    install -d -o tester $WORK
    # Otherwise the user's manager stays for ten seconds after the last session.
    echo UserStopDelaySec=0 >>/etc/systemd/logind.conf
    systemctl restart systemd-logind
}

check_a_daemon_that_a_client_starts_gets_a_delegated_scope() {
    log_in cavvy doctor
    client doctor | grep -E '^ok +cgroup .*user@1000.service/.*scope is delegated'
}

check_it_outlives_the_login_and_enforces_limits() {
    loginctl show-user tester | grep -x State=closing
    limits_work
}

check_nothing_of_it_stays_after_shutdown() {
    systemctl -q is-active user@1000.service
    client shutdown
    eventually refused systemctl -q is-active user@1000.service
}

check_it_starts_all_the_same_when_no_scope_can_be_made() {
    log_in sh -ec 'cd $XDG_RUNTIME_DIR; rm bus systemd/private; touch systemd/private; cavvy doctor'
    client doctor | grep -E '^warning +cgroup .*not delegated'
    client shutdown
    eventually refused test -e /run/user/1000
}

check_the_user_unit_enforces_limits() {
    as_owner sh -ec 'cd /home/tester
        install -D -m 644 -t .config/systemd/user /opt/packaging/user/*
        mkdir -p .cargo/bin
        ln -s /usr/local/bin/cavvyd .cargo/bin'
    loginctl enable-linger tester
    log_in systemctl --user start cavvyd
    eventually test -S $SOCKET
    limits_work
    # The unit has survived the kill, and was not started again.
    log_in systemctl --user show -p NRestarts -p ActiveState cavvyd | sort | xargs |
        grep -x 'ActiveState=active NRestarts=0'
}

check_the_user_unit_comes_back_from_a_crash() {
    leave_a_ticker
    log_in systemctl --user kill --kill-whom=main --signal=KILL cavvyd
    eventually client ls
    refused pgrep -x perl
    limits_work
}

finish() {
    loginctl disable-linger tester
    systemctl stop user@1000.service
}
