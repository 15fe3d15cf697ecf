# The limits, in a system unit that systemd marks as delegated, on a machine with swap.

# Perl that touches this many MiB.
hog() {
    echo "my \$x = 'x'; \$x x= $1 << 20;"
}

sandboxes() {
    [ "$(find $UNIT -maxdepth 1 -name 'sandbox-*' | wc -l)" = "$1" ]
}

prepare() {
    fallocate -l 256M /swap
    chmod 600 /swap
    mkswap /swap
    swapon /swap
    start_unit -p Delegate=yes cavvyd
}

check_doctor_finds_the_controllers_and_what_landlock_lacks() {
    client doctor | tee /tmp/doctor
    grep -c '^ok *\(cgroup\|overlayfs\)' /tmp/doctor | grep -x 5
    grep '^warning *landlock *ABI 2.*sockets with a path' /tmp/doctor
}

check_a_hog_or_a_bomb_ends_its_own_turn_alone() {
    client exec -C $WORK -- sh -c ': >began; until [ -e over ]; do sleep 1; done; /bin/true' &
    eventually test -e $WORK/began

    turn --memory 64M -- perl -e "$(hog 150)"
    done_has '.stop_reason == "runtime_error" and (.text | test("64 MiB.*--memory"))'
    done_has '.peak_memory > 60e6 and .peak_memory < 70e6'

    turn --pids 40 --timeout 100s -- bash -c 'bomb() { bomb | bomb & }; bomb; read -t 99 <> <(:)'
    done_has '.stop_reason == "runtime_error" and (.text | test("40 processes.*--pids"))'

    touch $WORK/over
    wait $!
}

check_work_within_the_limits_passes() {
    turn --memory 200M --pids 1 -- perl -e "$(hog 150)"
    done_has '.exit_code == 0 and .peak_memory > 150e6'
    turn --pids 1 -- perl -e 'defined fork or exit 3'
    done_has '.text | test("--pids")'
}

check_temporary_files_count_as_memory() {
    turn --memory 32M -- sh -c 'head -c 100M /dev/zero >/tmp/file'
    done_has '.text | test("--memory")'
}

check_the_default_process_limit_is_set() {
    turn --keep -- true
    # Beside the sandbox's 4,096 there are init and its three threads for held calls.
    cat $UNIT/sandbox-*/pids.max | grep -x 4100
    client close "$(last_session)"
}

check_the_processor_quota_holds() {
    # The guest counts a stall of its host as processor time. So no figure here is fixed, and the
    # guest's clocks are only compared with each other.
    cat >$WORK/spin.pl <<'PERL'
my $began = time;
1 while (times)[0] < 1;
open my $file, '>', 'spent';
my ($user, $system) = times;
print $file $user + $system;
exit(time - $began < 4);
PERL
    turn --cpus 0.2 -- perl spin.pl
    done_has ".exit_code == 0 and .cpu_seconds >= 1 and .cpu_seconds < $(cat $WORK/spent) + 1"
}

check_each_turn_of_a_warm_sandbox_has_its_own_figures() {
    turn --keep -- perl -e "$(hog 100) 1 while (times)[0] < 2"
    done_has '.peak_memory > 100e6 and .cpu_seconds >= 2'
    turn --keep --session "$(last_session)" -- true
    done_has '.peak_memory > 0 and .peak_memory < 30e6 and .cpu_seconds < 1'
    turn --session "$(last_session)" --memory 32M -- perl -e "$(hog 100)"
    done_has '.text | test("--memory")'
}

check_no_timer_undoes_the_pause() {
    leave_a_ticker
    refused ticks
    # The first ticker goes on in the next turn, and one that begins there is frozen too.
    turn --keep --session "$(last_session)" --timeout 60s -- sh -ec '
        : >ticks; until [ -s ticks ]; do sleep 0.1; done
        mkdir second; cd second; perl ../ticker.pl & until [ -s ticks ]; do sleep 0.1; done'
    done_has '.exit_code == 0'
    WORK=$WORK/second refused ticks
    client close "$(last_session)"
}

check_only_the_spare_helpers_cgroup_stays() {
    eventually sandboxes 1
    [ "$(cat "/proc/$(cat $UNIT/sandbox-*/work/cgroup.procs)/comm")" = cavvy-spare ]
}

finish() {
    swapoff /swap
    stop_unit
}
