//! A pattern or a rule with a slip works as it was meant, or is refused with the remedy.

use cavvy_tests::fixture::{Fleet, Runtime, User, World};
use cavvy_tests::model::Reply;

use super::{LOOK, denying, look, project, started};

#[test]
fn a_path_in_any_form_hides_its_files() {
    let world = started("");
    world.shell("ln -s project ../link");
    let full = |path: &str| world.home().join(path).display().to_string();
    for (pattern, seen) in [
        (&*full("project/plans/*"), "abcd"),
        (&full("link/plans"), "abcd"),
        ("~/project/plans/", "abcd"),
        ("../project/a.txt", "bcde"),
        (" ./plans//e.txt ", "abcd"),
        ("{a, b}.txt", "cde"),
    ] {
        assert_eq!(look(world.exec(LOOK).option("--hide", pattern)).0, seen, "{pattern}");
    }
    world.configure("[defaults]\nhide = ['~/project/a.txt', '~/other/b.txt']");
    assert_eq!(look(world.exec(LOOK)).0, "bcde");
    let mounting = |folder| world.exec("true").option("--mount", world.create_folder(folder));
    mounting("../other").refused("INVALID_REQUEST").mentions(&["~/other/b.txt", "would show it"]);
    look(mounting("../third"));
}

#[test]
fn every_option_refuses_a_pattern_that_cannot_match() {
    let world = started("");
    let outside = world.home().join("other/a.txt").display().to_string();
    for (pattern, remedy) in [
        ("a.txt,b.txt", "each pattern by itself"),
        ("“a.txt”", "type the text anew"),
        ("plans\\*", "put / between"),
        (&outside, "outside the workdir"),
    ] {
        for flag in ["--hide", "--show", "--no-undo"] {
            world.exec("true").option(flag, pattern).refused("INVALID_REQUEST").mentions(&[remedy]);
        }
        for flag in ["--include", "--exclude"] {
            let watch = world.cavvy(["watch", "."]).option(flag, pattern);
            watch.refused("INVALID_REQUEST").mentions(&[remedy]);
        }
    }
    look(world.exec("true").args(["--hide", "a.txt", "--show", "b.txt", "--no-undo", "c.txt"]));
    for host in ["example.com,example.org", "my–host.example.com", "Ask"] {
        world
            .exec("true")
            .option("--allow-host", host)
            .refused("INVALID_REQUEST")
            .mentions(&[host]);
    }
    look(world.exec("true").option("--allow-host", " my-host.example.com"));
    world.configure("[defaults]\nhide = ['a.txt b.txt']");
    world.exec("true").refused("INVALID_REQUEST").mentions(&["[defaults]", "by itself"]);
}

#[test]
fn a_slip_that_the_workdir_gives_away_is_refused() {
    let world = started("");
    world.shell("mkdir keys; echo API_KEY=plum-0123456789 > keys/.env");
    for (slip, remedy, cured) in [
        ("*.TXT", "has *.txt", "*.txt"),
        (".txt", "write *.txt", "**/.txt"),
        ("Plans", "has plans", "**/Plans"),
        ("keys plans", "by itself", "old plans"),
    ] {
        world.configure("");
        world.exec("true").option("--hide", slip).refused("INVALID_REQUEST").mentions(&[remedy]);
        world.configure(&format!("defaults.hide = ['{slip}']"));
        world.exec("true").refused("INVALID_REQUEST").mentions(&["[defaults]", remedy]);
        world.configure(&format!("defaults.hide = ['{cured}']"));
        look(world.exec("true").option("--hide", cured));
    }
    let under = |condition: &str| {
        let policy = denying("git").replace("runs = ['git']", condition).replace(":bash", "");
        world.exec("true").option("--policy", world.write("../policy.toml", policy))
    };
    under("paths = ['keys plans']").refused("INVALID_POLICY").mentions(&["by itself"]);
    for valid in
        ["paths = ['old plans']", "runs = ['git', 'mv']", "runs = ['npm', 'run', 'publish']"]
    {
        look(under(valid));
    }
    for (pattern, is_slip) in [(".evn", true), (".env", false), ("a.txt", false)] {
        world.write("id.key", "secret");
        let turn = world.exec("true").option("--show", pattern).turn().succeeded();
        let notice = turn.notices("secrets_hidden").concat();
        assert_eq!(notice.contains(&format!("--show [{pattern:?}]")), is_slip, "{notice}");
    }
}

#[test]
fn policy_check_reads_paths_as_a_run_in_its_folder_does() {
    let world = started("");
    let full = |path: &str| world.workdir().join(path).display().to_string();
    for (paths, tool, text, code) in [
        (&*full("plans/*"), "read", "plans/e.txt", 1),
        (&full("plans/*"), "bash", "cat plans/e.txt", 1),
        (&full("plans/*"), "read", "a.txt", 0),
        ("plans/*", "read", &full("plans/e.txt"), 1),
        ("plans/*", "read", &full("../plans/e.txt"), 0),
    ] {
        let policy = format!(
            "[[policy]]\nname = 'p'\non = ['tool_call']\npaths = [{paths:?}]\naction = 'deny'"
        );
        world.write("../p.toml", policy);
        let on = format!("tool_call:{tool}");
        let check = world.cavvy(["policy", "check", "../p.toml", "--on", &on, "--text", text]);
        check.output().exited(code);
    }
}

#[test]
fn a_rule_that_would_let_its_command_pass_is_refused() {
    let world = started("");
    let push = |condition: &str| {
        let policy = denying("git").replace("runs = ['git']", condition);
        world.exec("git push").option("--policy", world.write("../policy.toml", policy))
    };
    for (slip, remedy, cured) in [
        (r#"matches = "\bpush\b""#, "single quotes", r"matches = '\bpush\b'"),
        (r#"runs = ["git", "push:*"]"#, r#"write ["git", "push"]"#, r#"runs = ["git", "push"]"#),
        (r#"runs = ["git push"]"#, r#"write ["git", "push"]"#, r#"runs = ["git", "push"]"#),
    ] {
        push(slip).refused("INVALID_POLICY").mentions(&["policy.toml:4", remedy]);
        push(cured).turn().ended("denied", 125);
    }
}

#[test]
fn a_policy_names_a_tool_that_exists_and_a_path_in_any_form() {
    let world = started("");
    let run = |tool: &str| {
        let policy = format!(
            "[[policy]]\nname = 'p'\non = ['tool_call:{tool}']\npaths = [{:?}]\naction = 'deny'",
            world.workdir().join("plans/*")
        );
        world.run(Runtime::Builtin, "Go.").option("--policy", world.write("../p.toml", policy))
    };
    run("write_file").refused("INVALID_POLICY").mentions(&["write_file", "bash, read, write"]);
    let write = |path| Reply::of([cavvy_tests::model::Item::write(path, "x")]);
    world.model.script([write("plans/new"), write("new"), Reply::text("Done.")]);
    assert_eq!(run("write").turn().succeeded().files(), ["created new"]);
}

on_every_runtime!(a_policy_on_a_file_tool_binds_the_shell_too);
fn a_policy_on_a_file_tool_binds_the_shell_too(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.shell("mkdir plans; echo plum > plans/a; echo pear > b");
    let policy =
        "[[policy]]\nname = 'p'\non = ['tool_call:read']\npaths = ['plans']\naction = 'deny'";
    world.model.script([Reply::shell("cat plans/a"), Reply::shell("cat b"), Reply::text("Done.")]);
    world
        .run(runtime, "Go.")
        .option("--policy", world.write("../p.toml", policy))
        .turn()
        .succeeded();
    let told = world.model.last_request().tool_results().concat();
    assert!(told.contains("pear") && !told.contains("plum"), "{told}");
}

#[test]
fn show_takes_a_path_in_any_form() {
    let world = started("");
    world.shell("echo API_KEY=plum-0123456789 > plans/.env; ln -s project ../link");
    let linked = world.home().join("link/plans/.env").display().to_string();
    for (pattern, is_shown) in
        [(&*linked, true), ("~/project/plans/", true), (" .{env,npmrc}", true), ("./.env", false)]
    {
        let seen = look(world.exec("cat plans/.env").option("--show", pattern)).0;
        assert_eq!(seen.contains("plum"), is_shown, "{pattern}");
    }
    let elsewhere = world.exec("true").args(["--show", "~/other/.env"]);
    elsewhere.refused("INVALID_REQUEST").mentions(&["outside the workdir", "--mount FILE"]);
}

#[test]
fn an_upload_reads_patterns_on_the_clients_machine() {
    let mut fleet = Fleet::start("");
    fleet.add("a", Runtime::Builtin, "");
    let world = &fleet.world;
    project(world);
    world.shell("echo API_KEY=plum-0123456789 > .env; touch x,y; ln -s project ../link");
    let linked = world.home().join("link/plans/*").display().to_string();
    let upload = || fleet.exec("find . -type f | sort; cat .env").args(["--upload"]);
    let hide = ["~/project/a.txt", "{b, c}.txt", "x,y", &linked];
    let cli = hide.iter().fold(upload(), |cli, pattern| cli.option("--hide", pattern));
    let (seen, _) = look(cli.args(["--show", "~/project/.env", "--no-undo", "~/project/d.txt"]));
    assert_eq!(seen, "./.env\n./d.txt\nAPI_KEY=plum-0123456789\n");
    for flag in ["--hide", "--show"] {
        let alone = fleet.cavvy(["upload", "."]).args([flag, "a.txt,b.txt"]);
        alone.refused("INVALID_REQUEST").mentions(&["each pattern by itself"]);
    }
}
