# The Debian package, with the units that it ships. /opt/files has it and the scripted model.

WORK=/srv/cavvy/project
SOCKET=/run/cavvy/cavvy.sock
CONFIG=/etc/cavvy/config.toml
OWNER=member

as_owner() {
    setpriv --reuid "$OWNER" --regid "$OWNER" --init-groups env -i PATH="$PATH" HOME="/home/$OWNER" "$@"
}

# It names no socket, so the client has to find the daemon.
client() {
    as_owner cavvy "$@" </dev/null
}

property() {
    systemctl show --value -p "$1" cavvyd
}

has() {
    [ "$(property "$1")" = "$2" ]
}

logged() {
    journalctl -q -o cat "$@" | grep .
}

# Restarts the daemon with these lines added to its unit.
restart_with() {
    mkdir -p /run/systemd/system/cavvyd.service.d
    printf '%s\n' '[Service]' "$@" >/run/systemd/system/cavvyd.service.d/test.conf
    systemctl daemon-reload
    systemctl reset-failed cavvyd
    systemctl restart cavvyd
}

# Writes the scripted model's URL and a key into a folder of credentials.
put_keys() {
    head -n 1 /tmp/model >"$1/OPENAI_BASE_URL"
    echo "$2" >"$1/OPENAI_API_KEY"
}

agent_uses_key() {
    client run --json -C $WORK --harness builtin --model openai/gpt-5.5 Look >/tmp/events
    tail -n 1 /tmp/requests | jq -e ".headers.authorization == \"Bearer $1\""
    grep 'tool_result.*looked-2' /tmp/events
    refused grep "$1" /tmp/events
}

prepare() {
    rm /usr/local/bin/cavvy /usr/local/bin/cavvyd
    dpkg -i /opt/files/cavvy_*.deb
    useradd -m -G cavvy member
    useradd -m outsider
    as_owner sh -c "umask 022; mkdir $WORK; echo old >$WORK/mine"

    jq -n '[{items: [{shell: $look}]}, {items: [{text: "Done."}]}]' >/tmp/script.json --arg look \
        'env; cat /run/credentials/*/* /run/user/*/credentials/*/* /etc/cavvy/keys/*; echo looked-$((1 + 1))'
    systemd-run --quiet --unit=model -p StandardOutput=file:/tmp/model \
        /opt/files/scripted-model --repeat --record /tmp/requests /tmp/script.json
    eventually test -s /tmp/model
    put_keys /etc/cavvy/keys sk-dummy-of-the-system
}

check_the_units_are_valid_and_an_older_apparmor_gets_no_profile() {
    systemd-analyze verify --man=no cavvyd.socket cavvyd.service 2>&1 | refused grep .
    [ ! -e /etc/apparmor.d/cavvyd ]
    systemctl is-enabled cavvyd.socket
}

check_a_members_first_command_starts_the_daemon() {
    has ActiveState inactive
    client ls
    eventually has SubState running
    property StatusText | grep "$SOCKET"
    [ "$(ps -o user= -C cavvyd | sort -u)" = cavvy ]
    client doctor >/tmp/doctor || true
    cat /tmp/doctor
    grep '^ok *cgroup' /tmp/doctor
}

# The system call is ptrace(PTRACE_TRACEME).
check_the_unit_allows_what_debuggers_need() {
    client exec -C $WORK -- setarch -R perl -e 'exit(syscall(101, 0, 0, 0, 0) != 0)'
}

check_a_sandboxed_run_changes_files_that_the_member_can_change_again() {
    turn -- sh -ec 'echo new >>mine; echo made >theirs; [ ! -e /var/lib/cavvy ]; [ ! -e /run/cavvy ]'
    last_session >/tmp/session
    done_has '.exit_code == 0 and [.files[] | .kind + " " + .path] == ["modified mine", "created theirs"]'
    client undo "$(last_session)"
    [ "$(cat $WORK/*)" = old ]
    turn -- sh -c 'echo made >theirs'
    as_owner sh -c "echo more >>$WORK/theirs"
}

check_read_only_holds() {
    turn --permissions read-only -- sh -c 'cat mine && ! (echo new >mine) && ! touch other'
    done_has '.exit_code == 0 and .files == []'
    [ "$(cat $WORK/mine)" = old ]
}

check_staged_changes_wait_for_an_apply() {
    turn --staged -- sh -c 'echo staged >later'
    done_has '.exit_code == 0'
    [ ! -e $WORK/later ]
    client apply "$(last_session)"
    grep staged $WORK/later
}

check_a_memory_limit_kills_one_session_only() {
    daemon=$(property MainPID)
    client exec -C $WORK -- sh -c ': >began; until [ -e over ]; do sleep 1; done' &
    eventually test -e $WORK/began
    turn --memory 32M -- perl -e 'my $x = "x"; $x x= 100 << 20'
    touch $WORK/over
    done_has '.stop_reason == "runtime_error" and (.text | test("--memory"))'
    wait $!
    has MainPID "$daemon"
}

check_an_outsider_is_refused_by_the_socket_and_by_the_daemon() {
    OWNER=outsider refused client --socket $SOCKET --json ls >/tmp/refusal
    grep 'Permission denied' /tmp/refusal
    # No mode keeps root from connecting.
    refused env -i cavvy --socket $SOCKET --json ls >/tmp/refusal
    grep NOT_OWNER /tmp/refusal
}

check_a_member_stays_under_the_ceiling_and_cannot_stop_the_daemon() {
    refused client exec --json -C /var/tmp -- true >/tmp/refusal
    grep HOST_FORBIDS /tmp/refusal
    refused as_owner ls /etc/cavvy/keys
    refused as_owner ls /var/lib/cavvy
    refused as_owner ls /run/credentials/cavvyd.service/keys_OPENAI_API_KEY
    refused client shutdown --json >/tmp/refusal
    grep 'systemctl stop' /tmp/refusal
    has SubState running
}

check_a_credential_reaches_the_model_and_not_the_agent() {
    agent_uses_key sk-dummy-of-the-system
    journalctl -q -o verbose -u cavvyd | refused grep sk-dummy
}

check_a_reload_takes_a_good_configuration_and_keeps_out_a_bad_one() {
    daemon=$(property MainPID)
    cp $CONFIG /tmp/config
    echo 'max_permissions = "read-only"' >>$CONFIG
    systemctl reload cavvyd
    eventually logged -u cavvyd -g 'reloaded the configuration'
    turn --permissions full -- true
    done_has '.reason == "HOST_FORBIDS"'
    echo 'max_runing = 1' >>$CONFIG
    refused systemctl reload cavvyd
    kill -HUP "$daemon"
    eventually logged -u cavvyd -p err -g 'old configuration stays.*max_running'
    turn --permissions full -- true
    cat /tmp/config >$CONFIG
    done_has '.reason == "INVALID_REQUEST"'
    systemctl reload cavvyd
    eventually client exec -C $WORK --permissions full -- true
    has MainPID "$daemon"
}

check_after_sigkill_it_restarts_with_the_session_still_there() {
    client exec --json -C $WORK -- sh -c ': >sleeping; exec sleep 999' >/tmp/events &
    eventually test -e $WORK/sleeping
    eventually test -s /tmp/events
    session=$(head -n 1 /tmp/events | jq -r .session)
    daemon=$(property MainPID)
    kill -KILL "$daemon"
    wait $! || true
    client log --json "$session" >/tmp/events
    done_has '.stop_reason == "interrupted" and [.files[].path] == ["sleeping"]'
    refused has MainPID "$daemon"
    refused pgrep -fx 'sleep 999'
}

check_the_journal_has_the_session_and_the_turn_as_fields() {
    eventually logged SESSION="$(last_session)" TURN=1 PRIORITY=6 _SYSTEMD_UNIT=cavvyd.service -g interrupted
}

check_the_watchdog_spares_a_live_daemon_and_replaces_a_stuck_one() {
    restart_with WatchdogSec=12
    daemon=$(property MainPID)
    sleep 15
    has MainPID "$daemon"
    kill -STOP "$daemon"
    eventually logged -u cavvyd -g 'Watchdog timeout'
    # No client has asked for this one.
    eventually has SubState running
    refused has MainPID "$daemon"
    client ls
}

check_the_settings_that_the_unit_leaves_out_do_break_a_run() {
    for line in ProtectHostname=yes ProtectControlGroups=yes RestrictSUIDSGID=yes; do
        restart_with $line
        turn --memory 1G -- true
        done_has '.reason == "SANDBOX_UNAVAILABLE" or .reason == "NOT_OWNER"' || harmless="$harmless $line"
    done
    restart_with
    turn --memory 1G -- true
    done_has '.exit_code == 0'
    [ -z "$harmless" ]
}

check_the_user_unit_starts_on_demand_with_its_keys() {
    OWNER=outsider WORK=/home/outsider/project
    runtime=/run/user/$(id -u outsider)
    client() { as_owner XDG_RUNTIME_DIR="$runtime" cavvy "$@" </dev/null; }
    manager() { as_owner XDG_RUNTIME_DIR="$runtime" systemctl --user "$@"; }
    as_owner mkdir $WORK
    loginctl enable-linger outsider
    eventually manager enable --now cavvyd.socket
    refused manager is-active cavvyd
    turn --memory 1G -- true
    done_has '.exit_code == 0'
    manager reload cavvyd
    client shutdown | grep 'starts it again'
    eventually refused manager is-active cavvyd

    as_owner mkdir -p /home/outsider/.config/cavvy/keys
    put_keys /home/outsider/.config/cavvy/keys sk-dummy-of-the-user
    agent_uses_key sk-dummy-of-the-user
    manager is-active cavvyd

    manager stop cavvyd.socket cavvyd
    refused client ls --json >/tmp/refusal
    grep 'systemctl --user restart' /tmp/refusal
    refused pgrep -u outsider cavvyd
    loginctl disable-linger outsider
}

check_reinstalling_and_removing_keep_the_state() {
    client ls
    daemon=$(property MainPID)
    echo '# mine' >>$CONFIG
    dpkg -i /opt/files/cavvy_*.deb
    has SubState running
    refused has MainPID "$daemon"
    client show "$(cat /tmp/session)"

    dpkg --remove cavvy
    refused pgrep -u cavvy
    [ ! -e $SOCKET ]
    grep '# mine' $CONFIG
    dpkg --purge cavvy
    [ ! -e $CONFIG ]
    [ -s /etc/cavvy/keys/OPENAI_API_KEY ]
}

check_the_tarball_serves_the_same_state() {
    tar -xf /opt/files/cavvy-*.tar.gz -C /usr/local --strip-components=1 --no-overwrite-dir
    /usr/local/share/cavvy/setup
    client show "$(cat /tmp/session)"
    [ "$(readlink "/proc/$(property MainPID)/exe")" = /usr/local/bin/cavvyd ]
    /usr/local/share/cavvy/teardown
    refused pgrep -u cavvy
}

finish() {
    systemctl stop model
    # The tarball's units would take the place of a later package's.
    tar -tf /opt/files/cavvy-*.tar.gz | sed -n 's|^[^/]*\(/.*[^/]\)$|/usr/local\1|p' | xargs rm -f
    rm -rf /var/lib/cavvy* /etc/cavvy /srv/cavvy
}
