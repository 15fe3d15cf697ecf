//! `--hide`: what matches cannot be read, replaced, stored or restored.

use cavvy_tests::fixture::{Cli, Runtime, Turn, User, World, assert_mentions, eventually};
use cavvy_tests::model::Reply;
use rustix::process::Signal;

use super::printed;
use crate::probes::{Probes, python};

const SECRET: &str = "s3cr3t";
const FILES: &str = "mkdir -p conf/keys node_modules/pkg shut src real
    for file in .env conf/prod.yml conf/keys/id node_modules/pkg/.env shut/.env real/key; do
        echo s3cr3t in $file > $file
    done
    echo public | tee public.key src/a
    ln .env src/hard; ln conf/keys/id node_modules/hard; ln -s .env soft; ln -s real/key link.key";

/// Switches off the hiding of secrets by their names, so that only `--hide` is at work.
fn showing(cli: Cli) -> Cli {
    cli.option("--show", "*")
}

fn hiding(cli: Cli) -> Cli {
    let patterns = [".env", "/conf/prod.yml", "keys/", "*.key", "!public.key"];
    patterns.iter().fold(showing(cli), |cli, pattern| cli.option("--hide", pattern))
}

fn is_stored(world: &World, text: &str) -> bool {
    let grep =
        format!("grep -rlsF --exclude-dir=runtimes '{text}' '{}' || true", world.state().display());
    !world.shell(&grep).is_empty()
}

/// The changes whose diff is withheld.
fn withheld(turn: &Turn) -> Vec<&str> {
    let files = turn.done()["files"].as_array().unwrap().iter();
    files
        .filter(|file| file["diff_omitted"] == "hidden")
        .filter_map(|file| file["path"].as_str())
        .collect()
}

as_both_users!(a_hidden_file_cannot_be_reached_by_any_name);
fn a_hidden_file_cannot_be_reached_by_any_name(user: User) {
    let world = World::started(user);
    world.shell(&format!("{FILES}\nchmod 0 shut"));
    let read = |path: &str| format!("grep -q in {path}");
    let reads = Probes::default()
        .with("its name", read(".env"))
        .with("an anchored pattern", read("conf/prod.yml"))
        .with("a folder", read("conf/keys/id"))
        .with("an ignored folder", read("node_modules/pkg/.env"))
        .with("a symbolic link", read("soft"))
        .with("a hard link", read("src/hard"))
        .with("a hard link into a folder", read("node_modules/hard"))
        .with("the target of a matching link", read("real/key"))
        .with("a new link", format!("ln .env new && {} && rm new", read("new")))
        .with("a folder that was closed", format!("chmod 755 shut; {}", read("shut/.env")));
    let writes = Probes::default()
        .with("renaming its folder", "mv conf moved && mv moved conf")
        .with("renaming it", "mv .env moved && mv moved .env")
        .with("changing its mode", "chmod 600 .env")
        .with("replacing it", "echo in > /tmp/x && mv /tmp/x conf/prod.yml")
        .with("removing a matching link", "rm link.key");
    let rename = |from: &str, to: &str| python(&format!("os.rename('{from}', '{to}')"));
    let rest = Probes::default()
        .with("an exception", "cat public.key")
        .with("a rename into its folder", rename("src/a", "conf/a"))
        .with("a rename out of it", rename("conf/a", "src/a"));
    let script = reads.script() + &writes.script() + &rest.script();

    let anywhere = format!("! grep -rsl '[s]3cr3t' . /.cavvy\n{script}");
    for mode in [&["--staged"][..], &[]] {
        let turn = hiding(world.exec(&anywhere)).args(mode).turn().succeeded();
        let output = printed(&turn);
        reads.assert_refused(&output);
        writes.assert_refused(&output);
        rest.assert_allowed(&output);
        assert!(output.starts_with("its name"), "{output}");
        assert_eq!((turn.files().len(), turn.notices("hidden_closed").len()), (0, 1));
    }
    assert!(!is_stored(&world, SECRET) && is_stored(&world, "public"));

    // A link's target is hidden in a mount too.
    world.shell("mkdir ../beside; echo in > ../beside/target; ln -s ../beside/target away.key");
    let mounted = Probes::default().with("a mount", read("../beside/target"));
    for mount in ["beside", "beside/target"] {
        let exec = || world.exec(&mounted.script()).option("--mount", world.home().join(mount));
        mounted.assert_refused(&hiding(exec()).output().exited(0).out());
        mounted.assert_allowed(&exec().output().exited(0).out());
    }

    let output = showing(world.exec(&script)).output().exited(0).out();
    [reads, writes, rest].iter().for_each(|probes| probes.assert_allowed(&output));
    assert!(is_stored(&world, SECRET));
    world.exec("true").option("--hide", "[a").refused("INVALID_REQUEST").mentions(&["[a"]);
}

#[test]
fn a_new_matching_file_is_listed_and_neither_stored_nor_restored() {
    let mut world = World::started(User::Unprivileged);
    world.shell(FILES);
    let write =
        "printf 's3c%s' r3t > new.key; mkdir src/keys; cp new.key src/keys/run; echo x > plain";
    let listed = ["created new.key", "created plain", "created src/keys/run"];

    let staged = hiding(world.exec(write)).args(["--staged"]).turn().succeeded();
    assert_eq!(
        (staged.files(), withheld(&staged)),
        (listed.map(String::from).into(), vec!["new.key", "src/keys/run"])
    );
    assert!(!world.cavvy(["diff", staged.session()]).output().report().contains(SECRET));
    world.cavvy(["apply", staged.session()]).refused("CONFLICT").mentions(&["new.key", "--force"]);
    world.cavvy(["apply", staged.session(), "--force"]).output().exited(1);
    assert_eq!([world.read("plain"), world.read("new.key")], [Some("x\n".into()), None]);
    world.cavvy(["discard", staged.session()]).output().exited(0);
    world.shell("rm plain");

    let turn = hiding(world.exec(write)).turn().succeeded();
    assert_eq!(
        (turn.files(), withheld(&turn)),
        (listed.map(String::from).into(), vec!["new.key", "src/keys/run"])
    );
    world.cavvy(["undo", "--force", turn.session()]).output();
    assert_eq!([world.read("plain"), world.read("new.key")], [None, Some(SECRET.into())]);

    // A turn that a crash cuts short, and a person's edit of another secret.
    let mut live = hiding(world.exec("cp /dev/null late.key; echo ready; sleep 600")).live();
    let session = live.session();
    live.next("output");
    world.stop(Signal::KILL);
    world.shell("echo more >> .env; echo s3cr3t > late.key");
    world.start();
    let diff = || world.cavvy(["diff", "--json", &session]).output().out();
    eventually("the turn is recovered", || diff().contains("late.key"));
    assert_mentions(&diff(), &["hidden"]);
    assert!(![".env", SECRET].iter().any(|it| diff().contains(it)), "{}", diff());
    assert!(!is_stored(&world, SECRET));
}

#[test]
fn a_warm_sandbox_is_kept_only_while_it_hides_all() {
    let world = World::started(User::Unprivileged);
    world.shell(FILES);
    let session = hiding(world.exec("touch /tmp/warm")).args(["--keep"]).turn().succeeded();
    let look = || {
        let script = "ls /tmp/warm; cat .env src/*.key; touch /tmp/warm";
        world.exec(script).option("--session", session.session()).args(["--keep"]).output().out()
    };
    assert_eq!(look(), "/tmp/warm\n");
    world.write("src/new.key", SECRET);
    world.shell(r"echo s3cr3t > $(printf 'src/\377.key')");
    assert_eq!([look(), look()], ["", "/tmp/warm\n"]);
    world.shell("cp .env copy; mv copy .env");
    assert_eq!(look(), "");
}

#[test]
fn git_and_the_instructions_do_not_give_a_hidden_file_away_in_silence() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    world.shell("echo s3cr3t > .env; echo a > a");
    world.commit_all();
    world.shell("echo s3cr3t > new.key");
    let status = hiding(world.exec("git status --short && git diff")).turn().succeeded();
    assert_eq!(status.joined("output", "data"), "");
    assert_mentions(&status.notices("hidden_in_git").concat(), &[".env", "--hide .git"]);
    let show = || hiding(world.exec("git show HEAD:.env"));
    assert_eq!(show().output().exited(0).out(), "s3cr3t\n");
    let whole = show().option("--hide", ".git").turn();
    assert!(!whole.output.report().contains(SECRET) && whole.notices("hidden_in_git").is_empty());

    let is_sent = |cli: Cli| {
        world.model.script([Reply::text("Hello.")]);
        let turn = cli.turn().succeeded();
        let sent = format!("{:?}", world.model.last_request()).contains(SECRET);
        assert_eq!(turn.notices("instructions_skipped").is_empty(), sent);
        sent
    };
    let run = || world.run(Runtime::Codex, "Hello.");
    for link in ["ln -s", "ln"] {
        world.shell(&format!("rm -f AGENTS.md; {link} new.key AGENTS.md"));
        assert!(!is_sent(hiding(run())));
    }
    assert!(is_sent(showing(run())));
    world.shell("git config http.extraheader s3cr3t; ln -sf .git/config AGENTS.md");
    assert!(!is_sent(run()));
}
