//! Tests of agent files.

use super::*;
use crate::args::{Command, parse};

/// Reads the first of these files. Their folder is spelt `@` in an error and in the paths.
async fn load(files: &[(&str, &str)], reset: &[String]) -> Result<SessionOptions, String> {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().canonicalize().unwrap();
    for (name, text) in files {
        std::fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        std::fs::write(root.join(name), text).unwrap();
    }
    let short = |text: &String| text.replace(root.to_str().unwrap(), "@");
    match read(&root.join(files[0].0), reset).await {
        Ok(mut options) => {
            let commands = options.tools.iter_mut().flat_map(|tool| &mut tool.command);
            let policies = options.policies.iter_mut().map(|file| &mut file.name);
            commands
                .chain(policies)
                .chain(&mut options.mounts)
                .for_each(|path| *path = short(path));
            Ok(options)
        }
        Err(Failure::Refused(problem)) => Err(short(&problem.message)),
        Err(other) => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_file_can_say_whatever_the_flags_can() {
    let file = r#"
        name = "n"
        harness = "h"
        model = "p/m"
        profiles = ["rust"]
        permissions = "edit"
        on_ask = "deny"
        timeout = "90s"
        staged = true
        track_all = true
        background = true
        disable_tools = ["web"]
        provider_tools = "web_search"
        max_iterations = 3
        max_cost = 1
        max_session_cost = 2.5
        native_options = { effort = "high" }
        meta = { team = "a" }
        instructions = "i"
        until = "check"
        goal = true
        repeat_guard = true
        failure_guard = true
        start_iterations = 1
        iterations_per_task = 2
        max_prose = 3
        max_repeats = 4
        max_failures = 5
        mounts = ["/m:rw"]
        env = ["A=b"]
        hide = [".env"]
        git = "write"
        allow_hosts = ["example.com"]
        secrets = ["T@example.org"]
        forward_in = [5432]
        forward_out = ["1:2"]
        memory = "2G"
        pids = 9
        cpus = 1.5
    "#;
    let flags = "resume --name n --harness h --model p/m --profile rust --permissions edit \
        --on-ask deny --timeout 90s --staged --track-all --background --disable-tool web \
        --provider-tool web_search --max-iterations 3 --max-cost 1 --max-session-cost 2.5 \
        --option effort=high --instructions i --until check --goal --repeat-guard --failure-guard \
        --start-iterations 1 --iterations-per-task 2 --max-prose 3 --max-repeats 4 \
        --max-failures 5 --mount /m:rw --env A=b --hide .env --git write --allow-host example.com \
        --secret T@example.org --forward-in 5432 --forward-out 1:2 --memory 2G --pids 9 --cpus 1.5 \
        --meta team=a abcd hi";
    let Command::Resume(resume) = parse(flags).unwrap().command else { panic!("not resume") };
    let expected = crate::commands::request::resume(resume).await.unwrap().settings;
    assert_eq!(load(&[("a.toml", file)], &[]).await, Ok(expected));
}

#[tokio::test]
async fn paths_start_at_the_file_that_has_them() {
    let main = "\u{feff}instructions_file = 'words.md'\r\npolicies = ['p.toml']\r\n\
        mounts = ['data:rw']\r\noutput_schema = 's.json'\r\n\
        [[tool]]\r\nname = 'a'\r\ncommand = ['./run', './x']\r\nschema = { type = 'object' }\r\n\
        [[tool]]\r\nname = 'b'\r\ncommand = '''\r\none\r\ntwo'''\r\nschema = '{}'\r\n\
        [[tool]]\r\nname = 'c'\r\ncommand = ['./of-the-workdir']\r\n\
        [[agent]]\r\nfile = 'sub/b.toml'\r\nmodel = 'p/mine'\r\n";
    let sub = "name = 'b'\ndescription = 'd'\nmodel = 'p/its'\ninstructions_file = 'words.md'";
    let files = [
        ("x/a.toml", main),
        ("x/words.md", "outer"),
        ("x/p.toml", "# none"),
        ("x/s.json", "{}"),
        ("x/run", ""),
        ("x/sub/b.toml", sub),
        ("x/sub/words.md", "inner"),
    ];
    let tool = |name: &str, schema: &str, command: &[&str]| Tool {
        name: name.into(),
        input_schema: schema.into(),
        command: command.iter().map(|word| word.to_string()).collect(),
        ..Default::default()
    };
    let options = SessionOptions {
        name: "b".into(),
        model: "p/mine".into(),
        instructions: Some("inner".into()),
        ..Default::default()
    };
    let expected = SessionOptions {
        instructions: Some("outer".into()),
        policies: vec![PolicyFile { name: "@/x/p.toml".into(), text: "# none".into() }],
        mounts: vec!["@/x/data:rw".into()],
        output_schema: Some("{}".into()),
        tools: vec![
            tool("a", r#"{"type":"object"}"#, &["@/x/run", "./x"]),
            tool("b", "{}", &["sh", "-c", "one\ntwo"]),
            tool("c", "", &["./of-the-workdir"]),
        ],
        agents: vec![SubAgent {
            name: "b".into(),
            description: "d".into(),
            options: Some(options),
        }],
        ..Default::default()
    };
    assert_eq!(load(&files, &[]).await, Ok(expected));
    let reset = ["instructions", "policies", "mounts", "output_schema", "tools", "agents"];
    assert_eq!(load(&files, &reset.map(String::from)).await, Ok(SessionOptions::default()));
}

#[test]
fn a_flag_replaces_a_value_and_adds_to_a_list() {
    let options = |seconds, nanos, model: &str, hide: &[&str]| SessionOptions {
        timeout: Some(prost_types::Duration { seconds, nanos }),
        model: model.into(),
        hide: hide.iter().map(|glob| glob.to_string()).collect(),
        ..Default::default()
    };
    let merged = overridden(options(60, 0, "file", &["a"]), &options(0, 5, "", &["b"]));
    assert_eq!(merged, options(0, 5, "file", &["a", "b"]));
}

#[tokio::test]
async fn an_error_has_its_file_and_line() {
    let deep: String = (1..=9).map(|n| format!("[[{}]]\n", vec!["agent"; n].join("."))).collect();
    let wide = "[[agent]]\nfile = 'small.toml'\nname = 'N'\n";
    let wide: String = (0..200).map(|n| wide.replace('N', &n.to_string())).collect();
    for (text, expected) in [
        ("\nmodle = 'x'", "a.toml:2: unknown key `modle`; did you mean `model`?"),
        ("[[tools]]", "a.toml:1: unknown key `tools`; did you mean `tool`?"),
        ("[[tool]]\ncomand = 'x'", "a.toml:2: unknown key `comand`; did you mean `command`?"),
        ("[[tool]]\nxyz = 1", "a.toml:2: unknown key `xyz`. Valid here: command, description,"),
        (
            "permissions = 'readonly'",
            "a.toml:1: unknown value `readonly`; did you mean `read-only`",
        ),
        ("\n\npids = 'x'", "a.toml:3: `pids`: invalid type: string \"x\", expected a whole number"),
        ("timeout = 30", "a.toml:1: `timeout` takes a time such as"),
        ("max_cost = nan", "a.toml:1: `max_cost` takes a number"),
        ("# nothing", "a.toml:1: this agent file has no settings"),
        ("```toml\nname = 'a'", "a.toml:1: remove this Markdown fence"),
        ("\nname\u{a0}= 'a'", "a.toml:2: this line has U+00A0 for a plain space"),
        ("\nname = ", "a.toml:2: "),
        ("policy = 'p.toml'", "a.toml:1: write each policy as a [[policy]] table"),
        ("policies = [\n'small.toml',\n'gone']", "a.toml:3: cannot read @/gone: "),
        ("instructions_file = '.'", "a.toml:1: @/. is not a regular file"),
        ("instructions = ''\ninstructions_file = 'x'", "a.toml:2: give `instructions` or"),
        ("output_schema = '{'", "a.toml:1: `output_schema` is not JSON"),
        ("\n[[tool]]\nname = 'a'", "a.toml:2: this tool needs a `command`"),
        ("[[agent]]\nname = 'a b'", "a.toml:1: this agent needs a `name`"),
        ("[[agent]]\nname = 'a'\n[[agent]]\nname = 'a'", "a.toml:3: an earlier agent has the name"),
        ("[[agent]]\nfile = 'back.toml'", "back.toml:3: ./a.toml includes itself"),
        (&deep, "a.toml:9: agents are nested more than 8 deep"),
        (&wide, "a.toml:383: an agent may have 128 files"),
    ] {
        let back = ("back.toml", "\n[[agent]]\nfile = './a.toml'");
        let error =
            load(&[("a.toml", text), back, ("small.toml", "name = 'e'")], &[]).await.unwrap_err();
        assert!(error.starts_with(&format!("@/{expected}")), "{text}: {error}");
    }
}

#[tokio::test]
async fn an_inline_policy_keeps_its_values_and_its_lines() {
    let text = r#"name = "outer"
        policy = [{ name = "first", if_labels.a = "1", if_labels."b c" = "2" }]
        [[agent]]
        name = "inner"

        [[agent.policy]] # a remark
        reason = """two
        lines"""
        on = [
            "input", # another
            "output",
        ]
        [[agent.tool]]
        name = "between"
        command = "true"
        [[agent.policy]]
        name = 'third'
        [agent.policy.set_labels]
        tainted = "1"
    "#;
    let options = load(&[("a.toml", text)], &[]).await.unwrap();
    let whole: toml::Table = text.parse().unwrap();
    let inner = options.agents[0].options.as_ref().unwrap();
    for (file, expected, words) in [
        (&options.policies[0], &whole["policy"], &["first", "b c"][..]),
        (
            &inner.policies[0],
            &whole["agent"][0]["policy"],
            &["lines", "output", "third", "tainted"],
        ),
    ] {
        let copy: toml::Table = file.text.parse().unwrap();
        assert_eq!((copy.len(), &copy["policy"]), (1, expected));
        for word in words {
            let line = |text: &str| text.lines().position(|line| line.contains(word));
            assert_eq!(line(&file.text), line(text), "{word} in {}", file.text);
        }
    }
}

#[tokio::test]
async fn each_limit_may_be_reached_but_not_passed() {
    for past in [0, 1] {
        let nested: String = (1..=8 + past)
            .map(|depth| format!("[[{}]]\nname = 'a'\n", vec!["agent"; depth].join(".")))
            .collect();
        let policies = |count| format!("policies = {:?}", vec!["p.toml"; count]);
        let large = "#".repeat((1 << 20) - 100);
        let rest = format!("{:#<1$}", policies(3), 300 + past);
        for (main, policy, words) in [
            (nested, "", "8 deep"),
            (policies(127 + past), "", "128 files"),
            (rest, &large, "3 MiB"),
        ] {
            let error = load(&[("a.toml", &main), ("p.toml", policy)], &[]).await.err();
            assert_eq!(
                error.map(|error| error.contains(words)),
                (past == 1).then_some(true),
                "{words}"
            );
        }
    }
}
