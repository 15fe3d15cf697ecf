# The package's hub, with the system's daemon as its runner. /opt/files has nats-server too.

PROJECT=/home/tester/project

as_hub() {
    setpriv --reuid cavvy-hub --regid cavvy-hub --clear-groups \
        env -i PATH="$PATH" CAVVY_SOCKET=/run/cavvy-hub/hub.sock cavvy "$@"
}

client() {
    as_owner HOME=/home/tester CAVVY_SERVER=https://127.0.0.1:7443 CAVVY_CA_CERT=/tmp/hub.pem \
        CAVVY_TOKEN_FILE=/tmp/hub.token cavvy "$@" </dev/null
}

is_online() {
    client runners --json | jq -e '.state == "online" and (.isolation | index("namespaces"))'
}

prepare() {
    rm -f /usr/local/bin/cavvy /usr/local/bin/cavvyd
    install -m 755 /opt/files/nats-server /usr/sbin
    dpkg -i /opt/files/cavvy_*.deb
    sed -i 's,^# url = .*,url = "https://127.0.0.1:7443",' /etc/cavvy/hub.toml
    as_owner sh -c "mkdir $PROJECT; echo old >$PROJECT/notes"
}

check_the_hubs_unit_is_valid_and_off_until_it_is_enabled() {
    systemd-analyze verify --man=no cavvy-hub.service 2>&1 | refused grep .
    refused systemctl is-enabled cavvy-hub
    systemctl enable --now cavvy-hub
    [ "$(ps -o uid= -C nats-server | tr -d ' ')" = "$(id -u cavvy-hub)" ]
    as_hub token create tester >/tmp/hub.token
    as_hub token ca >/tmp/hub.pem
    client ls
}

check_the_hub_and_the_daemon_cannot_read_each_others_configuration() {
    runuser -u cavvy-hub -- cat /etc/cavvy/hub.toml
    refused runuser -u cavvy-hub -- cat /etc/cavvy/config.toml
    runuser -u cavvy -- cat /etc/cavvy/config.toml
    refused runuser -u cavvy -- cat /etc/cavvy/hub.toml
}

check_the_systems_daemon_joins_with_a_credential() {
    as_hub token join >/etc/cavvy/keys/join-token
    systemctl enable --now cavvyd
    eventually is_online
}

check_an_upload_is_applied_after_both_have_restarted() {
    client exec --json --upload -C $PROJECT -- sh -c 'echo new >>notes' >/tmp/events
    done_has '.exit_code == 0 and [.files[].path] == ["notes"]'
    systemctl restart cavvy-hub cavvyd
    eventually is_online
    client apply "$(last_session)"
    [ "$(cat $PROJECT/notes)" = $'old\nnew' ]
}

finish() {
    dpkg --purge cavvy
    refused pgrep -x 'cavvyd|nats-server'
    [ ! -e /etc/cavvy/hub.toml ]
    rm -rf /var/lib/cavvy* /etc/cavvy /srv/cavvy
    install -m 755 /opt/bin/* /usr/local/bin
}
