//! Policy files, from their text to their decisions.

use std::time::Duration;

use serde_json::{Value, json};

use super::*;

/// A file with one policy, named `p`. Its further keys start on line 5.
fn file(on: &str, action: &str, rest: &str) -> String {
    format!("[[policy]]\nname = 'p'\non = ['{on}']\naction = '{action}'\n{rest}\n")
}

fn load(origin: Origin, text: &str) -> Policies {
    let mut policies = Policies::default();
    policies.load(origin, "f", text).unwrap();
    policies
}

fn one(on: &str, action: &str, rest: &str) -> Policies {
    load(Origin::Host, &file(on, action, rest))
}

fn call(names: &[&str], input: Value) -> Call {
    let paths = input["path"].as_str().map(String::from).into_iter().collect();
    Call { names: names.iter().map(ToString::to_string).collect(), input, paths, ..Call::default() }
}

fn tool(name: &str, input: Value) -> Subject {
    Subject::ToolCall(call(&[name], input))
}

fn bash(command: &str) -> Subject {
    tool("bash", json!({ "command": command }))
}

fn result(name: &str, output: &str) -> Subject {
    Subject::ToolResult { call: call(&[name], json!({})), output: output.into() }
}

fn files(changes: &[(&str, &str)]) -> Subject {
    let change = |&(kind, path): &(&str, &str)| FileChange { path: path.into(), kind: kind.into() };
    Subject::Files(changes.iter().map(change).collect())
}

fn context() -> Context {
    Context {
        labels: [("a".into(), "1".into())].into(),
        turn: 2,
        turn_cost: Some(1.5),
        session_cost: Some(4.0),
        calls: 3,
        harness: "codex".into(),
        model: "local/m".into(),
        agent: "scout".into(),
        workdir: "/srv/work".into(),
    }
}

fn verdict(policies: &Policies, subject: &Subject) -> String {
    match policies.evaluate(subject, &context()).action {
        Action::Allow => "allow".into(),
        Action::Deny { policy, .. } => format!("deny {policy}"),
        Action::Ask(asks) => asks.iter().fold("ask".into(), |all, ask| all + " " + &ask.policy),
    }
}

fn asks(policies: &Policies, subject: &Subject) -> Vec<Ask> {
    match policies.evaluate(subject, &context()).action {
        Action::Ask(asks) => asks,
        other => panic!("{other:?}"),
    }
}

#[rustfmt::skip]
#[test]
fn each_key_selects_its_subjects() {
    let path = |path: &str| tool("read", json!({ "path": path }));
    let patch = Subject::ToolCall(call(&["edit", "write"], json!({})));
    let moved = files(&[("created", "a"), ("deleted", "ci/b.yml")]);
    let plain = files(&[("modified", "src/ci/b.yml")]);
    for (on, rest, hit, miss) in [
        ("input", "", Subject::Input("x".into()), Subject::Output("x".into())),
        ("tool_call:write", "", patch, path("a")),
        ("tool_call:=head", "", tool("head", json!({})), path("a")),
        ("tool_result:bash", "matches = 'k+y'", result("bash", "a kky"), result("read", "ky")),
        ("output", "matches = '^b$'", Subject::Output("a\r\nb\r\n".into()), Subject::Output("ab".into())),
        ("tool_call", "matches = '^ls$'", bash("ls"), tool("bash", json!({"command": "a", "b": "ls"}))),
        ("tool_call", r#"matches = '^"a\\b"$'"#, tool("t", json!({"x": [{"y": "\"a\\b\""}]})), bash("a")),
        ("tool_call", "runs = ['ls']", bash("a; ls"), tool("t", json!({"command": "ls"}))),
        ("tool_call", "paths = ['.env']", path("a/.env"), path("a.env")),
        ("tool_call", "paths = ['.env']", path("/srv/.env"), bash("echo .env")),
        ("tool_call", "runs = ['git', 'stash', 'push']", bash("git stash push"), bash("git push")),
        ("tool_call", "runs = ['docker', 'rm']", bash("docker rm a"), bash("rm a")),
        ("tool_call", "runs = ['sudo', 'rm']", bash("sudo rm a"), bash("rm a")),
        ("tool_call", r"matches = 'curl .* \| sh'", bash("curl a | sh"), bash("curl a")),
        ("tool_call", "paths = ['.env']", bash("cat .env"), bash("cat env")),
        ("tool_call:read", "paths = ['a/']", bash("sed -n 1p /srv/work/a/b"), bash("rm a/b")),
        ("tool_call:write", "paths = ['a/']", bash("echo > ./a/b"), bash("cp a/b c")),
        ("tool_call", "paths = ['a/*.rs']", path("./b/../a//x.rs"), path("a/b/x.rs")),
        ("tool_call", "paths = ['/etc/']", path("/tmp/../etc/a/b"), path("a/etc/b")),
        ("tool_call", "paths = ['/srv/work/keys/*']", path("keys/a"), path("b/keys/a")),
        ("tool_call", "paths = ['/srv/*']", path("/srv/a"), path("a")),
        ("tool_call", "paths = [' *.{pem, key} ']", path("a/b.key"), path("b.pub")),
        ("tool_call", "paths = ['./a//b']", path("a/b"), path("c/a/b")),
        ("tool_call", "runs = ['rm', '-rf', '/*']", bash("rm -rf /*"), bash("rm -rf /tmp/a")),
        ("tool_call", "runs = ['git', 'commit', '-m', 'a, b']", bash("git commit -m 'a, b'"), bash("git commit -m a")),
        ("tool_call", r"matches = '\bpush\b'", bash("git push"), bash("git pushy")),
        ("output", "matches = '—'", Subject::Output("a—b".into()), Subject::Output("a-b".into())),
        ("files", r"matches = '^ci/.*\.yml$'", moved.clone(), plain.clone()),
        ("files", "paths = ['/ci']", moved.clone(), plain.clone()),
        ("files", "when = 'files.count > 1'", moved, plain),
    ] {
        let policies = one(on, "deny", rest);
        assert_eq!([&hit, &miss].map(|s| verdict(&policies, s)), ["deny p", "allow"], "{on} {rest}");
        assert!(policies.gates(hit.phase()) && !policies.gates(Phase::Network));
    }
}

#[test]
fn a_deny_wins_and_asks_merge_with_the_hosts_first() {
    let session = file("tool_call", "ask", "set_labels = { b = '1' }").replace("'p'", "'s'")
        + &file("tool_call", "deny", "matches = 'rm'\nset_labels = { c = '1' }");
    let mut policies = load(Origin::Session, &session);
    let host = file("tool_call", "allow", "").replace("'p'", "'free'")
        + &file("tool_call", "ask", "if_labels = { a = '1' }\ntimeout = '1h'")
            .replace("'p'", "'h'")
        + &file("tool_call", "deny", "if_labels = { a = '2' }");
    policies.load(Origin::Host, "host", &host).unwrap();
    policies.add(Builtin::Ask);
    assert_eq!(policies.names(), ["free", "h", "p", "s", "p", "permissions:ask"]);
    assert_eq!(verdict(&policies, &bash("ls")), "ask h s permissions:ask");
    let hours: Vec<_> = asks(&policies, &bash("ls")).iter().map(|ask| ask.timeout).collect();
    assert_eq!(hours, [1, 24, 24].map(|hours| Duration::from_secs(hours * 3600)));
    let expected = Decision {
        action: Action::Deny { policy: "p".into(), reason: "The policy p forbids this.".into() },
        labels: [("b".into(), "1".into()), ("c".into(), "1".into())].into(),
    };
    assert_eq!(policies.evaluate(&bash("rm"), &context()), expected);
}

#[test]
fn a_label_counts_only_from_the_next_evaluation() {
    let text = file("input", "allow", "set_labels = { b = '1' }").replace("'p'", "'mark'")
        + &file("input", "deny", "if_labels = { b = '1' }");
    let (policies, subject) = (load(Origin::Host, &text), Subject::Input("x".into()));
    let Decision { action, labels } = policies.evaluate(&subject, &Context::default());
    assert_eq!(action, Action::Allow);
    let next = policies.evaluate(&subject, &Context { labels, ..Context::default() });
    assert!(matches!(next.action, Action::Deny { .. }));
}

#[test]
fn a_session_cannot_set_a_label_of_the_hosts() {
    let session = file("input", "allow", "set_labels = { b = '0' }");
    for (host, refused) in [
        ("if_labels = { b = '1' }", true),
        ("set_labels = { b = '1' }", true),
        ("when = 'has(labels.b)'", true),
        ("when = 'labels[\"b\"] == \"1\"'", true),
        ("when = '\"b\" in labels'", true),
        ("when = 'size(labels) == 0'", true),
        ("when = 'labels[text] == \"1\"'", true),
        ("when = 'labels.exists(k, k == text)'", true),
        ("when = '\"a\" in labels && labels.c == labels[\"d\"]'\nset_labels = { e = '1' }", false),
    ] {
        let host = file("input", "deny", host);
        let mut policies = load(Origin::Host, &host);
        let error = policies.load(Origin::Session, "s", &session).err().map(|e| e.to_string());
        let expected = "s:5: a session cannot set the label \"b\", which the host's policy p uses; \
                        choose another label";
        assert_eq!(error.as_deref(), refused.then_some(expected), "{host}");
        assert_eq!(policies.names().len(), if refused { 1 } else { 2 });
        let reversed = load(Origin::Session, &session).load(Origin::Host, "h", &host);
        assert_eq!(reversed.is_err(), refused);
    }
}

#[test]
fn doubt_and_unreadable_calls_are_asked_about() {
    let policies = one("tool_call:bash", "deny", "runs = ['git', 'push']\nreason = 'No.'");
    let reason = "This may run `git push`: a program's name is only known when the line runs. No.";
    let (policy, timeout) = ("p".into(), DEFAULT_TIMEOUT);
    assert_eq!(
        asks(&policies, &bash("$x")),
        [Ask { policy, reason: reason.into(), timeout, always: None, only_reads_with: None }]
    );
    assert_eq!(verdict(&policies, &tool("bash", json!({"command": 1}))), "ask p");

    let opaque =
        |name| Subject::ToolCall(Call { opaque: Some("why".into()), ..call(&[name], json!({})) });
    assert_eq!(verdict(&policies, &opaque("read")), "ask cavvy:unreadable-call");
    assert_eq!(asks(&policies, &opaque("read"))[0].always, None);
    assert_eq!(verdict(&one("tool_call", "deny", ""), &opaque("read")), "deny p");
    assert_eq!(verdict(&one("output", "deny", ""), &opaque("read")), "allow");
}

#[test]
fn a_grant_belongs_to_one_policy_phase_and_origin() {
    let text = "[[policy]]\nname = 'p'\non = ['input', 'output']\naction = 'ask'\n";
    let input = Subject::Input("x".into());
    let grant =
        |origin, text: &str, subject: &Subject| asks(&load(origin, text), subject).remove(0).always;
    let own = grant(Origin::Host, text, &input);
    assert!(own.is_some());
    let reformatted =
        "\u{feff}# A note.\r\n[[policy]]\r\naction=\"ask\"\r\nname='p'\r\non=['input','output',]";
    assert_eq!(grant(Origin::Host, reformatted, &input), own);
    for other in [
        grant(Origin::Session, text, &input),
        grant(Origin::Host, text, &Subject::Output("x".into())),
        grant(Origin::Host, &format!("{text}matches = 'x'"), &input),
    ] {
        assert_ne!(other.unwrap().grants, own.clone().unwrap().grants);
    }
    assert_eq!(grant(Origin::Host, &format!("{text}always = false"), &input), None);
}

#[test]
fn built_in_policies_ask_by_tool_command_and_host() {
    let [ask, edit, network] = [Builtin::Ask, Builtin::Edit, Builtin::Network].map(|builtin| {
        let mut policies = Policies::default();
        policies.add(builtin);
        policies
    });
    let named = |names| Subject::ToolCall(call(names, json!({})));
    let typed =
        Subject::ToolCall(Call { typed: true, ..call(&["bash"], json!({"command": "ls\n"})) });
    let host = Subject::Network { host: "Example.com".into(), port: 443 };
    for (subject, expected) in [
        (named(&["read"]), [false, false, false]),
        (named(&["grep"]), [false, false, false]),
        (
            Subject::ToolCall(Call { inert: true, ..call(&["todo"], json!({})) }),
            [false, false, false],
        ),
        (named(&["edit", "write"]), [true, false, false]),
        (named(&["read", "bash"]), [true, true, false]),
        (named(&["web"]), [true, true, false]),
        (named(&[]), [true, true, false]),
        (bash("> file"), [true, true, false]),
        (host.clone(), [false, false, true]),
    ] {
        let asked = [&ask, &edit, &network].map(|policies| verdict(policies, &subject) != "allow");
        assert_eq!(asked, expected, "{subject:?}");
    }
    let covers =
        |policies, subject: &Subject| asks(policies, subject).remove(0).always.map(|a| a.covers);
    assert_eq!(covers(&network, &host).unwrap(), "connections to example.com:443");
    assert_eq!(covers(&ask, &named(&["web"])).unwrap(), "every call of `web`");
    assert_eq!(
        covers(&ask, &bash("git status -s && rm 'a b'")).unwrap(),
        "exactly `rm \"a b\"`, `git status` with any arguments"
    );
    assert_eq!(covers(&ask, &typed), None);
}

#[test]
fn conditions_see_every_variable() {
    let edit = tool("edit", json!({"path": "a.rs", "n": 2, "list": [{"x": 0.5}]}));
    let changes = files(&[("created", "a"), ("modified", "b"), ("deleted", "c"), ("deleted", "e")]);
    for (subject, when) in [
        (&edit, "phase == 'tool_call' && text.contains('a.rs') && labels.a == '1'"),
        (&edit, "turn.number == 2 && turn.calls == 3 && turn.cost > 1 && session.cost == 4"),
        (&edit, "session.harness + session.model + session.agent == 'codexlocal/mscout'"),
        (&edit, "tool.name == 'edit' && 'edit' in tool.names && !tool.typed"),
        (&edit, "tool.paths == ['a.rs'] && tool.input.n > 1.5 && !has(tool.input.command)"),
        (&edit, "tool.input.list.all(i, i.x < 1) && tool.input['path'].matches('^a[.]')"),
        (&edit, "['.c', '.rs'].exists(end, tool.paths.exists(p, p.endsWith(end)))"),
        (&edit, "int(labels.a) == 1 && double(turn.calls) * 0.5 == 1.5 && string(1).size() == 1"),
        (&changes, "files.count == 4 && files.paths == ['a', 'b', 'c', 'e']"),
        (&changes, "files.created + files.modified + files.deleted == ['a', 'b', 'c', 'e']"),
        (&changes, "size(files.paths.filter(p, p.startsWith('a'))) == 1"),
        (&changes, "files.paths.exists_one(p, p > 'd') && 'aa' in files.paths.map(p, p + p)"),
    ] {
        let judge = |when| {
            verdict(&one(subject.phase().word(), "ask", &format!("when = \"{when}\"")), subject)
        };
        assert_eq!([when, &format!("!({when})")].map(judge), ["ask p", "allow"], "{when}");
    }
}

#[test]
fn an_error_in_a_condition_denies_and_quotes_nothing() {
    let many: Vec<_> = (0..20_000).map(|n| format!("secret{n}")).collect();
    let subject = tool("t", json!({"s": "secret", "many": many}));
    for (when, why) in [
        ("turn.cost > 1.0", "the cost is unknown"),
        ("session.cost == 1.0", "the cost is unknown"),
        ("labels[tool.input.s] == '1'", "is absent"),
        ("tool.input.s", "gives a string, not a boolean"),
        ("tool.input.s > 1", "no matching overload"),
        ("tool.input.s + 1 == 2", "wrong type"),
        ("1 / turn.calls == 1", "divides by zero"),
        ("tool.input.many.exists(x, text.contains(x + '!'))", "too much work"),
    ] {
        let policies = one("tool_call", "allow", &format!("when = \"{when}\""));
        let action = policies.evaluate(&subject, &Context::default()).action;
        let Action::Deny { reason, .. } = action else { panic!("{when}: {action:?}") };
        assert!(reason.contains(why) && !reason.contains("secret"), "{when}: {reason}");
    }
    let linear =
        one("tool_call", "ask", "when = \"tool.input.many.exists(x, x == 'secret19999')\"");
    assert_eq!(verdict(&linear, &subject), "ask p");
}

#[rustfmt::skip]
#[test]
fn a_wrong_file_is_refused_with_its_line() {
    let key = |rest: &str| file("tool_call", "ask", rest);
    let on = |on| file(on, "ask", "");
    let when = |when: &str| key(&format!("when = \"{when}\""));
    assert_refused([
        (String::new(), 1, "has no policy"),
        ("# Nothing.\n".into(), 1, "has no policy"),
        ("\n[[policies]]".into(), 2, "start each policy with [[policy]]"),
        ("[policy]\nname = 'p'".into(), 1, "write [[policy]]"),
        (key("") + "[[policy]]\nname = 'q'", 6, "has no `on`"),
        (key("") + &key(""), 7, "also named \"p\""),
        (key("").replace("'p'", "'a:b'"), 2, "no valid name"),
        (key("").replace("['tool_call']", "[]"), 3, "is empty"),
        (key("").replace("['tool_call']", "'input'"), 3, "not a list"),
        (key("reason = "), 5, "correct the TOML"),
        (key("name = 'q'"), 5, "duplicate key"),
        (key("mathces = 'x'"), 5, "did you mean \"matches\"?"),
        (format!("\u{feff}{}", key("x = 1").replace('\n', "\r\n")), 5, "use one of name, on,"),
        (file("input", "Deny", ""), 4, "did you mean \"deny\"?"),
        (on("toolcall"), 3, "did you mean \"tool_call\"?"),
        (on("tool_call:Bash"), 3, "did you mean \"bash\"?"),
        (on("tool_result:raed"), 3, "did you mean \"read\"?"),
        (on("tool_call:apply_patch"), 3, "did you mean \"edit\"?"),
        (on("tool_call:*"), 3, "no tool's name"),
        (on("input:bash"), 3, "has no tool"),
        (on("network"), 3, "use --allow-host"),
        (file("input", "ask", "runs = ['ls']"), 5, "only `bash` has a command"),
        (file("tool_call:read", "ask", "runs = ['ls']"), 5, "only `bash` has a command"),
        (file("tool_call:bash", "ask", "paths = ['a']"), 5, "only `files` and file tools"),
        (file("input", "deny", "timeout = '1h'"), 5, "never asks"),
        (key("runs = ['git push']"), 5, "write [\"git\", \"push\"]"),
        (key("runs = ['git', 'push --force']"), 5, "write [\"git\", \"push\", \"--force\"]"),
        (key("runs = ['git', 'push ']"), 5, "write [\"git\", \"push\"]"),
        (key("runs = ['git,push']"), 5, "write [\"git\", \"push\"]"),
        (key("runs = ['git', 'push:*']"), 5, "write [\"git\", \"push\"]"),
        (key("runs = ['npm publish *']"), 5, "write [\"npm\", \"publish\"]"),
        (key("runs = ['git', '*']"), 5, "write [\"git\"]"),
        (key("runs = ['git', 'push|pull']"), 5, "give each command a policy"),
        (key("runs = ['curl', 'wget']"), 5, "give each program a policy"),
        (key("runs = ['git', '\"push\"']"), 5, "has quotes"),
        (key("runs = ['git', 'push', '—force']"), 5, "for a plain -"),
        (key("runs = ['git\u{a0}push']"), 5, "for a plain space"),
        (key("runs = ['Git', 'push']"), 5, "write \"git\""),
        (key(r#"matches = "\bpush\b""#), 5, "between single quotes"),
        (key(r"matches = '\\bpush\\b'"), 5, "not doubled"),
        (key("matches = 'push –f'"), 5, "for a plain -"),
        (key("runs = ['git', 'Push']"), 5, "write \"push\""),
        (key("runs = ['git', 'push:']"), 5, "write \"push\""),
        (key("runs = ['git', 'push', '...']"), 5, "leave out the dots"),
        (key("runs = ['git', '{push,pull}']"), 5, "give each command a policy"),
        (key("runs = ['git', 'push', 'commit']"), 5, "give each command a policy"),
        (key("runs = ['npm', 'publish', 'unpublish']"), 5, "give each command a policy"),
        (key("runs = ['rm', 'mv']"), 5, "give each program a policy"),
        (key("paths = ['.yml']"), 5, "write *.yml"),
        (key("runs = ['rm', 'sudo', 'curl']"), 5, "give each program a policy"),
        (key("matches = '/git push/'"), 5, "slashes around it"),
        (key("matches = 'git * --force'"), 5, "write .* for any text"),
        (key("matches = 'git push | git pull'"), 5, "bare | between choices"),
        (key("matches = 'git push, git pull'"), 5, "bare | between choices"),
        (key(r"matches = 'push\|pull'"), 5, "bare | between choices"),
        (key("matches = 'Bash(git push:*)'"), 5, "the command alone"),
        (key("matches = '/push/i'"), 5, "(?i)"),
        (key("matches = \'\'\'\npush\n\'\'\'"), 5, "line break"),
        (key(r#"when = 'text.matches("\bpush")'"#), 5, "backspace"),
        (when("tool.name == 'Bash'"), 5, "write \"bash\""),
        (key("paths = ['*.pem,*.key']"), 5, "each pattern by itself"),
        (key("paths = ['../keys']"), 5, "write the path out"),
        (key("paths = ['keys\u{200b}']"), 5, "invisible"),
        (on("tool_call:terminal"), 3, "did you mean \"bash\"?"),
        (key("runs = []"), 5, "is empty"),
        (key("matches = '('"), 5, "unclosed group; correct the regular expression"),
        (key("paths = ['[']"), 5, "unclosed character class"),
        (key("paths = ['!a']"), 5, "would match nothing"),
        (key("if_labels = { a = 1 }"), 5, "found integer; quote it"),
        (key("timeout = '8d'"), 5, "at most \"7d\""),
        (key("timeout = '0s'"), 5, "more than zero"),
        (key("timeout = 5"), 5, "not a duration"),
        (key("always = 'no'"), 5, "true or false"),
        (key(&"#".repeat(300 << 10)), 1, "over 256 KiB"),
    ]);
    assert_eq!(load(Origin::Host, "policy = []").names(), [""; 0]);
}

#[rustfmt::skip]
#[test]
fn a_wrong_condition_is_refused_with_its_line() {
    let when = |when: &str| file("tool_call", "ask", &format!("when = \"{when}\""));
    assert_refused([
        (when(""), 5, "correct the CEL"),
        (when("turn.cost >"), 5, "correct the CEL"),
        (when("é == 'é"), 5, "correct the CEL"),
        (when("trun.cost > 1"), 5, "did you mean \"turn\"?"),
        (when("turn.costs > 1"), 5, "did you mean \"turn.cost\"?"),
        (when("has(tool.nmae)"), 5, "did you mean \"tool.name\"?"),
        (when("text.startswith('a')"), 5, "did you mean \"startsWith\"?"),
        (when("contains(text, 'a')"), 5, "write x.contains(y)"),
        (when("text.length > 1"), 5, "has no field"),
        (when("files.count > 1"), 5, "no phase of this policy has `files`"),
        (when("turn.cost"), 5, "gives a number"),
        (when("labels.a == 1"), 5, "needs a string and gets a number"),
        (when("'a' in text"), 5, "use contains()"),
        (when("text.matches('(')"), 5, "unclosed group"),
        (when("text.matches(text)"), 5, "not fixed"),
        (when("A{b: 1} == 1"), 5, "builds a message"),
        (when("tool.paths.all(a, tool.paths.all(b, a == b))"), 5, "loop within a loop"),
        (when("tool.paths.map(a, a + a).all(b, b == '')"), 5, "computed value"),
        (when(&format!("{}true{}", "(".repeat(1000), ")".repeat(1000))), 5, "correct the CEL"),
        (when(&format!("{}1 > 0", "1+".repeat(1000))), 5, ";"),
        (when(&format!("tool.input{}", ".a".repeat(1000))), 5, ";"),
        (when(&format!("{}true", "true?true:".repeat(200))), 5, ";"),
        (when(&" ".repeat(3000)), 5, "over 2048 bytes"),
    ]);
}

/// Each case is a file, the line of its fault, and a part of the message.
fn assert_refused<const N: usize>(cases: [(String, usize, &str); N]) {
    let mut wrong = Vec::new();
    for (text, line, expected) in cases {
        let outcome = Policies::default().load(Origin::Host, "f", &text).map_err(|e| e.to_string());
        let fits = |e: &String| e.starts_with(&format!("f:{line}: ")) && e.contains(expected);
        if !outcome.as_ref().is_err_and(|error| fits(error) && !error.contains('\n')) {
            wrong.push(format!("{line}, {expected}: {outcome:?}"));
        }
    }
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn a_preview_hides_nothing() {
    let patch = Call {
        paths: vec!["a".into(), "b\nc".into()],
        ..call(&["edit"], json!({"path": "a", "new": "1\npath: 2"}))
    };
    for (subject, expected) in [
        (tool("bash", json!({"a": [1], "command": "echo \"a\"\nls"})), "echo \"a\"\nls\na: [1]"),
        (tool("bash", json!({"command": ["ls"]})), "command: [\"ls\"]"),
        (Subject::ToolCall(patch), "path: \"b\\nc\"\npath: a\nnew:\n  1\n  path: 2"),
        (files(&[("deleted", "a"), ("created", "c")]), "deleted a\ncreated c"),
        (Subject::Network { host: "::1".into(), port: 80 }, "[::1]:80"),
    ] {
        assert_eq!(subject.preview(), expected);
    }
}

#[test]
fn the_examples_do_what_they_say() {
    let mut policies = Policies::default();
    for text in [
        include_str!("../../../docs/examples/policies/publishing.toml"),
        include_str!("../../../docs/examples/policies/review.toml"),
        include_str!("../../../docs/examples/policies/secrets.toml"),
    ] {
        policies.load(Origin::Session, "example", text).unwrap();
    }
    for (subject, expected) in [
        (bash("cargo test 2>&1 | tail"), "allow"),
        (bash("git push"), "ask ask_before_push"),
        (bash("git push -uf origin"), "deny no_force_push"),
        (tool("read", json!({"path": "app/.env"})), "deny no_key_files"),
        (result("bash", "-----BEGIN RSA PRIVATE KEY-----"), "deny no_keys_in_text"),
        (files(&[("modified", ".github/workflows/ci.yml")]), "ask ci_changes"),
        (files(&[("deleted", "a"); 11]), "ask sweeping_changes"),
        (files(&[("deleted", "a")]), "allow"),
    ] {
        assert_eq!(verdict(&policies, &subject), expected, "{subject:?}");
    }
    let labels = policies.evaluate(&result("web", "page"), &context()).labels;
    let tainted = policies.evaluate(&bash("ls"), &Context { labels, ..context() });
    assert!(matches!(tainted.action, Action::Ask(_)));
}

#[test]
fn each_limit_of_a_file_may_be_reached_but_not_passed() {
    fn with(rest: String) -> String {
        file("tool_call:bash", "ask", &rest)
    }
    fn named(name: String) -> String {
        with(String::new()).replace("'p'", &format!("'{name}'"))
    }
    type Make = fn(usize) -> String;
    let limits: [(usize, Make); 13] = [
        (256 << 10, |size| with("#".repeat(size - with(String::new()).len()))),
        (1000, |count| (0..count).map(|n| named(n.to_string())).collect()),
        (128, |size| named("x".repeat(size))),
        (128, |size| with(format!("set_labels = {{ {} = '1' }}", "x".repeat(size)))),
        (128, |size| with(format!("if_labels = {{ a = '{}' }}", "x".repeat(size)))),
        (1000, |size| with(format!("reason = '{}'", "x".repeat(size)))),
        (16, |count| with(format!("runs = {:?}", vec!["x"; count]))),
        (7 * 86_400, |seconds| with(format!("timeout = '{seconds}s'"))),
        (2048, |size| with(format!("when = 'text == \"{}\"'", "x".repeat(size - 10)))),
        (12, |depth| with(format!("when = '{}true{}'", "(".repeat(depth), ")".repeat(depth)))),
        (12, |count| with(format!("when = '{}1 > 0'", "1+".repeat(count)))),
        (32, |depth| {
            // A row of 2^n operands makes a tree of n levels above them.
            let row = |levels: usize, last: String| "true&&".repeat((1 << levels) - 1) + &last;
            let inner = row(depth - 31, "true".into());
            with(format!("when = '{}'", (0..10).fold(inner, |it, _| row(3, format!("({it})")))))
        }),
        (256, |count| with(format!("when = '{:?}.all(n, n > 0)'", vec![1; count]))),
    ];
    let loads = |text: String| Policies::default().load(Origin::Host, "f", &text).is_ok();
    let wrong: Vec<_> = (limits.iter().enumerate())
        .map(|(row, (limit, make))| (row, [limit - 1, *limit, limit + 1].map(make).map(loads)))
        .filter(|(_, loaded)| *loaded != [true, true, false])
        .collect();
    assert_eq!(wrong, []);
}
