//! Packs, copies, unpacks and applies real folders.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cavvy_proto::v1::Reason;
use cavvy_proto::v1::chunks_client::ChunksClient;
use cavvy_snapshot::*;
use tokio::io::AsyncReadExt;

struct Bench {
    top: tempfile::TempDir,
    store: DiskStore,
    /// The user's folder.
    own: PathBuf,
}

impl Bench {
    fn new(files: &[(&str, &str)]) -> Bench {
        let top = tempfile::tempdir().unwrap();
        let (store, own) =
            (DiskStore::open(top.path().join("store")).unwrap(), top.path().join("own"));
        fs::create_dir(&own).unwrap();
        write(&own, files);
        Bench { top, store, own }
    }

    async fn upload(&self, hide: &[&str]) -> Packed {
        let hide = hide.iter().map(ToString::to_string).collect();
        let options = Options { origin: FolderOwner::User, hide, ..Options::default() };
        pack(&self.own, &options, &self.store, &mut |_| {}).await.unwrap()
    }

    async fn unpacked(&self, tree: Name) -> PathBuf {
        let folder = tempfile::tempdir_in(&self.top).unwrap().keep();
        unpack(&self.store, tree, &folder).await.unwrap();
        folder
    }

    async fn paths(&self, tree: Name) -> String {
        survey(&self.unpacked(tree).await).into_keys().collect::<Vec<_>>().join(" ")
    }

    /// Uploads the folder and changes a copy. Returns the trees before and after, and the copy.
    async fn worked(&self, work: impl FnOnce(&Path)) -> (Name, Name, PathBuf) {
        let base = self.upload(&[]).await.tree;
        let copy = self.unpacked(base).await;
        work(&copy);
        (base, pack_as_agent(&copy, Some(base), &[], &self.store).await.unwrap(), copy)
    }

    async fn apply(&self, base: Name, tree: Name, force: Force) -> Result<Restored, Error> {
        Ok(self.plan(base, tree).await?.run(force, || false).await?.0)
    }

    async fn plan(&self, base: Name, tree: Name) -> Result<Plan, Error> {
        let target =
            ApplyTarget { folder: &self.own, is_own: true, kept: &self.kept("a"), moment: (1, 1) };
        plan_apply(&self.store, base, tree, target).await
    }

    async fn undo(&self, number: Option<u32>, force: Force) -> Result<Restored, Error> {
        let plan = plan_undo(&self.kept("a"), number, (1, 1)).await?.unwrap();
        Ok(plan.run(force, || false).await?.0)
    }

    fn kept(&self, session: &str) -> LedgerDir {
        LedgerDir::of(&self.top.path().join("records"), session).unwrap()
    }
}

async fn pack_as_agent(
    folder: &Path,
    earlier: Option<Name>,
    hide: &[String],
    store: &impl Store,
) -> Result<Name, Error> {
    let options = Options {
        origin: FolderOwner::Agent,
        earlier,
        base: None,
        hide: hide.to_vec(),
        ..Options::default()
    };
    Ok(pack(folder, &options, store, &mut |_| {}).await?.tree)
}

fn write(folder: &Path, files: &[(&str, &str)]) {
    for (path, text) in files {
        fs::create_dir_all(folder.join(path).parent().unwrap()).unwrap();
        fs::write(folder.join(path), text).unwrap();
    }
}

fn set_mode(path: PathBuf, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// All that a tree records of a folder.
fn survey(top: &Path) -> BTreeMap<String, String> {
    let (mut found, mut waiting) = (BTreeMap::new(), vec![top.to_owned()]);
    while let Some(folder) = waiting.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let status = path.symlink_metadata().unwrap();
            let what = if status.is_dir() {
                waiting.push(path.clone());
                "folder".into()
            } else if status.is_symlink() {
                format!("{:?}", path.read_link().unwrap())
            } else {
                format!("{:o} {}", status.mode() & 0o100, Name::of(&fs::read(&path).unwrap()))
            };
            let name = path.strip_prefix(top).unwrap().as_os_str().as_bytes();
            found.insert(name.escape_ascii().to_string(), what);
        }
    }
    found
}

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

async fn served(store: DiskStore) -> RemoteStore {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let incoming = tokio_stream::wrappers::TcpListenerStream::new(listener);
    let server = tonic::transport::Server::builder().add_service(serve(Arc::new(store)));
    tokio::spawn(server.serve_with_incoming(incoming));
    RemoteStore::new(ChunksClient::connect(url).await.unwrap())
}

fn reason(error: Error) -> Reason {
    cavvy_proto::status::reason(&error.into()).unwrap().0
}

#[tokio::test]
async fn a_folder_comes_back_through_a_server_as_it_was() {
    let bench = Bench::new(&[("a/b/c", "deep"), ("a.b", "beside"), ("empty", ""), ("run", "#!")]);
    fs::write(bench.own.join("large"), noise(11 * MAX_CHUNK_BYTES + 1)).unwrap();
    fs::write(bench.own.join(OsStr::from_bytes(b"\xff\n")), "odd").unwrap();
    fs::create_dir(bench.own.join("hollow")).unwrap();
    symlink("../store", bench.own.join("out")).unwrap();
    set_mode(bench.own.join("run"), 0o4755);
    let tree = bench.upload(&[]).await.tree;

    let remote = served(DiskStore::open(bench.top.path().join("hub")).unwrap()).await;
    assert_eq!(reason(check(tree, &remote).await.unwrap_err()), Reason::ChunkNotFound);
    assert_eq!(reason(remote.get(tree).await.unwrap_err()), Reason::ChunkNotFound);
    let (from, to) = (bench.store.clone(), remote.clone());
    tokio::spawn(async move { copy(tree, &from, &to).await }).await.unwrap().unwrap();
    check(tree, &remote).await.unwrap();
    let folder = bench.top.path().join("copy");
    unpack(&remote, tree, &folder).await.unwrap();
    assert_eq!(survey(&folder), survey(&bench.own));
    assert_eq!(folder.join("run").metadata().unwrap().mode() & 0o7000, 0);
    assert!(unpack(&remote, tree, &folder).await.is_err());
    let repacked =
        tokio::spawn(async move { pack_as_agent(&folder, Some(tree), &[], &remote).await });
    assert_eq!(repacked.await.unwrap().unwrap(), tree);
}

#[tokio::test]
async fn only_what_is_missing_is_sent() {
    let bench = Bench::new(&[("a", "one"), ("b", "two")]);
    assert_eq!(bench.upload(&[]).await.progress, Progress { files: 2, total: 6, done: 6, sent: 6 });
    write(&bench.own, &[("b", "three"), ("c", "one")]);
    let Packed { tree, progress, .. } = bench.upload(&[]).await;
    assert_eq!(progress, Progress { files: 3, total: 11, done: 11, sent: 5 });
    let nothing = DiskStore::open(bench.top.path().join("nothing")).unwrap();
    copy(tree, &nothing, &bench.store).await.unwrap();
}

#[tokio::test]
async fn what_is_ignored_or_hidden_stays_behind() {
    let bench = Bench::new(&[(".gitignore", "*.log\n!keep.log\nbuild/\n")]);
    let names = "a.log keep.log build/x node_modules/x env/pyvenv.cfg .git/HEAD src/.git src/.GIT/x \
                 src/main real secrets/list";
    names.split_whitespace().for_each(|name| write(&bench.own, &[(name, name)]));
    symlink("real", bench.own.join(".env")).unwrap();
    fs::hard_link(bench.own.join("secrets/list"), bench.own.join("alias")).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(bench.own.join("socket")).unwrap();
    let packed = bench.upload(&[".env", "secrets/"]).await;
    assert_eq!(bench.paths(packed.tree).await, ".gitignore keep.log src src/main");
    assert_eq!(packed.skipped, ["socket", "src/.GIT"].map(PathBuf::from));
    let all = ".env .gitignore alias keep.log real secrets secrets/list src src/main";
    assert_eq!(bench.paths(bench.upload(&[]).await.tree).await, all);
}

#[tokio::test]
async fn what_git_tracks_is_sent_though_ignored() {
    let bench = Bench::new(&[("build/kept", ""), ("build/made", ""), ("a.log", "")]);
    write(bench.top.path(), &[(".gitignore", "build/\n*.log\n")]);
    for arguments in [&["init", "-q"][..], &["add", "-f", "own/build/kept"]] {
        let mut git = std::process::Command::new("git");
        assert!(
            git.env_clear().current_dir(&bench.top).args(arguments).status().unwrap().success()
        );
    }
    assert_eq!(bench.paths(bench.upload(&[]).await.tree).await, "build build/kept");
}

#[tokio::test]
async fn a_worktree_obeys_its_repositorys_excludes() {
    let mut bench = Bench::new(&[]);
    let script =
        "git init -q; git -c user.name=T -c user.email=t@example.com commit -qm. --allow-empty
        git worktree add -q ../linked; echo secret > .git/info/exclude
        cd ../linked; mkdir in; touch secret open in/secret in/open";
    let mut shell = std::process::Command::new("/bin/sh");
    assert!(
        shell.env_clear().current_dir(&bench.own).args(["-ec", script]).status().unwrap().success()
    );
    for (folder, paths) in [("linked", "in in/open open"), ("linked/in", "open")] {
        bench.own = bench.top.path().join(folder);
        assert_eq!(bench.paths(bench.upload(&[]).await.tree).await, paths);
    }
}

#[tokio::test]
async fn an_ignore_file_that_cannot_be_applied_stops_an_upload() {
    let rules = format!("secret\n#{}", " ".repeat(256 << 10));
    let bench = Bench::new(&[(".git/HEAD", ""), (".gitignore", &rules), ("in/secret", "")]);
    let options = Options { origin: FolderOwner::User, ..Options::default() };
    for folder in [bench.own.clone(), bench.own.join("in")] {
        let error = pack(&folder, &options, &bench.store, &mut |_| {}).await.unwrap_err();
        assert!(error.to_string().contains(".gitignore\": it has over 256 KiB"), "{error}");
    }
    write(&bench.own, &[(".gitignore", &rules[..256 << 10])]);
    assert_eq!(bench.paths(bench.upload(&[]).await.tree).await, ".gitignore in");
}

#[tokio::test]
async fn a_new_rule_does_not_make_earlier_files_look_deleted() {
    let bench = Bench::new(&[("src/a", "1"), ("gone", "1")]);
    let (base, _, copy) = bench.worked(|_| {}).await;
    write(&copy, &[(".gitignore", "src/\n"), ("src/a", "2"), ("src/new", ""), ("secret", "")]);
    fs::remove_file(copy.join("gone")).unwrap();
    let tree = pack_as_agent(&copy, Some(base), &["a".into(), "secret".into()], &bench.store)
        .await
        .unwrap();
    assert_eq!(bench.paths(tree).await, ".gitignore src src/a src/new");
    assert_eq!(fs::read(bench.unpacked(tree).await.join("src/a")).unwrap(), b"2");
}

#[tokio::test]
async fn a_file_past_the_limit_is_named_before_anything_is_read() {
    let bench = Bench::new(&[]);
    fs::File::create(bench.own.join("sparse")).unwrap().set_len(MAX_FILE_BYTES + 1).unwrap();
    let error = pack_as_agent(&bench.own, None, &[], &bench.store).await.unwrap_err();
    assert!(error.to_string().starts_with("\"sparse\" is too large"), "{error}");
}

#[tokio::test]
async fn a_path_of_over_4000_bytes_or_256_levels_is_left_out() {
    use rustix::fs::{Mode, OFlags};

    let long = vec!["l".repeat(249); 16].join("/");
    let deep = ["d"; 256].join("/");
    let (fitting, unfit) = ([format!("{long}1"), deep.clone()], [deep + "/d", format!("{long}22")]);
    let bench = Bench::new(&[]);
    // The absolute paths may be too long for the kernel.
    let top = rustix::fs::open(&bench.own, OFlags::DIRECTORY, Mode::empty()).unwrap();
    for path in fitting.iter().chain(&unfit) {
        for (end, _) in format!("{path}/").match_indices('/') {
            let made = rustix::fs::mkdirat(&top, &path[..end], Mode::RWXU);
            assert!(matches!(made, Ok(()) | Err(rustix::io::Errno::EXIST)));
        }
    }
    let packed = bench.upload(&[]).await;
    assert_eq!(packed.skipped, unfit.map(PathBuf::from));
    let copy = fs::File::open(bench.unpacked(packed.tree).await).unwrap();
    for path in fitting {
        rustix::fs::statat(&copy, path, rustix::fs::AtFlags::empty()).unwrap();
    }
}

#[tokio::test]
async fn a_blob_of_any_size_comes_back() {
    let bench = Bench::new(&[]);
    let other = Arc::new(served(DiskStore::open(bench.top.path().join("other")).unwrap()).await);
    for size in [0, 1, MAX_CHUNK_BYTES, 9 * MAX_CHUNK_BYTES + 1] {
        let (bytes, mut read) = (noise(size), Vec::new());
        let blob = put_blob(&bench.store, &bytes[..]).await.unwrap();
        copy(blob, &bench.store, &other).await.unwrap();
        read_blob(Arc::clone(&other), blob).read_to_end(&mut read).await.unwrap();
        assert!(read == bytes);
        // What `names` lists is all that a sweep keeps.
        let listed = Vec::from_iter(names(blob, &other).await.unwrap());
        let swept = Arc::new(DiskStore::open(bench.top.path().join(size.to_string())).unwrap());
        for name in listed {
            swept.put(vec![other.get(name).await.unwrap()]).await.unwrap();
        }
        read.clear();
        read_blob(swept, blob).read_to_end(&mut read).await.unwrap();
        assert!(read == bytes);
        assert_eq!(reason(check(blob, &other).await.unwrap_err()), Reason::InvalidRequest);
    }
    let error = other.put(vec![noise(MAX_CHUNK_BYTES + 1).into()]).await.unwrap_err();
    assert_eq!(reason(error), Reason::InvalidRequest);
}

#[tokio::test]
async fn an_insertion_into_a_blob_adds_little_more_than_itself() {
    let (bench, mut bytes) = (Bench::new(&[]), noise(8 << 20));
    let mut known = std::collections::HashSet::new();
    for (at, most) in [(0, 9 << 20), (0, 64 << 10), (3 << 20, 64 << 10), (8 << 20, 64 << 10)] {
        bytes.splice(at..at, *b"one more line");
        let (blob, mut added) = (put_blob(&bench.store, &bytes[..]).await.unwrap(), 0);
        for name in names(blob, &bench.store).await.unwrap() {
            if known.insert(name) {
                added += bench.store.get(name).await.unwrap().len();
            }
        }
        assert!((1..most).contains(&added), "{added} bytes for an insertion at {at}");
    }
}

#[tokio::test]
async fn a_disk_drops_what_is_damaged_or_unused() {
    let bench = Bench::new(&[]);
    let chunks = ["damaged", "unused", "used"];
    let all @ [damaged, unused, used] = chunks.map(|text| Name::of(text.as_bytes()));
    bench.store.put(chunks.map(Bytes::from).into()).await.unwrap();
    let file = |name: Name| {
        let digits = name.to_string();
        bench.top.path().join("store/v1").join(&digits[..2]).join(&digits[2..])
    };
    fs::write(file(damaged), "other").unwrap();
    assert!(matches!(bench.store.get(damaged).await, Err(Error::Damaged(_))));
    let hour = Duration::from_secs(3600);
    for name in [unused, used] {
        fs::File::open(file(name)).unwrap().set_modified(SystemTime::now() - 2 * hour).unwrap();
    }
    assert_eq!(bench.store.missing(&[used]).await.unwrap(), []);
    assert_eq!(bench.store.sweep(hour).await.unwrap(), 1);
    assert_eq!(bench.store.missing(&all).await.unwrap(), [damaged, unused]);
}

fn rework(copy: &Path) {
    fs::remove_file(copy.join("gone")).unwrap();
    fs::remove_file(copy.join("file")).unwrap();
    fs::remove_dir_all(copy.join("folder")).unwrap();
    write(copy, &[("edit", "2"), ("file/in", "2"), ("folder", "2"), ("new/deep/a", "")]);
    fs::write(copy.join("large"), noise(MAX_CHUNK_BYTES + 1)).unwrap();
    symlink("edit", copy.join("link")).unwrap();
    set_mode(copy.join("run"), 0o755);
}

const FILES: [(&str, &str); 6] =
    [("edit", "1"), ("gone", "1"), ("file", "1"), ("folder/in", "1"), ("run", "1"), ("large", "1")];

#[tokio::test]
async fn an_apply_that_is_stopped_anywhere_can_be_repeated_and_is_undone_as_one() {
    for steps in 0.. {
        let bench = Bench::new(&FILES);
        set_mode(bench.own.join("edit"), 0o600);
        set_mode(bench.own.join("run"), 0o640);
        let (base, tree, copy) = bench.worked(rework).await;
        let left = std::cell::Cell::new(steps);
        let (before, plan) = (survey(&bench.own), bench.plan(base, tree).await.unwrap());
        let first = plan.run(Force::No, move || left.replace(left.get() - 1) <= 0).await.unwrap().0;
        assert_eq!(bench.apply(base, tree, Force::No).await.unwrap(), Restored::default());
        assert_eq!(survey(&bench.own), survey(&copy));
        let mode = |name| bench.own.join(name).metadata().unwrap().mode() & 0o7777;
        assert_eq!((mode("edit"), mode("run")), (0o600, 0o750));

        assert_eq!(bench.undo(None, Force::No).await.unwrap(), Restored::default());
        assert_eq!((survey(&bench.own), mode("run")), (before, 0o640));
        let left = std::cell::Cell::new(steps);
        let redo = plan_undo(&bench.kept("a"), None, (1, 1)).await.unwrap().unwrap();
        let stop = move || left.replace(left.get() - 1) <= 0;
        if redo.run(Force::No, stop).await.unwrap().0.stopped {
            bench.undo(None, Force::No).await.unwrap();
        }
        assert_eq!(survey(&bench.own), survey(&copy));
        if !first.stopped {
            assert!(steps > 5);
            break;
        }
    }
}

#[tokio::test]
async fn a_conflict_touches_nothing_unless_forced() {
    let bench = Bench::new(&FILES);
    let (base, tree, copy) = bench.worked(rework).await;
    write(&bench.own, &[("edit", "mine")]);
    let outside = bench.top.path().join("outside");
    fs::create_dir(&outside).unwrap();
    symlink(&outside, bench.own.join("new")).unwrap();
    let before = survey(&bench.own);
    let error = bench.apply(base, tree, Force::No).await.unwrap_err();
    let Error::Files(cavvy_files::Error::Conflict { paths }) = error else { panic!("{error}") };
    assert_eq!(paths, ["edit", "new"].map(PathBuf::from));
    assert_eq!(survey(&bench.own), before);
    assert_eq!(bench.apply(base, tree, Force::Yes).await.unwrap(), Restored::default());
    assert_eq!(survey(&bench.own), survey(&copy));
    assert_eq!(survey(&outside), BTreeMap::new());
}

#[tokio::test]
async fn an_undone_apply_is_due_again_though_the_earlier_tree_is_gone() {
    let bench = Bench::new(&FILES);
    let (base, tree, copy) = bench.worked(rework).await;
    write(&bench.own, &[("edit", "mine")]);
    let before = survey(&bench.own);
    bench.apply(base, tree, Force::Yes).await.unwrap();
    bench.undo(None, Force::No).await.unwrap();
    assert_eq!(reason(bench.apply(tree, tree, Force::No).await.unwrap_err()), Reason::Conflict);
    assert_eq!(survey(&bench.own), before);
    bench.apply(tree, tree, Force::Yes).await.unwrap();
    assert_eq!(survey(&bench.own), survey(&copy));
    write(&bench.own, &[("edit", "later")]);
    assert_eq!(bench.plan(tree, tree).await.unwrap().steps(), []);
}

#[tokio::test]
async fn an_edit_between_two_attempts_is_kept_when_the_second_overwrites_it() {
    let bench = Bench::new(&[("a", "1"), ("b", "1")]);
    let (base, tree, _) = bench.worked(|copy| write(copy, &[("a", "2"), ("b", "2")])).await;
    let (plan, a) = (bench.plan(base, tree).await.unwrap(), bench.own.join("a"));
    assert!(plan.run(Force::No, move || fs::read(&a).unwrap() == b"2").await.unwrap().0.stopped);
    write(&bench.own, &[("a", "mine")]);
    bench.apply(base, tree, Force::Yes).await.unwrap();
    bench.undo(None, Force::No).await.unwrap();
    assert_eq!(fs::read(bench.own.join("a")).unwrap(), b"mine");
}

#[tokio::test]
async fn the_last_100_applies_are_kept_for_30_days() {
    let bench = Bench::new(&[("a", "0")]);
    let records = bench.top.path().join("records");
    for (name, days) in [("old.kept", 31), ("recent.kept", 29)] {
        fs::create_dir_all(records.join(name)).unwrap();
        let time = SystemTime::now() - Duration::from_secs(days * 24 * 3600);
        fs::File::open(records.join(name)).unwrap().set_modified(time).unwrap();
    }
    for number in 1..=101 {
        let (base, tree, _) = bench.worked(|it| write(it, &[("a", &number.to_string())])).await;
        bench.apply(base, tree, Force::No).await.unwrap();
    }
    assert!(!records.join("old.kept").exists() && records.join("recent.kept").exists());
    let dropped = bench.undo(Some(1), Force::Yes).await.unwrap_err();
    assert_eq!(reason(dropped), Reason::ChangesUnavailable);
    bench.undo(Some(2), Force::Yes).await.unwrap();
    assert_eq!(fs::read(bench.own.join("a")).unwrap(), b"1");
}

#[tokio::test]
async fn ignored_files_that_pass_a_limit_stay_behind_and_are_named() {
    let bench = Bench::new(&[(".gitignore", "out/\n"), ("out/small", "")]);
    fs::File::create(bench.own.join("out/sparse")).unwrap().set_len(MAX_FILE_BYTES + 1).unwrap();
    let packed = pack(&bench.own, &Options::default(), &bench.store, &mut |_| {}).await.unwrap();
    assert_eq!(bench.paths(packed.tree).await, ".gitignore");
    assert_eq!(packed.left_out, [PathBuf::from("out")]);
}
