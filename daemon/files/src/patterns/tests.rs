//! What typed patterns match, and which are refused.

use std::fs;

use super::*;

fn list(patterns: &[&str]) -> Vec<String> {
    patterns.iter().map(ToString::to_string).collect()
}

/// A home with the workdir `my [a,b] project`, and a link `link` to that.
fn home() -> (tempfile::TempDir, std::path::PathBuf) {
    let home = tempfile::tempdir().unwrap();
    let workdir = home.path().canonicalize().unwrap().join("my [a,b] project");
    fs::create_dir_all(workdir.join("app/[id]")).unwrap();
    fs::write(workdir.join("Jo’s keys, old.txt"), "").unwrap();
    fs::write(workdir.join("a\\b"), "").unwrap();
    std::os::unix::fs::symlink(&workdir, home.path().join("link")).unwrap();
    (home, workdir)
}

#[test]
fn a_pattern_matches_what_was_meant() {
    let (home, workdir) = home();
    let site =
        PatternBase { workdir: &workdir, alias: Some("/first".as_ref()), home: Some(home.path()) };
    let (pwd, link) = (workdir.display(), home.path().join("link"));
    for (pattern, hit, miss) in [
        (&*format!("{pwd}/secrets/*"), "secrets/a", "b/secrets/a"),
        (&format!("{}/secrets/", link.display()), "secrets/a", "secrets"),
        (&format!("{pwd}/*.{{pem,key}}"), "a.key", "b/a.key"),
        ("/first/secrets", "secrets/a", "first/secrets"),
        ("~/my*/secrets", "secrets", "b/secrets"),
        ("~/**/.env", "b/.env", "env"),
        ("//**/.env", ".env", "env"),
        ("../first/secrets", "secrets", "b/secrets"),
        ("./secrets", "secrets", "b/secrets"),
        ("a//b/./c/../d", "a/b/d", "a/b/c/d"),
        ("a/../b", "b", "a/b"),
        (" *.pem\u{a0}\r", "b/a.pem", "a.pub"),
        ("*.{pem, key}", "a.key", "a.pub"),
        ("{keys/,conf/prod.yml}", "b/keys/id", "b/conf/prod.yml"),
        (".env{,.local}", ".env", ".env.example"),
        ("{{name}}/key", "{{name}}/key", "other/key"),
        ("keys/**.pem", "keys/a/b.pem", "b.pem"),
        ("app/[id]", "app/[id]/page", "app/x"),
        ("Jo’s keys, old.txt", "b/Jo’s keys, old.txt", "old.txt"),
        ("a\\b", "a\\b", "ab"),
        ("a\\,b", "a,b", "a"),
        ("Screen Shot *.png", "Screen Shot 1.png", "a.png"),
        ("~$*.docx", "~$a.docx", "a.docx"),
        ("/tmp/*", "tmp/a", "a"),
        ("/conf/prod.yml", "conf/prod.yml", "b/conf/prod.yml"),
        ("**/.pem", "b/.pem", "a.pem"),
        ("**/App", "b/App", "app"),
        ("#*#", "#a#", "a"),
    ] {
        let resolved = site.resolve(&list(&[pattern]), Outside::Refuse).unwrap();
        let globs = Globs::new(&resolved).unwrap();
        let found = [hit, miss].map(|path| globs.contains(path.as_ref(), false));
        assert_eq!(found, [true, false], "{pattern} as {resolved:?}");
        let again = site.resolve(&resolved, Outside::Refuse).unwrap();
        assert_eq!(union(Vec::new(), &again), resolved);
    }
}

#[test]
fn a_mistake_is_refused_with_its_remedy() {
    let (home, workdir) = home();
    let site = PatternBase { workdir: &workdir, alias: None, home: Some(home.path()) };
    let resolve = |pattern, outside| site.resolve(&list(&[pattern]), outside);
    let many = "{a,b}".repeat(9);
    for (pattern, remedy) in [
        ("", "empty"),
        ("*.pem,*.key", "each pattern by itself"),
        ("*.pem *.key", "each pattern by itself"),
        (".env secrets/", "each pattern by itself"),
        ("*.(pem|key)", "each pattern by itself"),
        ("*.pem secrets", "each pattern by itself"),
        (".pem", "write *.pem"),
        ("- secrets", "bare pattern"),
        ("secrets # keys", "bare pattern"),
        ("Read(secrets/**)", "bare pattern"),
        ("[.env]", "bare pattern"),
        ("secrets/...", "leave out the dots"),
        ("'*.pem'", "bare pattern"),
        ("[\".env\"]", "bare pattern"),
        ("“*.pem”", "U+201C"),
        ("prod–keys", "plain -"),
        ("my\u{a0}keys", "plain space"),
        ("\u{200b}.env", "invisible"),
        ("keys\u{8}ackup", "single quotes"),
        ("a\nb", "U+000A"),
        ("secrets\\*", "put / between"),
        (".*\\.pem", "regular expression"),
        ("^secrets", "regular expression"),
        ("secrets/ *", "beside a slash"),
        ("$HOME/keys", "not expanded"),
        ("${PWD}/keys", "not expanded"),
        ("~me/keys", "only ~/"),
        ("key{1..3}", "[1-3]"),
        ("*.{pem", "has no `}`"),
        ("[a", "unclosed"),
        (&many, "over 256"),
    ] {
        let error = resolve(pattern, Outside::Skip).unwrap_err().to_string();
        assert!(error.contains(remedy), "{error}");
    }
    for pattern in
        ["~/.ssh", "../other/keys", "/etc/ssl/private", "//etc/shadow", "!public.key", "App/*"]
    {
        let results = [Outside::Refuse, Outside::Skip].map(|it| resolve(pattern, it).is_ok());
        assert_eq!(results, [false, true], "{pattern}");
    }
}

#[test]
fn the_workdirs_files_tell_a_mistake_from_a_name() {
    let (_home, workdir) = home();
    for name in ["keys", "conf", "app/a.yml", "app/b.jpg", "app/c.JPG", ".json", "app keys"] {
        fs::write(workdir.join(name), "").unwrap();
    }
    let site = PatternBase { workdir: &workdir, alias: None, home: None };
    let resolve = |patterns: &[&str]| site.resolve(&list(patterns), Outside::Refuse);
    for (slip, remedy) in [
        ("*.YML", "has *.yml"),
        ("Keys", "has keys"),
        ("keys conf", "by itself"),
        (".yml", "write *.yml"),
    ] {
        let error = resolve(&[slip]).unwrap_err().to_string();
        assert!(error.contains(remedy), "{error}");
    }
    for valid in [
        "*.JPG",
        "*.PEM",
        "**/*.YML",
        "*.{yml,YML}",
        "keys\\ conf",
        "app keys",
        "old keys",
        ".json",
    ] {
        assert!(!resolve(&[valid]).unwrap().is_empty(), "{valid}");
    }
    resolve(&["Keys", "keys"]).unwrap();
}

#[test]
fn a_path_may_begin_with_the_workdirs_own_name() {
    let home = tempfile::tempdir().unwrap();
    let workdir = home.path().canonicalize().unwrap().join("packages/web");
    fs::create_dir_all(workdir.join("keys")).unwrap();
    let site = PatternBase { workdir: &workdir, alias: None, home: None };
    for (pattern, hides) in [
        ("web/keys/*", true),
        ("./packages/web/keys", true),
        ("other/web/keys", false),
        ("web/*", false),
        ("web/", false),
    ] {
        let globs = Globs::new(&site.resolve(&list(&[pattern]), Outside::Refuse).unwrap()).unwrap();
        assert_eq!(globs.contains("keys/a".as_ref(), false), hides, "{pattern}");
    }
}

#[test]
fn an_exception_holds_only_within_its_own_list() {
    let (first, second) = (list(&["*.key", "!./a.key", "c.pem"]), list(&["*.pem", "a.*", "!c.*"]));
    let both = union(first.clone(), &second);
    let hidden = |patterns: &[String]| {
        let globs = Globs::new(patterns).unwrap();
        ["a.key", "c.key", "c.pem", "d.pem", "c.txt"].map(|it| globs.contains(it.as_ref(), false))
    };
    assert_eq!(hidden(&first), [false, true, true, false, false]);
    assert_eq!(hidden(&both), [true, true, true, true, false]);
    assert_eq!(hidden(&union(second.clone(), &first)), hidden(&both));
    for again in [&first, &second, &both] {
        assert_eq!(union(both.clone(), again), both);
    }
    assert!(hidden(&union(first, &list(&["*.key"])))[0]);
}
