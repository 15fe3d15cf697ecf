//! The shell lines that `--permissions ask` and `edit` let pass.

use serde_json::{Value, json};

use super::*;

fn passes(policies: &Policies, input: Value) -> bool {
    let mut policies = policies.clone();
    policies.add(Builtin::Ask);
    let call = Call { names: vec!["bash".into()], input, ..Call::default() };
    let context = Context { workdir: "/w".into(), ..Context::default() };
    let action = policies.evaluate(&Subject::ToolCall(call), &context).action;
    matches!(action, Action::Ask(asks) if asks.iter().all(|ask| ask.only_reads_with.is_some()))
}

/// Each line that passes is followed by one like it that does not.
fn check(policies: &Policies, pairs: &[[&str; 2]]) {
    for pair in pairs {
        let found = pair.map(|line| passes(policies, json!({ "command": line })));
        assert_eq!(found, [true, false], "{pair:?}");
    }
}

#[test]
fn only_lists_and_pipelines_of_known_programs_pass() {
    let pairs = [
        ["ls -la src && pwd; wc -l a || true", "ls && rm a"],
        ["cat a | sort -u | head -n 5\necho ---", "cat a | sh"],
        ["ls 2>/dev/null", "ls > out"],
        ["ls 2>&1 | tail -20", "ls >&out"],
        ["true >/dev/null rm a", "true &>/dev/null rm a"],
        ["uniq a 2>/dev/null", "uniq a 12>/dev/null"],
        ["cat a", "cat < /dev/tcp/localhost/1"],
        ["echo '$(rm a)'", "echo \"$(rm a)\""],
        ["echo \\`a\\`", "echo `a`"],
        ["rg \"a$\"", "rg \"$x\""],
        ["cat '$=x'", "cat $=x"],
        ["ls", "./ls"],
        ["'ls'", "/bin/ls"],
        ["ls a=b", "a=b ls"],
        ["ls; ls", "ls & ls"],
        ["echo while", "while true; do ls; done"],
        ["echo for", "for PATH in .; do ls; done"],
        ["ls '[['", "[[ -v a ]] && ls"],
        ["ls src/*.rs src/{a,b}.c", "ls src/*(e:rm:)"],
        ["cd src && ls", "cd .. && ls"],
        ["cd /w && ls", "cd /tmp && ls"],
        ["echo env", "env ls"],
        ["echo git", "git status"],
        ["echo bash", "bash"],
        ["echo sh", "sh -c ls"],
    ];
    check(&Policies::default(), &pairs);
    for (argument, value, expected) in
        [("tty", false, true), ("tty", true, false), ("env", true, false)]
    {
        let input = json!({"command": "ls", argument: value});
        assert_eq!(passes(&Policies::default(), input), expected, "{argument}");
    }
}

#[test]
fn only_known_options_pass() {
    let pairs = [
        ["rg -n -g '*.rs' -C3 'fn main' src", "rg --pre ./x a"],
        ["rg --files --glob=!target", "rg --hostname-bin=./x a"],
        ["rg -e --pre", "rg -g --pre=./x a"],
        ["rg -ni a", "rg -nz a"],
        ["rg a ./*", "rg a *"],
        ["rg a -- *", "rg a {b,--pre=./x}"],
        ["grep -rn --include=*.rs a .", "grep -rn --inc* a ."],
        ["sort -k2 -t, a", "sort -ro b a"],
        ["sort --unique a", "sort --out=b a"],
        ["uniq -c a", "uniq a b"],
        ["uniq", "uniq a -c"],
        ["uniq a", "uniq a*"],
        ["tail -n +5 a", "tail -f a"],
        ["tree -L 2", "tree -o a"],
        ["tree -aI target -L2", "tree -Io target a"],
        ["find . -name '*.rs' -not -path './target/*' -mtime -1", "find . -delete"],
        ["find src \\( -type f -o -type l \\) -print", "find . -exec rm {} +"],
        ["find . -printf %p", "find . -fprintf a %p"],
        ["find . -name 'a*'", "find . -name a*"],
        ["sed -n '1,80p;$p' a", "sed -n '1,80p;w b' a"],
        ["sed -n -e 5p -e '/^fn [a-z]/,/^}/p' a", "sed -n -e 5p -e '1e rm b' a"],
        ["sed 's/a\\/b/c/g' a", "sed 's/a/rm b/e' a"],
        ["sed -E 's/a/b/' a", "sed -Ei 's/a/b/' a"],
        ["sed -n p a", "sed -n 'w b' -e p"],
        ["sed '/[a]/p' a", "sed 's/[/]/p;/w b/p' a"],
        ["sed 5q a", "sed -f script a"],
    ];
    check(&Policies::default(), &pairs);
}

#[test]
fn a_line_that_could_get_around_a_rule_on_reading_does_not_pass() {
    let load = |on: &str, rest: &str| {
        let text = format!("[[policy]]\nname = 'p'\non = ['{on}']\naction = 'deny'\n{rest}");
        let mut policies = Policies::default();
        policies.load(Origin::Host, "f", &text).unwrap();
        policies
    };
    let mut denying = Policies::default();
    denying.deny(vec![DenyRule::parse("Read(./notes/a)", "/w".as_ref(), None).unwrap()]);
    let paths = "paths = ['notes/a']";
    let when = "when = 'tool.input.path.endsWith(\"notes/a\")'";
    for policies in [
        denying,
        load("tool_call", paths),
        load("tool_call:read", paths),
        load("tool_call:read", when),
        load("tool_result:read", paths),
    ] {
        let pairs = [
            ["sort notes/b", "sort notes/a"],
            ["rg -e x notes/b", "rg -ex /w/notes/a"],
            ["rg --files notes", "rg -e --files notes/a"],
            ["cd /w", "cd notes"],
            ["cat notes/b | head", "cat notes/*"],
            ["cd /w && cat b", "cd notes && cat a"],
        ];
        check(&policies, &pairs);
        assert!(!passes(&policies, json!({"command": "cat a", "workdir": "notes"})));
    }
    check(&load("tool_result:read", "matches = 'key'"), &[["ls", "cat a"]]);
    check(&load("tool_call:grep", ""), &[["cat a", "rg a"]]);
    check(&load("tool_call", "runs = ['tac']"), &[["cat src/*", "tac a"]]);
}
