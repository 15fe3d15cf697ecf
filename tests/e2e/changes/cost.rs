//! Storage costs what changed.

use cavvy_tests::fixture::{User, World};

use super::{Mode, again, limited, project, undo};

fn stored(world: &World) -> u64 {
    let sizes = world.shell("find ~/.local/state/cavvy/store -type f -printf '%s\\n'");
    sizes.lines().map(|size| size.parse::<u64>().unwrap()).sum()
}

#[test]
fn a_turn_or_a_watch_that_changes_nothing_stores_nothing() {
    let world = World::started(User::Unprivileged);
    world.shell("for n in $(seq 20); do yes $n | head -c 1M > text$n; done; yes | head -c 40M > db; echo 1 > a.md");
    let empty = stored(&world);
    for script in ["true", "cat text* > /dev/null", "exec 3<> db"] {
        assert_eq!(world.exec(script).turn().succeeded().files(), [""; 0]);
        assert_eq!(stored(&world), empty, "{script}");
    }
    let mut watch = world.cavvy(["watch", ".", "--include", "*.md"]).live();
    watch.next("notice");
    world.shell("echo 2 >> text1; echo 2 >> a.md");
    assert!(watch.next("file_change")["diff"].as_str().unwrap().ends_with(" 1\n+2\n"));
    assert!(stored(&world) < 10_000, "{}", stored(&world));
}

#[test]
fn opening_a_large_file_without_changing_it_costs_no_other_undo() {
    let world = limited(User::Unprivileged, "max_store_mb = 12");
    world.shell("head -c 8M /dev/urandom | tee ../first > precious; head -c 8M /dev/urandom > db");
    let turn = world.exec("echo short > precious").turn().succeeded();
    world.exec("exec 3<> db").turn().succeeded();
    undo(&world, &turn);
    world.shell("cmp precious ../first");
}

cases!(appends_are_stored_by_what_they_add: to_a_packed_file(3, 3_500_000), to_a_large_file(20, 100_000));
fn appends_are_stored_by_what_they_add(megabytes: u32, most: u64) {
    let world = World::started(User::Unprivileged);
    world.shell(&format!(
        "base64 -w 999 /dev/urandom | head -c {megabytes}000000 > log; cp log ../first"
    ));
    let append = "for n in $(seq 10); do printf '%099d\\n' $n >> log; sleep 0.005; done";
    let first = world.exec(append).turn().succeeded();
    (1..20).for_each(|_| drop(again(&world, first.session(), append)));
    assert!(stored(&world) < most, "{}", stored(&world));
    for turn in (1..=20).rev() {
        world.cavvy(["undo", first.session(), "--turn", &turn.to_string()]).turn().succeeded();
    }
    world.shell("cmp log ../first");
}

cases!(a_busy_file_is_reported_less_often: direct(&[]), staged(&["--staged"]));
fn a_busy_file_is_reported_less_often(options: &[&str]) {
    let world = World::started(User::Unprivileged);
    let script = "for n in $(seq 220); do seq ${n}00000 ${n}11000 > busy; sleep 0.01; done";
    let turn = world.exec(script).args(options).turn().succeeded();
    let changes = turn.all("file_change");
    // The wait doubles, so even a run of a minute has fewer.
    assert!((2..20).contains(&changes.len()), "{}", changes.len());
    assert_eq!(changes.last().unwrap()["size"], turn.done()["files"][0]["size"]);
    assert!(stored(&world) < 2 << 20, "{}", stored(&world));
}

#[test]
fn rm_removes_a_sessions_contents_and_spares_those_of_others() {
    let world = project(Mode::Namespaces);
    world.shell("echo KEY=tell-tale > .env; yes tell-tale | head -c 40M > data/big");
    let other = world.exec("rm data/small").turn().succeeded();
    let turn = world.exec("rm .env data/big").option("--show", ".env").turn().succeeded();
    let holders =
        || world.shell("grep -rl tell-tale ~/.local/state/cavvy/store || true").lines().count();
    assert_eq!(holders(), 2);
    world.cavvy(["rm", turn.session()]).output().exited(0);
    assert_eq!(holders(), 0);
    undo(&world, &other);
    assert_eq!(world.read("data/small").unwrap(), "small\n");
}

#[test]
fn an_undo_of_very_many_files_reports_each_once() {
    let world = super::project(super::Mode::Namespaces);
    let turn = world.exec("mkdir many; cd many; seq 10100 | xargs touch").turn().succeeded();
    let undone = super::undo(&world, &turn);
    let paths = undone.all("file_change").into_iter().map(|it| it["path"].to_string());
    let mut paths: Vec<_> = paths.collect();
    paths.sort();
    assert!(paths.windows(2).all(|pair| pair[0] != pair[1]));
    assert_eq!(paths.len(), 10_100);
    world.shell("! test -e many");
}
