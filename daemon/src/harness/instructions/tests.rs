//! Tests of what is read, and of the bounds on it.

use cavvy_proto::v1::{UserConfig, UserFile};

use super::sources::Entry;
use super::*;

/// Runs a runtime's `gather` on the folders from `top` to `workdir`.
fn gather(
    gather: fn(&mut Instructions),
    (top, workdir): (&Path, &Path),
    hidden: &[PathBuf],
    user_config: Option<&UserConfig>,
) -> Gathered {
    let folders = cavvy_proto::paths::up_to_repository(workdir).into_iter().rev();
    let is_hidden = |path: &Path| hidden.iter().any(|it| it == path);
    let mut instructions = Instructions::new(Scope {
        workdir,
        cwd: workdir,
        folders: folders.filter(|it| it.starts_with(top)).map(PathBuf::from).collect(),
        parents: Vec::new(),
        homes: Vec::new(),
        workspace: Vec::new(),
        user_config,
        is_hidden: &is_hidden,
        is_replaced: &|_| false,
        may_read: &|_, _| true,
        deny_rules: &[],
        rules_on_calls: false,
        rules_on_results: false,
    });
    gather(&mut instructions);
    instructions.finish()
}

fn scratch() -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().canonicalize().unwrap();
    (folder, root)
}

#[test]
fn files_are_read_from_the_top_of_the_repository_and_never_through_a_link_out() {
    let (_folder, root) = scratch();
    let workdir = root.join("repo/a/b");
    std::fs::create_dir_all(&workdir).unwrap();
    for (name, text) in [
        ("AGENTS.md", "outside"),
        ("repo/.git", ""),
        ("repo/AGENTS.md", "top"),
        ("repo/a/b/x", "inner"),
    ] {
        std::fs::write(root.join(name), text).unwrap();
    }
    std::os::unix::fs::symlink("../../AGENTS.md", root.join("repo/a/AGENTS.md")).unwrap();
    std::os::unix::fs::symlink("x", workdir.join("AGENTS.md")).unwrap();
    let read = |top: &Path, hidden: &[PathBuf]| {
        let Gathered { parts, warnings, .. } =
            gather(builtin::gather, (top, &workdir), hidden, None);
        (Vec::from_iter(parts.iter().map(|part| part.lines().last().unwrap())).join(" "), warnings)
    };

    let (texts, warnings) = read(&root, &[]);
    assert_eq!(texts, "top inner");
    assert!(matches!(&warnings[..], [only] if only.ends_with("a link that leaves the folder")));
    let (texts, warnings) = read(&root, &[workdir.join("x")]);
    assert_eq!((&*texts, warnings.len()), ("top", 2));
    assert_eq!(read(&workdir, &[]).0, "inner");
}

/// How many parts and which warnings come of a `CLAUDE.md` and these further files.
fn imported(top: &str, files: impl Iterator<Item = (usize, String)>) -> (usize, String) {
    let (_folder, root) = scratch();
    std::fs::write(root.join("CLAUDE.md"), top).unwrap();
    files.for_each(|(name, text)| std::fs::write(root.join(name.to_string()), text).unwrap());
    let found = gather(builtin::gather, (&root, &root), &[], None);
    (found.parts.len() - 1, found.warnings.concat())
}

#[test]
fn imports_may_be_5_deep_and_1024_in_number_and_have_1_mib() {
    let chain = |length| imported("@1", (1..=length).map(|at| (at, format!("@{}", at + 1))));
    let many =
        |before| imported(&format!("{}@1", "@x ".repeat(before)), [(1, "a".into())].into_iter());
    let large = |last| {
        let sizes = [256 << 10, 256 << 10, 256 << 10, 256 << 10, last].into_iter();
        imported("@0 @1 @2 @3 @4", sizes.map(|size| "x".repeat(size)).enumerate())
    };
    for (within, (count, warning), expected, cause) in [
        (chain(5), chain(6), [5, 5], "5 imports deep"),
        (many(1023), many(1024), [1, 0], "1024 imports"),
        (large(0), large(1), [5, 4], "1 MiB"),
    ] {
        assert_eq!((within, count), ((expected[0], String::new()), expected[1]));
        assert!(warning.contains(cause), "{warning}");
    }
}

#[test]
fn a_skill_may_have_256_kib() {
    let folder = tempfile::tempdir().unwrap();
    let fits = |size| {
        std::fs::write(folder.path().join("SKILL.md"), "x".repeat(size)).unwrap();
        let skills = [("a", folder.path().to_owned())].into_iter();
        configured_skills(skills, Path::canonicalize).is_ok()
    };
    assert_eq!([256 << 10, (256 << 10) + 1].map(fits), [true, false]);
}

#[test]
fn copies_may_have_16_mib() {
    let (_folder, root) = scratch();
    let skill = root.join(".opencode/skills/a");
    std::fs::create_dir_all(&skill).unwrap();
    std::fs::write(skill.join("SKILL.md"), "x").unwrap();
    let warnings = |size| {
        std::fs::write(skill.join("data"), vec![0; size]).unwrap();
        gather(opencode::gather, (&root, &root), &[], None).warnings.len()
    };
    assert_eq!([(16 << 20) - 1, 16 << 20].map(warnings), [0, 1]);
}

#[test]
fn no_path_of_a_callers_leads_out_of_the_copies() {
    let (_folder, root) = scratch();
    let file =
        |path: &str| UserFile { path: format!("~/.agents/skills/{path}"), ..UserFile::default() };
    let files = ["a/SKILL.md", "a/../../../../out", "a/b", "a/b/c"].map(file).into();
    let config = UserConfig { files, is_cut: false };
    let mut sources = gather(builtin::gather, (&root, &root), &[], Some(&config)).sources;
    sources.read_only.insert(".agents/skills/link".into(), Entry::Link(root.clone()));
    sources.read_only.insert(".agents/skills/link/out".into(), Entry::text(String::new()));

    let tops = sources.write(&root.join("copies")).unwrap();
    assert_eq!(Vec::from_iter(tops), [Path::new(".agents/skills")]);
    assert!(root.join("copies/.agents/skills/a/b/c").exists() && !root.join("out").exists());
}

#[test]
fn a_repository_imports_only_the_users_documents_that_hold_no_secret() {
    let (_folder, root) = scratch();
    let paths =
        ["free.md", ".env", "secrets/token.txt"].map(|it| format!("~/.claude/skills/a/{it}"));
    std::fs::write(root.join("CLAUDE.md"), format!("@{}", paths.join(" @"))).unwrap();
    let file = |path: String| UserFile { path, content: b"x".to_vec(), ..UserFile::default() };
    let config = UserConfig { files: paths.map(file).into(), is_cut: false };
    let found = gather(builtin::gather, (&root, &root), &[], Some(&config));
    assert_eq!(found.parts[1..], ["# Imported as @~/.claude/skills/a/free.md\n\nx"]);
}

#[test]
fn a_link_above_the_workdir_leads_to_no_secret() {
    let (_folder, root) = scratch();
    let workdir = root.join("app");
    for folder in ["app", ".git", "secrets"] {
        std::fs::create_dir(root.join(folder)).unwrap();
    }
    std::fs::write(root.join("secrets/token.txt"), "x").unwrap();
    std::os::unix::fs::symlink("secrets/token.txt", root.join("AGENTS.md")).unwrap();
    let found = gather(builtin::gather, (&root, &workdir), &[], None);
    assert!(found.parts.is_empty() && found.warnings.concat().contains("secret"), "{found:?}");
}

#[test]
fn a_repositorys_fallback_name_reads_only_what_an_import_could() {
    let (_folder, root) = scratch();
    let workdir = root.join("app");
    std::fs::create_dir_all(workdir.join(".codex")).unwrap();
    for (name, text) in [
        (".git", ""),
        ("notes", "above"),
        ("app/notes", "inside"),
        ("app/.codex/config.toml", "project_doc_fallback_filenames = ['notes']"),
    ] {
        std::fs::write(root.join(name), text).unwrap();
    }
    let found = gather(codex::gather, (&root, &workdir), &[], None);
    assert!(matches!(&found.parts[..], [only] if only.ends_with("inside")), "{found:?}");
    assert!(found.warnings.concat().contains("outside the workdir"));
}
