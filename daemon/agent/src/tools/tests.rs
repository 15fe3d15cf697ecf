use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::json;

use super::*;

pub(super) struct Bench {
    pub(super) folder: tempfile::TempDir,
    tool_set: ToolSet,
}

impl Bench {
    pub(super) async fn with(files: &[(&str, &[u8])]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }
        let settings = Settings { workdir: folder.path().into(), ..Settings::default() };
        Self { tool_set: ToolSet::start(&settings).await.unwrap(), folder }
    }

    pub(super) async fn run(&mut self, name: &str, input: Value) -> ToolOutput {
        self.tool_set.run(name, Ok(input)).await
    }

    async fn gives(&mut self, name: &str, input: Value, output: &str) {
        assert_eq!(
            self.run(name, input.clone()).await,
            ToolOutput::success(output.into()),
            "{input}"
        );
    }

    pub(super) async fn fails(&mut self, name: &str, input: Value, words: &str) {
        let outcome = self.run(name, input.clone()).await;
        assert!(
            outcome.failed && outcome.is_error && outcome.output.contains(words),
            "{input}: {outcome:?}"
        );
    }

    fn content(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.folder.path().join(name)).unwrap()
    }
}

#[tokio::test]
async fn a_command_tells_its_output_and_how_it_ended() {
    let mut bench = Bench::with(&[]).await;
    bench.gives("bash", json!({"command": "echo a; echo b >&2; cat; echo c"}), "a\nb\nc\n").await;
    bench.gives("bash", json!({"command": "true", "timeout": 1e300}), "[no output]").await;
    for (command, output) in
        [("printf x; exit 3", "x\n[exit code 3]"), ("kill -9 0", "[killed by signal 9]")]
    {
        let expected = ToolOutput { output: output.into(), is_error: true, failed: false };
        assert_eq!(bench.run("bash", json!({"command": command})).await, expected);
    }
    let long = bench.run("bash", json!({"command": "seq 300000"})).await.output;
    assert!(
        long.starts_with("1\n2\n") && long.ends_with("\n300000\n") && long.len() < cut::MAX_RESULT
    );
    assert!(long.contains("[1948895 of 1988895 bytes are left out here]"));
    bench.fails("bash", json!({"command": "a\u{0}b"}), "Cannot start").await;
    bench.fails("bash", json!({"command": "#".repeat(3 << 20)}), "too long").await;
    bench
        .fails("bash", json!({"command": "touch x", "workdir": "/"}), "unknown field `workdir`")
        .await;
    bench.fails("Bash", json!({}), "The tools are: bash, read").await;
}

#[tokio::test]
async fn a_background_child_lives_on_and_a_timeout_ends_the_whole_group() {
    let mut bench = Bench::with(&[]).await;
    let wait_for =
        |name: &str| format!("for _ in $(seq 3000); do [ -e {name} ] && break; sleep 0.02; done");
    let chatty = format!("({}; seq 100000 && touch survived) & echo started", wait_for("go"));
    bench.gives("bash", json!({"command": chatty}), "started\n").await;
    bench
        .gives(
            "bash",
            json!({"command": format!("touch go; {}; ls", wait_for("survived"))}),
            "go\nsurvived\n",
        )
        .await;

    // The lock is free only once every process that inherited it has gone.
    let stubborn = "exec 9> lock; flock 9; trap '' TERM; sleep 100 & echo before; wait";
    let outcome = bench.run("bash", json!({"command": stubborn, "timeout": "2"})).await;
    assert!(
        outcome.is_error && outcome.output.starts_with("before\n[killed after its timeout of 2s"),
        "{outcome:?}"
    );
    bench.gives("bash", json!({"command": "flock -w 30 lock echo free"}), "free\n").await;
}

#[tokio::test]
async fn reading_is_paged_and_never_waits() {
    let (long, many) = ("é".repeat(5000) + "\nnext", "line\n".repeat(2001));
    let files: [(_, &[u8]); 5] = [
        ("d/notes.txt", b"a\r\nb\xff\nc"),
        ("empty", b""),
        ("blob", b"\x7fELF\0"),
        ("long", long.as_bytes()),
        ("many", many.as_bytes()),
    ];
    let mut bench = Bench::with(&files).await;
    bench.gives("read", json!({"path": "d/notes.txt"}), "1\ta\n2\tb\u{fffd}\n3\tc\n").await;
    let page = "2\tb\u{fffd}\n[there is more; read on with offset 3]";
    bench.gives("read", json!({"path": "d/notes.txt", "offset": 2, "limit": 1}), page).await;
    bench
        .gives(
            "read",
            json!({"path": "long"}),
            &format!("1\t{}[line cut]\n2\tnext\n", "é".repeat(1000)),
        )
        .await;
    assert!(
        bench
            .run("read", json!({"path": "many"}))
            .await
            .output
            .ends_with("2000\tline\n[there is more; read on with offset 2001]")
    );
    bench.gives("read", json!({"path": "empty"}), "[empty is empty]").await;
    bench.gives("read", json!({"path": "."}), "blob\nd/\nempty\nlong\nmany\n").await;
    bench.fails("read", json!({"path": "d/notes.txt", "offset": u64::MAX}), "only 3 lines").await;
    bench.fails("read", json!({"path": "blob"}), "binary file, of 5 bytes").await;
    bench.fails("read", json!({"path": "d/Notes.tx"}), "Did you mean d/notes.txt?").await;

    bench.gives("bash", json!({"command": "mkfifo fifo"}), "[no output]").await;
    bench.fails("read", json!({"path": "fifo"}), "not a regular file").await;
    bench.fails("write", json!({"path": "fifo", "content": "x"}), "not a regular file").await;
    bench
        .fails(
            "edit",
            json!({"path": "fifo", "old_string": "x", "new_string": "y"}),
            "not a regular file",
        )
        .await;
    bench.gives("grep", json!({"pattern": "ELF|^c$"}), "d/notes.txt:3:c\n").await;
}

#[tokio::test]
async fn writing_keeps_a_files_mode_and_links() {
    let mut bench = Bench::with(&[("script", b"a long old content")]).await;
    let script = bench.folder.path().join("script");
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o750)).unwrap();
    symlink("script", bench.folder.path().join("link")).unwrap();
    bench
        .gives("write", json!({"path": "link", "content": "new"}), "Replaced link, with 3 bytes.")
        .await;
    assert_eq!(
        (bench.content("script"), script.metadata().unwrap().permissions().mode() & 0o777),
        (b"new".into(), 0o750)
    );
    bench
        .gives("write", json!({"path": "a/b/c", "content": ""}), "Created a/b/c, with 0 bytes.")
        .await;
    bench.fails("write", json!({"path": "~/x", "content": ""}), "not expanded").await;
    bench
        .fails("write", json!({"file_path": "x", "content": ""}), "expected `path` or `content`")
        .await;
}

#[tokio::test]
async fn an_edit_changes_exactly_what_it_names_or_says_why_not() {
    type Case<'a> = (&'a [u8], &'a str, &'a str, bool, Result<&'a [u8], &'a str>);
    let cases: [Case<'_>; 11] = [
        (b"\xffa\nb\n", "a\nb", "c", false, Ok(b"\xffc\n")),
        (b"a\r\nb\r\n", "a\nb", "a\nx\nb", false, Ok(b"a\r\nx\r\nb\r\n")),
        (b"a\r\nb\r\n", "a", "a\nx", false, Ok(b"a\r\nx\r\nb\r\n")),
        (b"a\r\nb\r\n", "\nb", "", false, Ok(b"a\r\n")),
        (b"a\nb\r\nc\n", "b\nc", "x\ny", false, Ok(b"a\nx\r\ny\n")),
        (b"a b a", "a", "aa", true, Ok(b"aa b aa")),
        (b"a\nb\na", "a", "c", false, Err("2 times, in lines 1, 3")),
        (b"aaa", "aa", "b", false, Err("2 times")),
        (
            b"x\n\tif a:\n\t\tb\n",
            "    if a:\n        b",
            "c",
            false,
            Err("closest text:\n2\t\tif a:\n3\t\t\tb"),
        ),
        (b"a", "z", "c", false, Err("Read the file again")),
        (b"a", "", "c", true, Err("use write")),
    ];
    for (before, old, new, all, expected) in cases {
        let mut bench = Bench::with(&[("f", before)]).await;
        let input = json!({"path": "f", "old_string": old, "new_string": new, "replace_all": all});
        match expected {
            Ok(_) => assert!(!bench.run("edit", input).await.is_error, "{old:?}"),
            Err(words) => bench.fails("edit", input, words).await,
        }
        assert_eq!(bench.content("f"), expected.unwrap_or(before), "{old:?}");
    }
}

#[tokio::test]
async fn searches_follow_ignore_rules_and_stop_at_their_limit() {
    let names =
        [".git/a.rs", ".ci/a.rs", "a.rs", "src/b.rs", "src/b.md", "src/deep/c.rs", "target/d.rs"];
    let (many, wide) = ("straw\n".repeat(501), format!("{0}pin{0}", "-".repeat(5000)));
    let mut files = names.map(|name| (name, &b"one\nNeedle\r\n"[..])).to_vec();
    files.extend([
        (".gitignore", &b"target/\n"[..]),
        ("many", many.as_bytes()),
        ("wide", wide.as_bytes()),
    ]);
    let mut bench = Bench::with(&files).await;
    symlink(".", bench.folder.path().join("loop")).unwrap();
    let absolute = format!("{}/src/*.md", bench.folder.path().display());
    for (input, found) in [
        (json!({"pattern": "*.rs"}), ".ci/a.rs\na.rs\nsrc/b.rs\nsrc/deep/c.rs\n"),
        (json!({"pattern": "./src/*.{rs,md}"}), "src/b.md\nsrc/b.rs\n"),
        (json!({"pattern": "**/*.rs", "path": "src"}), "src/b.rs\nsrc/deep/c.rs\n"),
        (json!({"pattern": "target/**"}), "target/d.rs\n"),
        (json!({"pattern": absolute}), "src/b.md\n"),
        (json!({"pattern": "nowhere/*"}), "No files match."),
    ] {
        bench.gives("glob", input, found).await;
    }
    for (input, found) in [
        (json!({"pattern": "(?i)needle$", "include": "*.md"}), "src/b.md:2:Needle\n"),
        (json!({"pattern": "one", "path": "src", "include": "deep/*"}), "src/deep/c.rs:1:one\n"),
        (json!({"pattern": "\\bone", "path": "target/d.rs"}), "target/d.rs:1:one\n"),
        (json!({"pattern": "needle"}), "No lines match."),
    ] {
        bench.gives("grep", input, found).await;
    }
    let pin = bench.run("grep", json!({"pattern": "pin"})).await.output;
    assert!(pin.contains("-pin-") && pin.len() < 500, "{pin}");
    assert!(
        bench
            .run("grep", json!({"pattern": "straw"}))
            .await
            .output
            .contains("many:500:straw\n[stopped at 500 results")
    );
    bench.fails("grep", json!({"pattern": "("}), "unclosed group").await;
    bench.fails("grep", json!({"pattern": "a", "path": "srx"}), "Did you mean src?").await;
    bench.fails("glob", json!({"pattern": "[a"}), "not valid").await;
}
