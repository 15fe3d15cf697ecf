# Which cgroups the daemon takes for its own, as root, who could write them all.

OWNER=root

untouched() {
    turn -- true
    done_has '.exit_code == 0 and .peak_memory == null and .cpu_seconds != null'
    turn --memory 1G -- true
    done_has ".reason == \"SANDBOX_UNAVAILABLE\" and (.message | test(\"--memory.*$1\"))"
    [ -z "$(find $UNIT -mindepth 1 -type d; cat $UNIT/cgroup.subtree_control)" ]
}

check_a_cgroup_that_is_not_delegated_is_left_alone() {
    start_unit cavvyd
    untouched 'not delegated.*Delegate=yes'
}

check_without_the_freezer_a_timer_undoes_the_pause() {
    leave_a_ticker
    ticks
    stop_unit
}

check_a_cgroup_that_is_delegated_to_another_program_is_left_alone() {
    start_unit -p Delegate=yes sh -c 'cavvyd --delegated; true'
    untouched 'other processes'
    stop_unit
}

check_a_crash_ends_a_frozen_sandbox_and_the_next_start_removes_its_cgroup() {
    # This supervisor outlives the daemon, so systemd does not clean up.
    cat >/tmp/supervise <<SH
mkdir $UNIT/cavvyd
echo 0 >$UNIT/cavvyd/cgroup.procs
cavvyd
until [ -e $WORK/again ]; do sleep 0.3; done
cavvyd
SH
    start_unit -p Delegate=yes sh /tmp/supervise
    leave_a_ticker
    frozen=$(dirname "$(grep -l 'frozen 1' $UNIT/sandbox-*/work/cgroup.events)")
    kill -KILL "$(client doctor --json | jq -r 'select(.name == "daemon").detail | split(" ")[-1]')"
    eventually grep -x 'populated 0' "$frozen/../cgroup.events"
    touch $WORK/again
    eventually client ls
    [ ! -e "$(dirname "$frozen")" ]
    turn --pids 5 -- true
    done_has '.exit_code == 0'
}

finish() {
    stop_unit
}
