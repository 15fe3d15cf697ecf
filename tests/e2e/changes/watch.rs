//! `cavvy watch`.

use std::collections::BTreeMap;

use cavvy_tests::fixture::{Live, Process, User, World, assert_mentions, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::limited;

#[track_caller]
fn watch(world: &World, options: &[&str]) -> Live {
    watch_paths(world, &[&["."], options].concat()).0
}

#[track_caller]
fn event(live: &mut Live) -> Value {
    let line = live.process.line().unwrap_or_else(|| panic!("{}", live.process.report()));
    serde_json::from_str(&line).unwrap()
}

fn cursor(event: &Value) -> String {
    event["cursor"].as_str().unwrap().into()
}

/// The watch, and its first cursor.
#[track_caller]
fn watch_paths(world: &World, arguments: &[&str]) -> (Live, String) {
    let mut live = world.cavvy(["watch"]).args(arguments).live();
    let first = event(&mut live);
    assert_eq!(
        (first["type"].as_str(), first["code"].as_str()),
        (Some("notice"), Some("watching"))
    );
    (live, cursor(&first))
}

/// Renames a file into place, so that it is never seen half-written.
fn put(world: &World, path: &str) {
    world.shell(&format!("mkdir -p $(dirname {path}); echo {path} > ~/next; mv ~/next {path}"));
}

/// The changes up to one at `last`, each as `KIND PATH` and sorted.
#[track_caller]
fn until(live: &mut Live, last: &str) -> Vec<String> {
    let mut changes = Vec::new();
    loop {
        let event = live.next("file_change");
        assert!(event.get("session").or(event.get("turn")).is_none(), "{event}");
        let [kind, path] = ["kind", "path"].map(|field| event[field].as_str().unwrap());
        changes.push(format!("{kind} {path}"));
        if path == last {
            changes.sort();
            return changes;
        }
    }
}

#[test]
fn each_watch_of_a_folder_gets_what_its_globs_and_its_scope_select() {
    let world = World::started(User::Unprivileged);
    world.write("old.rs", "old\n");
    let mut plain = watch(&world, &[]);
    let mut all = watch(&world, &["--track-all", "--exclude", "*.md"]);
    let mut some =
        watch(&world, &["--include", "*.rs", "--include", "docs/", "--exclude", "generated/"]);
    for path in ["docs/a.md", "generated/b.rs", "node_modules/c.rs", "readme.md", "src/d.rs"] {
        put(&world, path);
    }
    world.shell("mv old.rs old.txt");
    put(&world, "z.rs");

    let expected = |paths: &[&str]| {
        let created =
            paths.iter().chain(&["src/d.rs", "z.rs"]).map(|path| format!("created {path}"));
        created.chain(["renamed old.txt".into()]).collect::<Vec<_>>()
    };
    assert_eq!(until(&mut plain, "z.rs"), expected(&["docs/a.md", "generated/b.rs", "readme.md"]));
    assert_eq!(until(&mut all, "z.rs"), expected(&["generated/b.rs", "node_modules/c.rs"]));
    assert_eq!(until(&mut some, "z.rs"), expected(&["docs/a.md"]));
    assert!(world.cavvy(["ls"]).json().output().exited(0).json().is_empty());
}

#[test]
fn patterns_are_read_from_the_current_folder_too() {
    let world = World::started(User::Unprivileged);
    world.shell("mkdir -p app/src lib/lib; ln -s app link");
    let cases: [(&[&str], &[&str]); 9] = [
        (&["app", "--include", "app/**/*.rs"], &["a.rs", "src/b.rs", "src/z.rs"]),
        (&["app", "--include", "app/*/*.rs"], &["src/b.rs", "src/z.rs"]),
        (&["app", "--include", "src/*.rs"], &["src/b.rs", "src/z.rs"]),
        (&["app", "--exclude", "app/**", "--exclude", "!app/*/z.rs"], &["src/z.rs"]),
        (&["app", "--exclude", "*/*.md"], &["a.md", "a.rs", "src/b.rs", "src/z.rs"]),
        (&["app/src", "--include", "./app/**/*.rs"], &["b.rs", "z.rs"]),
        (&["link", "--include", "link/*/*.rs"], &["src/b.rs", "src/z.rs"]),
        (&["lib", "--include", "lib/**"], &["lib/z.rs"]),
        (&["lib", "--exclude", "lib/*.rs", "--exclude", "!z.rs"], &["a.rs", "lib/z.rs"]),
    ];
    let watches = cases.map(|(arguments, paths)| (watch_paths(&world, arguments).0, paths));
    for path in "app/a.md app/a.rs app/src/b.md app/src/b.rs app/src/z.rs".split(' ') {
        put(&world, path);
    }
    put(&world, "lib/a.rs");
    put(&world, "lib/lib/z.rs");
    for (mut live, paths) in watches {
        let created: Vec<_> = paths.iter().map(|path| format!("created {path}")).collect();
        assert_eq!(until(&mut live, paths[paths.len() - 1]), created);
    }
}

#[test]
fn a_watch_is_no_turn_and_sees_a_turns_changes_even_when_it_has_to_scan() {
    let world = limited(User::Unprivileged, "max_watches = 1");
    world.shell("mkdir a b; touch a/file");
    let mut live = watch(&world, &[]);
    assert_eq!(live.next("notice")["code"], "rescan");
    let turn = world.exec("rm a/file").turn().succeeded();
    assert_eq!(turn.done()["overlapped"], false);
    assert_eq!(until(&mut live, "a/file"), ["deleted a/file"]);
}

#[test]
fn a_watch_ends_with_ctrl_c_or_with_the_daemon() {
    let mut world = World::started(User::Unprivileged);
    let mut terminal = world.cavvy_on_terminal(["watch", "."]).env("NO_COLOR", "1").spawn();
    terminal.expect("\n");
    put(&world, "made");
    terminal.expect("created made +1");
    terminal.send("\x03");
    terminal.finish().exited(130);

    let live = watch(&world, &[]);
    world.stop(Signal::TERM).exited(0);
    assert_mentions(&live.process.finish().exited(1).err(), &["daemon"]);
}

#[test]
fn a_watch_refuses_a_bad_pattern_a_missing_folder_and_the_daemons_state() {
    let world = World::started(User::Unprivileged);
    world
        .cavvy(["watch", ".", "--include", "[z-a]"])
        .refused("INVALID_REQUEST")
        .mentions(&["[z-a]"]);
    world.cavvy(["watch", "missing"]).refused("WORKDIR_NOT_FOUND").mentions(&["missing"]);
    world.cavvy(["watch", ".", "missing/a.txt"]).refused("WORKDIR_NOT_FOUND");
    world.cavvy(["watch"]).args([world.state()]).refused("WORKDIR_REFUSED");
    world.cavvy(["watch", "."]).args([world.state().join("lock")]).refused("WORKDIR_REFUSED");
    world.cavvy(["watch", ".", "--since", "../lock"]).refused("INVALID_REQUEST");
    world.cavvy(["watch", ".", "--debounce", "61m"]).refused("INVALID_REQUEST");
    let many = (0..258).map(|number| format!("{number}.txt"));
    world.cavvy(["watch"]).args(many).refused("INVALID_REQUEST").mentions(&["256"]);
}

#[test]
fn a_watch_ends_when_its_folder_is_replaced() {
    let world = World::started(User::Unprivileged);
    let live = watch(&world, &[]);
    std::fs::remove_dir(world.workdir()).unwrap();
    world.create_folder(world.workdir());
    assert_mentions(&live.process.finish().exited(1).err(), &["removed or replaced"]);
}

#[test]
fn several_paths_and_single_files_are_watched_and_nothing_beside_them() {
    let world = World::started(User::Unprivileged);
    world.shell("mkdir src out other; echo out > .gitignore; echo 1 > conf; echo 1 > other/a");
    let (mut live, _) =
        watch_paths(&world, &["src", "conf", "out/later.txt", "--debounce", "50ms"]);
    assert_mentions(live.next("notice")["message"].as_str().unwrap(), &["later.txt", "not exist"]);
    let (mut single, _) = watch_paths(&world, &["other/new.txt"]);

    world.shell("echo 2 > conf.new; mv conf.new conf");
    let saved = live.next("file_change");
    assert_eq!((&saved["kind"], &saved["path"]), (&json!("modified"), &json!("conf")));
    assert!(saved["diff"].as_str().unwrap().ends_with("-1\n+2\n"), "{saved}");
    for path in ["beside", "other/a", "out/beside", "other/new.txt", "out/later.txt", "src/z"] {
        put(&world, path);
    }
    assert_eq!(until(&mut live, "src/z"), ["created out/later.txt", "created src/z"]);
    assert_eq!(until(&mut single, "new.txt"), ["created new.txt"]);
    world.shell("rm -r src");
    assert_eq!(until(&mut live, "src/z"), ["deleted src/z"]);
    put(&world, "src/again");
    assert_eq!(until(&mut live, "src/again"), ["created src/again"]);
}

#[test]
fn a_debounce_merges_changes_into_one_batch() {
    let world = World::started(User::Unprivileged);
    let mut live = watch(&world, &["--debounce", "1s"]);
    world.shell("echo 1 | tee a passing; sleep 0.05; echo 2 >> a; rm passing; sleep 0.05; touch b");
    let batch = [(); 2].map(|()| live.next("file_change"));
    let batch = batch.map(|it| json!([it["kind"], it["path"], it["size"], it["more"]]));
    assert_eq!(batch, [json!(["created", "a", 4, true]), json!(["created", "b", 0, false])]);
}

#[test]
fn a_watch_follows_the_ignore_rules_as_they_change() {
    let world = World::started(User::Unprivileged);
    world.shell("git init -q; mkdir a b c; touch a/1 b/1 c/1; echo a > .gitignore");
    world.write(".git/info/exclude", "c\n");
    let mut live = watch(&world, &["--skip-ignored", "--exclude", ".gitignore"]);
    world.shell("printf 'b\\n*.log\\n' > ~/next; mv ~/next .gitignore");
    assert_eq!(until(&mut live, "a/1"), ["created a/1"]);
    for path in ["b/2", "x.log", ".x.swp", "a/2"] {
        put(&world, path);
    }
    assert_eq!(until(&mut live, "a/2"), ["created a/2"]);
    world.write(".git/info/exclude", "");
    assert_eq!(until(&mut live, "c/1"), ["created c/1"]);
    world.shell("rm b/1; rm .gitignore");
    assert_eq!(until(&mut live, "x.log"), ["created b/2", "created x.log", "deleted b/1"]);
}

#[test]
fn skipping_ignored_files_goes_by_the_global_ignore_file_and_by_what_git_tracks() {
    let world = World::started(User::Unprivileged);
    world.shell("mkdir -p src/node_modules/x src/.cache; touch src/node_modules/x/m src/.cache/m");
    world.commit_all();
    world.shell("mkdir -p ~/.config/git; printf '*.one\\n.idea/\\n' > ~/.config/git/ignore");
    let mut plain = watch(&world, &["--include", "*.one"]);
    let mut by_default = watch(&world, &["--skip-ignored"]);
    world.shell("echo '*.two' > ~/mine; git config --global core.excludesFile '~/mine'");
    let (mut by_setting, _) = watch_paths(&world, &["src", "--skip-ignored"]);
    let untracked = ".DS_Store a.pyc a.one a.two .idea/a .cache/new node_modules/y/new";
    for path in untracked.split(' ').chain([".cache/m", "node_modules/x/m", "z"]) {
        put(&world, &format!("src/{path}"));
    }
    assert_eq!(until(&mut plain, "src/a.one"), ["created src/a.one"]);
    assert_eq!(
        until(&mut by_default, "src/z").join(", "),
        "created src/a.two, created src/z, modified src/.cache/m, modified src/node_modules/x/m"
    );
    assert_eq!(
        until(&mut by_setting, "z").join(", "),
        "created .idea/a, created a.one, created z, modified .cache/m, modified node_modules/x/m"
    );
}

#[test]
fn a_cursor_gives_what_was_missed_or_says_to_rescan() {
    let mut world = World::started(User::Unprivileged);
    world.shell("echo 1 | tee edited gone same; echo 2 > moved");
    world.commit_all();
    let (live, first) = watch_paths(&world, &["."]);
    drop(live);
    world.stop(Signal::KILL);
    world.shell("echo 2 >> edited; rm gone; mv moved there; touch same; echo 3 > z");
    world.start();
    let (mut live, _) = watch_paths(&world, &[".", "--since", &first]);
    assert_eq!(until(&mut live, "there"), ["deleted gone", "renamed there"]);
    assert!(live.next("file_change")["diff"].as_str().unwrap().ends_with(" 1\n+2\n"));
    assert_eq!(until(&mut live, "z"), ["created z"]);

    let command = ["watch", ".", "--since", &first, "--", "grep", "-o", r#""path":"[a-z]*"#];
    world.cavvy(command).spawn().expect(r#""path":"edited"#);

    let must_rescan = |arguments: &[&str]| {
        let (mut live, echoed) =
            watch_paths(&world, &[&[".", "--since", &first], arguments].concat());
        let notice = event(&mut live);
        assert_eq!((&notice["code"], &echoed), (&json!("must_rescan"), &first));
        assert_ne!(cursor(&notice), first);
    };
    must_rescan(&["--include", "*.rs"]);
    std::fs::remove_dir_all(world.state().join("store/cursors")).unwrap();
    must_rescan(&[]);
}

/// Each file's size and mode. Every write has a size of its own, so these tell the contents.
type Mirror = BTreeMap<String, (u64, u64)>;

fn true_tree(world: &World) -> Mirror {
    let listing = world.shell("find . -type f -printf '%P %s %m\\n'");
    let entry = |line: &str| {
        let [path, size, mode] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        (path.to_owned(), (size.parse().unwrap(), u64::from_str_radix(mode, 8).unwrap()))
    };
    listing.lines().map(entry).collect()
}

/// Applies an event, which has to fit what the mirror holds.
#[track_caller]
fn replay(mirror: &mut Mirror, event: &Value) {
    if event["type"] == "notice" {
        return assert_eq!(event["code"], "watching");
    }
    let [kind, path] = ["kind", "path"].map(|field| event[field].as_str().unwrap());
    assert_eq!(mirror.remove(path).is_some(), matches!(kind, "modified" | "deleted"), "{event}");
    if let Some(from) = event["from"].as_str() {
        assert!(mirror.remove(from).is_some(), "{event}");
    }
    if kind != "deleted" {
        let [size, mode] = ["size", "mode"].map(|field| event[field].as_u64().unwrap());
        mirror.insert(path.into(), (size, mode & 0o777));
    }
}

fn random_edits(random: &mut fastrand::Rng, size: &mut usize) -> String {
    let mut edit = || {
        let [a, b] = [(); 2].map(|()| {
            let names = (0..random.u8(1..4)).map(|_| random.char('a'..='c').to_string());
            names.collect::<Vec<_>>().join("/")
        });
        *size += 1;
        let text = format!("mkdir -p $(dirname {a}); yes | head -c {size}");
        match random.u8(0..8) {
            0..3 => format!("{text} > {a}"),
            3 => format!("{text} > ~/next; mv -T ~/next {a}"),
            4 | 5 => format!("mv -T {a} {b}"),
            6 => format!("chmod +x {a}"),
            _ => format!("rm -r {a}"),
        }
    };
    format!("set +e; exec 2>/dev/null; {}; true", [(); 5].map(|()| edit()).join("; "))
}

cases!(a_watch_that_is_stopped_at_random_replays_to_the_true_tree:
    plain(1, &[]), debounced_without_diffs(2, &["--debounce", "20ms", "--no-diffs"]));
fn a_watch_that_is_stopped_at_random_replays_to_the_true_tree(seed: u64, options: &[&str]) {
    let mut world = World::started(User::Unprivileged);
    let (mut random, mut size) = (fastrand::Rng::with_seed(seed), 0);
    world.shell(&random_edits(&mut random, &mut size));
    let (mut live, mut last) = watch_paths(&world, &[&["."], options].concat());
    let mut mirror = true_tree(&world);
    for round in 0..24 {
        world.shell(&random_edits(&mut random, &mut size));
        // Each mark is new, and so ensures an event to wait for.
        put(&world, &format!("mark{round}"));
        let (tree, reads_all) = (true_tree(&world), round % 4 == 3);
        for _ in 0..if reads_all { usize::MAX } else { random.usize(0..4) } {
            if mirror == tree {
                break;
            }
            let event = event(&mut live);
            replay(&mut mirror, &event);
            last = cursor(&event);
        }
        // The watch either leaves, with events unread, or stays through what follows.
        let kept = Some(live).filter(|_| random.u8(0..3) == 0);
        let restart = [None, Some(Signal::TERM), Some(Signal::KILL)][random.usize(0..3)];
        restart.inspect(|signal| _ = world.stop(*signal));
        world.shell(&random_edits(&mut random, &mut size));
        restart.inspect(|_| world.start());
        live = kept
            .unwrap_or_else(|| world.cavvy(["watch", ".", "--since", &last]).args(options).live());
    }
    put(&world, "end");
    let tree = true_tree(&world);
    while mirror != tree {
        replay(&mut mirror, &event(&mut live));
    }
}

/// Reads on to the next line that begins so, and gives its rest.
#[track_caller]
fn line_after(process: &mut Process, start: &str) -> String {
    let rest = std::iter::from_fn(|| process.line())
        .find_map(|it| Some(it.strip_prefix(start)?.trim().to_owned()));
    rest.unwrap_or_else(|| panic!("{}", process.report()))
}

#[test]
fn a_command_gets_every_change_once_and_neither_loops_nor_ends_the_watch_by_failing() {
    let mut world = World::started(User::Unprivileged);
    world.shell("printf 'out/\\n*.log\\n' > .gitignore; mkfifo ~/go");
    let script = r#"mkdir -p out; date +%N | tee out/built >> run.log
        echo run $(grep -o '"path":"[^"]*' | cut -c9-); read line < ~/go; exit 3"#;
    let mut watch = world.cavvy(["watch", ".", "--", "sh", "-c", script]).spawn();
    let go = |world: &World| world.shell("echo > ~/go");
    assert_eq!(line_after(&mut watch, "run"), "");
    put(&world, "during");
    go(&world);
    assert_eq!(line_after(&mut watch, "run"), "during");
    go(&world);
    world.stop(Signal::KILL);
    put(&world, "while-away");
    world.start();
    assert_eq!(line_after(&mut watch, "run"), "while-away");
    watch.signal(Signal::INT);
    assert_mentions(&watch.finish().exited(130).err(), &["the command failed", "3"]);
    assert_eq!(world.read("run.log").unwrap().lines().count(), 3);
}

#[test]
fn a_command_waits_for_a_folder_that_is_removed_or_replaced() {
    let world = World::started(User::Unprivileged);
    put(&world, "a/b/mod.rs");
    let script = "if grep -q must_rescan; then echo rescan; else echo run $(cat a/b/mod.rs); fi";
    let mut watches = ["a/b/mod.rs", "a/b"]
        .map(|path| world.cavvy(["watch", path, "--json", "--", "sh", "-c", script]).spawn());
    watches.iter().for_each(|watch| watch.expect("run a/b/mod.rs"));
    world.shell("rm -r a");
    watches.iter().for_each(|watch| watch.expect("removed or replaced; waiting"));
    for (step, text) in [("mkdir -p a/b", "back"), ("mv a old; cp -r old a", "replaced")] {
        world.shell(step);
        watches.iter_mut().for_each(|watch| _ = line_after(watch, "rescan"));
        world.shell(&format!("echo {text} > a/b/mod.rs"));
        watches.iter().for_each(|watch| watch.expect(&format!("run {text}")));
    }
    for watch in watches {
        watch.signal(Signal::INT);
        let output = String::from_utf8(watch.stdout_from(0)).unwrap();
        assert_eq!(output.matches("waiting for it").count(), 2, "{output}");
        watch.finish().exited(130);
    }
}

#[test]
fn a_restart_stops_the_command_first_and_signals_reach_it() {
    let world = World::started(User::Unprivileged);
    let server = "import os, signal, sys, time\n\
        def stop(number, _): time.sleep(0.2); print('got', number, flush=True); sys.exit()\n\
        signal.signal(2, stop); signal.signal(15, stop)\n\
        os.write(1, b'got going\\n'); time.sleep(60)";
    // The shell ends at once, and leaves the server to end by itself.
    let shell = ["sh", "-c", "python3 -c \"$0\"; true", server];
    let mut watch = world.cavvy(["watch", ".", "--restart", "--"]).args(shell).spawn();
    assert_eq!(line_after(&mut watch, "got"), "going");
    put(&world, "a");
    assert_eq!([(); 2].map(|()| line_after(&mut watch, "got")), ["15", "going"]);
    watch.signal(Signal::INT);
    assert_eq!(line_after(&mut watch, "got"), "2");
    watch.finish().exited(130);

    let watch =
        world.cavvy(["watch", "a", "--json", "--postpone", "--", "cp", "a", "copy"]).spawn();
    watch.expect("watching");
    world.shell("echo new > ~/next; mv ~/next a");
    eventually("the command has run", || world.read("copy").is_some_and(|it| it == "new\n"));
}
