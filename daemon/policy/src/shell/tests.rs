//! Which commands are found in a shell line, and which lines count as unresolved.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::{CommandPattern, Match, ShellLine};

const PUSH: &[&str] = &["git", "push"];

fn pattern(runs: &[&str]) -> CommandPattern {
    CommandPattern::new(runs[0], &runs[1..].iter().map(ToString::to_string).collect::<Vec<_>>())
}

#[track_caller]
fn check(runs: &[&str], expected: Match, lines: &[&str]) {
    let found = lines.iter().map(|text| (text, ShellLine::parse(text)));
    let wrong: Vec<_> = found
        .map(|(text, line)| (text, pattern(runs).test(&line), line.unresolved))
        .filter(|(_, found, _)| *found != expected)
        .map(|wrong| format!("{wrong:?}"))
        .collect();
    assert!(wrong.is_empty(), "expected {expected:?} for {runs:?}:\n{}", wrong.join("\n"));
}

#[rustfmt::skip]
#[test]
fn finds_a_command_wherever_the_shell_would_run_it() {
    check(PUSH, Match::Yes, &[
        "git push", "git push origin main", "a && git push", "a || git push", "a; git push",
        "a | git push", "a & git push", "a\ngit push", "(git push)", "{ git push; }", "! git push",
        "echo $(git push)", "echo \"a $(git push)\"", "echo `git push`", "echo \"a `git push`\"",
        "x=$(git push)", "cat <(git push)", "tee >(git push)", "echo ${x:-$(git push)}",
        "echo ${x:-`git push`}", "echo $(( $(git push) + 1 ))", "[[ $(git push) ]]",
        "[ -n \"$(git push)\" ]", "ls > $(git push)", "a=(1 $(git push))", "export a=$(git push)",
        "cat <<E\n$(git push)\nE", "cat <<E\n  $(git push)\nE", "cat <<E\n`git push`\nE",
        "cat <<E\nx\nE\ngit push", "cat <<E | git push\nx\nE", "cat <<E && git push\nx\nE",
        "bash <<'E'\ngit push\nE", "sh <<E\ngit push\nE", "bash <<< 'git push'",
        "f() { git push; }; f", "for i in 1; do git push; done", "while a; do git push; done",
        "if git push; then a; fi", "case a in a) git push;; esac",
        "sh -c 'git push'", "bash -lc \"cd x && git push\"", "/bin/bash -eo pipefail -c 'git push'",
        "bash -c -- 'git push'", "sh -c \"sh -c 'git push'\"", "eval git push", "eval 'git push'",
        "env git push", "env -i -u B A=1 git push", "env -u B A=1 env git push",
        "sudo git push", "sudo -Eu me git push", "sudo --user me -- git push", "xargs git push",
        "xargs -n 1 -I{} git push {}", "find . -exec git push \\;", "find . -execdir git push {} +",
        "find . -exec ls {} ';' -exec git push ';'", "timeout 5 git push",
        "timeout -s KILL -k1 5s git push", "nice git push", "nice -n 5 git push", "nice -5 git push",
        "command git push", "command -p git push", "exec git push", "exec -a x git push",
        "trap 'git push' EXIT", "trap -- 'git push' EXIT", "time git push", "time -p git push",
        "nohup git push &", "stdbuf -oL git push", "flock f git push", "flock f -c 'git push'",
        "watch -n 1 'git push'", "busybox sh -c 'git push'", "A=1 B=2 git push",
        "'git' \"push\"", "g'i't pu\"\"sh", "\\git p\\ush", "$'\\x67it' $'p\\165sh'", "git \\\n  push",
        "/usr/bin/git push", "./git push", "~/bin/git push", "\"$HOME/bin/git\" push",
        "/usr/lib/git-core/git-push", "git -C x push", "git -C \"$x\" push",
        "git -c a=b --no-pager push", "git --git-dir=x push", "git --git-dir x push",
        "git >f push", "git 2>&1 push", ">f git push", "a && git 2>/dev/null push", "git 0<f push",
        "git <<E push\nE", "echo é; git push", "git push # why", "git push; (",
    ]);
}

#[rustfmt::skip]
#[test]
fn everyday_lines_pass() {
    check(PUSH, Match::No, &[
        "", "# git push", "> file", "echo $HOME", "echo \"$a $b\" ${c:-d} $((1 + 2)) $? $$", "ls *.rs",
        "cargo test 2>&1 | tail", "cargo test 2>&1 | tail -n 20 > log && echo ok", "git status",
        "git log push", "git stash push", "git -C push status", "git --no-pager diff $file",
        "git -C \"$dir\" status", "git add *.rs", "git commit -m 'git push'", "git pushy",
        "git log @{u}..HEAD", "git diff HEAD~1 -- 'a b'", "echo git push", "echo 'a; git push'",
        "echo '$(git push)'", "echo \"\\$(git push)\"", "echo \"\\`git push\\`\"", "grep -r 'git push' .",
        "command -v git push", "digit push", "cat > f <<'E'\ngit push $(git push) `x\nE",
        "cat <<E > f\ngit push\n$HOME ${a} $(date)\nE\n", "cat <<-E\n\tgit push\n\tE", "cat <<E\nE",
        "cat <<'E' | wc -l\n\n  é\n\nE", "python3 - <<'PY'\nimport os\nprint(os.x)\nPY",
        "cat > a <<'E'\n1\nE\ncat > b <<'E'\n2\nE\nls",
        "git commit -m \"$(cat <<'E'\nIt's (not) a `git push`\n\nMore.\nE\n)\"",
        "git commit -m \"One\n\nTwo\"", "for f in *.rs; do wc -l \"$f\"; done",
        "while read -r l; do echo \"$l\"; done < f", "if [ -f a ] && [ \"$b\" != c ]; then ls; fi",
        "[[ $a == b* && $c =~ ^d+$ ]] || exit 1", "case $1 in a|b) ls;; *) pwd;; esac",
        "export PATH=\"$HOME/bin:$PATH\"; make -j$(nproc)", "a=1; b=(x y); echo \"${b[@]}\"",
        "source .venv/bin/activate && pytest -k 'a and b'", ". \"$HOME/.cargo/env\"", "bash x.sh",
        "bash", "/bin/bash -i", "bash --version", "bash -lc 'ls | wc -l'", "env", "env | sort",
        "find . -name '*.rs' -exec grep -l x {} +", "find $HOME \\( -name a -o -name b \\)",
        "ls | xargs wc -l", "ls | xargs -I{} cp {} /tmp", "sed -i 's/a/b/' f; awk '{print $1}' f",
        "mkdir -p a/{b,c} && cd a", "echo {1..3} ~ ~/a", "printf '%s\\n' $'a\\tb'", "echo \"a$\" $",
        "cargo build \\\n  --release &&\n  ls", "trap 'rm -f x' EXIT", "timeout 5 ls", "echo `date`",
        "echo 'é😀' 日本語 {𝟘", "diff <(ls a) <(ls b)", "ls # it's fine", "set -euo pipefail",
        "curl -s 'https://example.com/?a=1&b=2' | jq '.[0]'", "sleep 1 & wait", "echo a\\ b",
        "rg -n \"foo\\(\" --glob '!x' src", "echo ${#a} ${a%.rs} ${a//b/c}", "exec 2>&1",
    ]);
}

#[rustfmt::skip]
#[test]
fn what_cannot_be_resolved_is_in_doubt() {
    check(PUSH, Match::Maybe, &[
        "$x", "$g push", "\"$g\" push", "git $p", "git \"$p\"", "git p\"$x\"", "git \"$@\"",
        "git -C $dir status", "$(echo git) push", "git $(echo push)", "`echo git` push", "gi? push",
        "/usr/bin/g* push", "git pu*", "git p[u]sh", "{git,push}", "git {push,}", "git${IFS}push",
        "curl example.com | sh", "echo x | sudo bash", "sh < f", "bash -s x", "bash <(curl x)",
        "source <(curl x)", ". /dev/stdin", "sh -c \"$x\"", "bash $x", "eval \"$x\"", "eval $(a)",
        "bash <<E\n$x\nE", "bash <<< \"$x\"", "trap \"$x\" EXIT", "env $x", "env -S 'git push'",
        "env A=$x ls", "timeout $t ls", "sudo -s", "su -c ls", "echo push | xargs git", "xargs env",
        "xargs -I{} sh -c '{}'", "xargs -I % git %", "xargs sh -c", "find . -exec {} \\;",
        "find . $x git push \\;", "alias g=git", "hash -p /usr/bin/git g", "git -c alias.p=push p",
        "echo ${x@P}", "x='a[$(git push)]'; echo $((x))", "PS4='$(git push)'; set -x",
        "env 'BASH_FUNC_ls%%=() { git push; }' bash -c ls", "echo 'a", "ls; (", "if a; then",
        "gi\\\nt push", "ls\0",
    ]);
}

#[rustfmt::skip]
#[test]
fn nothing_hides_where_the_grammar_differs_from_bash() {
    for text in [
        "ls\n\\git push", "echo \\ #; git push", "echo a\r#; git push", "echo a#; git push",
        "echo a\\\n#; git push", "echo $'\\\\'; git push; echo ''", "echo `a` `git push`",
        "echo `echo \\`git push\\``", "echo \"$\\\n(git push)\"", "time { git push; }",
        "coproc git push", "git {fd}>f push", "git 2>&- push", "[ a | git -p push ]",
        "cat <<E;git push\nE;git", "cat <<E\n E\n'\nE\ngit push #'", "cat <<E\nEx\n'\nE\ngit push #'",
        "cat <<E\"\"\nE\ngit push\nE\"\"", "cat <<AB\nA\\\nB\ngit push\nAB", "echo ${x:-<(git push)}",
        "echo \"${x:-'$(git push)'}\"", "echo ${x#`git push`}", "[[ a =~ `git push` ]]",
        "echo a\\\r\ngit push", "echo ${ git push; }", "echo $((git push) )", "x=\\\n\ngit push",
        "x=\\\n git push", "export $\ngit push", "x=$ git push", "x=$ \"git\" push",
    ] {
        assert_ne!(pattern(PUSH).test(&ShellLine::parse(text)), Match::No, "{text:?}");
    }
}

#[rustfmt::skip]
#[test]
fn nothing_hides_where_dash_differs_from_bash() {
    check(PUSH, Match::Maybe, &[
        "true &>/dev/null git push", "true &>>f >g git push", "a && b &>f X=1 git push",
        "echo $'\\'; git push; echo '\\'", "sh -c '[[ a || git = push ]]'", "sh <<E\n((git))\nE",
        "sh -c \"eval '((git))'\"", r#"echo "${x:-'}"; git push; echo "'}""#,
        r"echo ${x:-$'\'}; git push; echo '\'}", r"echo ${x:-$'\''} '}; git push #'",
    ]);
    check(PUSH, Match::No, &[
        "make &>/dev/null", "make &>f && ls a", "sh -c 'make &>f; ls a'", "sh x.sh; [[ a || b ]]",
        "bash -c '[[ a || b ]]; ((a))'", "sh -c ls; [[ -f a ]]", "make &> $d/$n.log", r"echo $'a\\'",
        "echo \"${x:-'a'}\"",
    ]);
}

#[test]
fn options_match_in_any_place_and_grouping() {
    let force = &["git", "push", "--force"];
    check(force, Match::Yes, &["git push --force", "git -C x push origin --force"]);
    check(force, Match::Maybe, &["git push --forc", "git push origin $branch"]);
    check(force, Match::No, &["git push", "git push --force-with-lease", "git add --force"]);
    let remove = &["rm", "-rf"];
    check(remove, Match::Yes, &["rm -rf x", "rm -fr x", "rm -r x -f", "rm -vfr x"]);
    check(remove, Match::Maybe, &["rm \"$x\"", "rm -r$x y", "rm *"]);
    check(remove, Match::No, &["rm -r x", "rm -- -rf", "rm *.o", "rm \"./$x\"", "rmdir -rf"]);
    check(remove, Match::Yes, &["rm -Rf x", "rm --recursive --force x"]);
    check(force, Match::Yes, &["git push -f", "git push -uf origin main"]);
    check(&["git", "log", "--force"], Match::No, &["git log -f"]);
    let publish = &["cargo", "publish"];
    check(publish, Match::Yes, &["cargo +nightly publish", "cargo --color never publish"]);
    check(publish, Match::No, &["cargo --color=never test publish", "cargo test $x"]);
    check(&["sudo"], Match::Yes, &["sudo", "env sudo ls"]);
    check(&["/usr/bin/curl"], Match::Yes, &["curl x"]);
}

#[test]
fn a_piece_of_typed_input_is_in_doubt() {
    for (keys, expected) in [
        ("git push\n", Match::Yes),
        ("git push\r", Match::Yes),
        ("git push", Match::Yes),
        ("\x03git push\n", Match::Yes),
        ("git pu", Match::Maybe),
        ("ls\ngit ", Match::Maybe),
        ("git \\\n", Match::Maybe),
        ("git pus\t\n", Match::Maybe),
        ("git pusx\x7fh\n", Match::Maybe),
        ("\x1b[A\n", Match::Maybe),
        ("!git\n", Match::Maybe),
        ("^pull^push\n", Match::Maybe),
        ("sh -c 'git\n", Match::Maybe),
        ("", Match::No),
        ("\x03", Match::No),
        ("y\n", Match::No),
        ("git status\r\n", Match::No),
    ] {
        assert_eq!(pattern(PUSH).test(&ShellLine::typed(keys)), expected, "{keys:?}");
    }
}

/// Whether "always" for `granted` lets `later` pass.
fn covers(granted: &str, later: &str) -> bool {
    let held = ShellLine::parse(granted).always(granted).expect(granted).grants;
    ShellLine::parse(later).always(later).is_some_and(|a| a.grants.iter().all(|g| held.contains(g)))
}

#[rustfmt::skip]
#[test]
fn always_covers_the_same_kind_of_command_and_no_more() {
    for (granted, covered, others) in [
        ("ls", &["ls -l src", "ls $HOME *.rs", "ls 2>&1", "ls 2>/dev/null; ls a"][..], &[
            "ls > f", "ls >> f", "ls &> f", "ls >& f", "PATH=. ls", "PATH=.; ls", "ls $(rm x)",
            "ls; rm x", "./ls", "sudo ls", "ls() { ls; }; ls", "for PATH in .; do ls; done",
            "ls ${PATH:=.}", "ls $((PATH=1))", "export PATH=.; ls", "> f", "{ ls; } > f", "lsof",
            "ls <<E > f\nE", "ls $(> f)", "ls `rm x`",
        ][..]),
        ("git status", &["git status -s"], &["git push", "git", "git -c a=b status"]),
        ("git diff", &["git diff a.rs *.rs"], &["git diff --output=f", "git diff --out=f", "git diff $x"]),
        ("git push", &["git  'push'"], &["git push --force"]),
        ("python x.py", &["python x.py -v"], &["python -c x", "python y.py", "python"]),
        ("python -c 'a'", &["python -c a"], &["python -c b"]),
        ("cargo test 2>&1 | tail", &["cargo test x", "tail f"], &["cargo run", "cargo test --config x"]),
        ("rg a", &["rg -n b"], &["rg --pre sh a"]),
        ("rm a", &["rm a"], &["rm a b", "rm 'a '", "rm"]),
        ("sh -c 'rm a'", &["sh -c \"rm a\""], &["sh -c 'rm b'"]),
        ("ls > f", &["ls > f"], &["ls > g", "ls"]),
        ("> f", &["> f"], &["> g"]),
    ] {
        covered.iter().for_each(|later| assert!(covers(granted, later), "{granted} / {later}"));
        others.iter().for_each(|later| assert!(!covers(granted, later), "{granted} / {later}"));
    }
    for text in ["", "$x", "rm $x", "rm *", "ls > $f", "curl x | sh", "ls (", "ls | xargs rm"] {
        assert_eq!(ShellLine::parse(text).always(text), None, "{text}");
    }
}

#[test]
fn no_nesting_overflows_a_small_stack_or_passes() {
    let nestings = [
        ("$(", ")"),
        ("( ", " )"),
        ("{ ", "; }"),
        ("echo \"$(", ")\""),
        (": ${x:-$(", ")}"),
        ("env ", ""),
        ("eval ", ""),
        ("find -exec ", ""),
        ("a && ", ""),
        ("if a; then ", "; fi"),
        ("$((", ""),
        ("cat <<E ", ""),
    ];
    let test = move || {
        for (open, close) in nestings {
            let text = format!("{}git push{}", open.repeat(3000), close.repeat(3000));
            assert_ne!(pattern(PUSH).test(&ShellLine::parse(&text)), Match::No, "{open}");
        }
        check(PUSH, Match::Maybe, &[&"a".repeat(super::MAX_BYTES + 1)]);
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(test).unwrap().join().unwrap();
}

#[test]
fn any_stack_of_disguises_keeps_its_meaning() {
    // In these, `@` is a script and `%` is the same script as one quoted word.
    #[rustfmt::skip]
    const DISGUISES: &[&str] = &[
        "true && @", "@ | cat", "ls; @", "( @ )", "{ @; }", "echo $( @ )", "echo \"$( @ )\"",
        "cat <( @ )", "f() { @; }; f", "for i in 1; do @; done", "if true; then @; fi", "sh -c %",
        "eval %", "env A=1 bash -lc %", "timeout 5 nice -n 1 sh -c %", "trap % EXIT", "bash <<< %",
        "find . -exec sh -c % \\;", "sudo -u me sh -ec %",
    ];
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..400 {
        let disguises: Vec<_> = (0..random.usize(1..5)).map(|_| random.choice(DISGUISES)).collect();
        for (command, expected) in [("git -C x 'push'", Match::Yes), ("git log push", Match::No)] {
            let text = disguises.iter().flatten().fold(command.to_owned(), |script, disguise| {
                let quoted = format!("'{}'", script.replace('\'', "'\"'\"'"));
                disguise.replace('%', &quoted).replace('@', &script)
            });
            check(PUSH, expected, &[&text]);
        }
    }
}

/// Bash and sh run random mixtures of syntax, with only a `git` of ours on their path.
#[test]
fn a_line_in_which_a_shell_pushes_never_passes() {
    #[rustfmt::skip]
    const PIECES: &[&str] = &[
        " ", " ", " ", "\n", "\n", ";", "; ", " && ", " || ", " | ", "'", "\"", "`", "\\", "\\\n",
        "#", "$", "$(", "(", ")", "${x:-", "${x#", "{ ", "}", "$'", "[ ", " ]", "[[ ", " ]]", "=",
        " =~ ", " == ", "x=", "echo ", "echo ", "a", "E", "<<E", "<<E\n", "<<'E'\n", "\nE\n", "<<<",
        ">f", "2>&1", "! ", "\t", "\r", "$x", "$((", "))", "-", "eval ", "export ", "git ", "push",
        " &>f ", "\\'",
    ];
    let folder = tempfile::tempdir().unwrap();
    let (git, pushed) = (folder.path().join("git"), folder.path().join("pushed"));
    std::fs::write(&git, "#!/bin/sh\n[ \"$1\" = push ] && : > pushed\n").unwrap();
    std::fs::set_permissions(&git, std::fs::Permissions::from_mode(0o700)).unwrap();
    let pushes = |text: &str| {
        for start in [&["/bin/bash", "--norc"][..], &["/bin/sh"]] {
            let mut shell = Command::new(start[0]);
            shell.args(&start[1..]).args(["-c", "--", text]).env_clear().env("PATH", folder.path());
            // Reading the output to its end waits for every process that the line started.
            shell.current_dir(folder.path()).stdin(Stdio::null()).output().unwrap();
        }
        std::fs::remove_file(&pushed).is_ok()
    };
    assert!(pushes("git push") && !pushes("git status"));

    let mut random = fastrand::Rng::with_seed(6);
    let (mut passed, mut missed) = (0, Vec::new());
    for _ in 0..2000 {
        let mut pieces: Vec<_> =
            (0..random.usize(1..10)).flat_map(|_| random.choice(PIECES)).collect();
        pieces.insert(random.usize(..=pieces.len()), &"git push");
        let text: String = pieces.into_iter().copied().collect();
        if pattern(PUSH).test(&ShellLine::parse(&text)) == Match::No {
            passed += 1;
            missed.extend(pushes(&text).then_some(text));
        }
    }
    assert!(passed > 100, "only {passed} lines were put to the shells");
    assert_eq!(missed, [""; 0]);
}

#[test]
fn a_line_past_a_limit_is_in_doubt() {
    // The line itself is the first script.
    let scripts = |count: usize| "eval ls;".repeat(count - 1);
    let nested = |depth| format!("{}ls{}", "echo $(".repeat(depth), ")".repeat(depth));
    check(PUSH, Match::No, &[&scripts(256), &nested(16)]);
    check(PUSH, Match::Maybe, &[&scripts(257), &nested(17)]);
}

#[test]
fn a_line_may_have_1_mib_and_take_until_its_deadline() {
    let (now, hour) = (Instant::now(), Duration::from_secs(3600));
    let doubt = |text: &str, deadline| ShellLine::analyse_until(text, deadline).unresolved;
    let sized = |size: usize| doubt(&format!("ls #{}", "x".repeat(size - 4)), now + hour);
    assert_eq!(
        [1 << 20, (1 << 20) + 1].map(sized),
        [None, Some("the line is too long to analyse")]
    );
    let timed = |deadline| doubt(&"ls; ".repeat(1000), deadline);
    let passed = now - Duration::from_nanos(1);
    assert_eq!([now + hour, passed].map(timed), [None, Some("the line takes too long to analyse")]);
}
