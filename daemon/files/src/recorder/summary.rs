//! Turns a recorder's record into the turn's net edits, at its end or after a crash.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Read;
use std::os::fd::AsFd;
use std::sync::Arc;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{prefixes, split};
use rustix::fs::FileType;

use super::RecorderState;
use super::touch::{ContentOrigin, Touch, Touches, Writers, differ, entry_of};
use crate::attributes::Attributes;
use crate::class::{Class, Counter};
use crate::feed::FeedSender;
use crate::file_state::{alike, file, folder};
use crate::new_file::draft_path;
use crate::outcome::Summary;
use crate::place::{FolderAccess, PathResolver};
use crate::reader::FileReader;
use crate::rules::{has_generated_name, is_marker};
use crate::sparse::same_bytes;
use crate::store::Stored;
use crate::store::log::{self, FirstTouch, Log, TurnLog};
use crate::store::turns::TurnEdit;
use crate::{Content, Error, FileState, RestoreRoot, Shared, lock};

/// A change this soon after a log's last record is one that the crash kept from being seen.
const UNSEEN_NANOS: i64 = 1_000_000_000;
const BLOCK_BYTES: u64 = 256 << 10;
const MOVED: &str = "The workdir was moved or removed during the turn. The turn's own changes are listed, and an undo needs the folder back at its path.";

/// `observed` is every difference that the index found since the turn began, whoever made it.
pub fn summarize(
    recorder: &RecorderState,
    log: Log,
    observed: Option<Vec<TurnEdit>>,
    sender: &FeedSender,
) -> Summary {
    let resolver = &recorder.resolver;
    let mut record = lock(&recorder.record);
    let mut touches = std::mem::take(&mut record.touches);
    let rescued = std::mem::take(&mut record.rescued);
    let copies = std::mem::take(&mut record.copies);
    drop(record);
    let mut outside = BTreeSet::new();
    let held: HashSet<_> = recorder.writer.held().collect();
    let is_in_place = resolver.is_at_its_path();
    if !is_in_place {
        sender.notice("moved", MOVED);
    }
    for TurnEdit { path, before, after, .. } in observed.filter(|_| is_in_place).unwrap_or_default()
    {
        match touches.get_mut(&path) {
            Some(touch) => {
                touch.shared |=
                    !held.contains(&path[..]) && differ(file(before), file(touch.first.before))
            }
            None if differ(file(before), file(after)) => _ = outside.insert(path),
            None => {}
        }
    }
    for (path, touch) in &mut touches {
        touch.shared |= touch.was_open && differ(touch.first.before, touch.now);
        let was_changed_since = || {
            let current = resolver
                .locate(path, FolderAccess::Search)
                .map(|found| found.and_then(|it| entry_of(&it.1)));
            current.is_ok_and(|current| differ(file(touch.now), file(current)))
        };
        let is_watched = touch.writers == Writers::Closed
            && touch.first.area_as_file().class != Class::Generated;
        if touch.shared || (is_watched && was_changed_since()) {
            outside.insert(path.clone());
        }
    }
    let is_held = |touch: &Touch| {
        !recorder.writer.is_restore()
            && touch.writers != Writers::Closed
            && touch.now.is_some_and(|now| now.file_type() == FileType::RegularFile)
    };
    let held =
        touches.iter().filter(|(_, touch)| is_held(touch)).map(|(path, _)| path.clone()).collect();
    let mut summary = net(resolver, touches, rescued, recorder.writer.is_restore(), log);
    let needed: HashSet<_> =
        summary.edits.iter().filter_map(|edit| edit.before?.content.stamp()).collect();
    copies
        .iter()
        .for_each(|stamp| resolver.shared.store.settle_copy(stamp, needed.contains(stamp)));
    (summary.outside, summary.held) = (outside.into_iter().collect(), held);
    summary
}

/// The edits of a turn that a crash cut short, once its drafts are removed. The caller has a lease.
pub fn recover(shared: &Arc<Shared>, found: TurnLog) -> Result<Summary, Error> {
    let TurnLog { workdir, touches, rescued, drafted, written_at, is_restore, log } = found;
    let resolver = PathResolver::open(Arc::clone(shared), RestoreRoot::Path(workdir))?;
    // A touched one is a file that the agent has given such a name.
    let drafts = drafted.into_iter().map(|path| draft_path(&path));
    for draft in drafts.filter(|draft| !touches.contains_key(draft)) {
        if let Err(errno) = resolver.unlink(&draft)
            && !beneath::is_gone(errno)
        {
            tracing::warn!(%errno, "cannot remove a draft");
        }
    }
    let (mut reader, store) = (FileReader::new(shared, &resolver.hidden), &shared.store);
    let originals = touches
        .values()
        .chain(rescued.iter().map(|(_, first)| first))
        .filter_map(|first| first.before);
    let originals: HashMap<_, _> =
        originals.filter(|it| !it.is_folder()).map(|it| (it.identity, it)).collect();
    let mut look = |path: &[u8], first: FirstTouch| {
        let Ok(found) = resolver.locate(path, FolderAccess::Search) else {
            return Touch { now: first.before, first, ..Touch::default() };
        };
        let mut now = found.as_ref().and_then(|(_, status)| entry_of(status));
        if let (Some(entry), Some((place, status))) =
            (now.as_mut().filter(|it| !it.is_folder()), &found)
        {
            let original = originals.get(&entry.identity);
            // The crash came between the store's link to it and its removal.
            original.and_then(|it| it.content.stamp()).inspect(|stamp| store.unlink_kept(stamp));
            match original.filter(|it| it.same_version(entry) && !store.has(it)) {
                Some(original) => entry.content = original.content,
                None if first.area_as_file().is_ordinary() && entry.size <= reader.file_bytes => {
                    let examined = reader.examine(place.folder.as_fd(), path, status, None);
                    *entry = examined.ok().flatten().unwrap_or(*entry);
                }
                None => {}
            }
        }
        let shared = now.is_some_and(|now| {
            now.ctime > written_at + UNSEEN_NANOS && differ(first.before, Some(now))
        });
        Touch { first, now, shared, set_attributes: true, ..Touch::default() }
    };
    let touches = touches.into_iter().map(|(path, first)| (look(&path, first), path));
    let touches: Touches = touches.map(|(touch, path)| (path, touch.into())).collect();
    let outside =
        touches.iter().filter(|(_, touch)| touch.shared).map(|(path, _)| path.clone()).collect();
    Ok(Summary { outside, ..net(&resolver, touches, rescued, is_restore, log) })
}

fn net(
    resolver: &PathResolver,
    touches: Touches,
    rescued: Vec<(Vec<u8>, FirstTouch)>,
    is_restore: bool,
    mut log: Log,
) -> Summary {
    let store = &resolver.shared.store;
    let (mut edits, mut carried, mut counter) = (Vec::new(), Vec::new(), Counter::default());
    let damaged = touches.iter().filter_map(|(path, touch)| damaged_repository(path, touch));
    let damaged = damaged.collect();
    for (path, touch) in touches {
        let [mut before, mut after] =
            [touch.first.before, touch.now].map(|side| side.map(|it| store.resolve(it)));
        if let (Some(before), Some(after), ContentOrigin::Written) =
            (&mut before, &mut after, touch.origin)
        {
            compare_with_copy(resolver, &path, before, after);
        }
        let has_new_attributes = || {
            let Ok(Some((place, status))) = resolver.locate(&path, FolderAccess::Search) else {
                return false;
            };
            touch
                .first
                .attributes
                .as_deref()
                .is_some_and(|it| *it != Attributes::of(&place, &status))
        };
        let is_other_file = before.map(|it| it.identity) != after.map(|it| it.identity);
        if alike(before, after)
            && !((touch.set_attributes || is_other_file) && has_new_attributes())
        {
            continue;
        }
        let area = touch.first.area(after);
        counter.add(&path, area, [before, after]);
        carried.push(touch.first.carried);
        let (class, contested, attributes) = (area.class, touch.shared, touch.first.attributes);
        edits.push(TurnEdit { path, before, after, class, undone: true, contested, attributes });
    }
    if !is_restore {
        limit_undo(&mut edits, &carried, &damaged);
    }
    edits.extend(rescued.into_iter().map(|(path, first)| TurnEdit {
        class: Class::Ignored,
        attributes: first.attributes,
        ..TurnEdit::new(path, first.before.map(|it| store.resolve(it)), None)
    }));
    store.guard(resolver.path(), newly_generated(&edits)).unwrap_or_else(
        |error| tracing::warn!(%error, "cannot note which folders only look generated"),
    );
    follow_moves(&mut edits);
    // Until the turn is kept, only the log holds what its diffs need. A failure costs no more than those.
    let listed = edits.iter().filter(|edit| edit.class == Class::Ordinary && edit.after.is_some());
    listed.for_each(|edit| _ = log.write(&log::LogRecord::Set(&edit.path, edit.after)));
    _ = log.flush();
    Summary { edits, counts: counter.into_counts(), log: Some(log), ..Summary::default() }
}

/// A large file that still begins with all of its copy needs that copy no longer: it is unchanged, or has only grown.
fn compare_with_copy(
    resolver: &PathResolver,
    path: &[u8],
    before: &mut FileState,
    after: &mut FileState,
) {
    let (Content::Stamped(stamp), Content::Unknown) = (before.content, after.content) else {
        return;
    };
    if after.size < before.size || (after.size > before.size && after.identity != before.identity) {
        return;
    }
    let open = || {
        let Stored::File(copy) = resolver.shared.store.get(before)? else { return None };
        let (place, _) = resolver.locate(path, FolderAccess::Search).ok()??;
        Some((copy, place.open().ok()?))
    };
    let Some((copy, (file, status))) = open() else { return };
    let is_as_seen =
        || beneath::status(&file, b"").is_ok_and(|now| after.same_version(&FileState::new(&now)));
    if after.size == before.size {
        if same_bytes([&copy, &file], before.size).unwrap_or(false) && is_as_seen() {
            after.content = before.content;
        }
        return;
    }
    let hash = || {
        let (mut hasher, mut left) = (blake3::Hasher::new(), before.size);
        // Reading a file that is mostly holes could take for ever.
        (status.stx_blocks.saturating_mul(512 * 4) >= before.size).then_some(())?;
        while left > 0 {
            let [old, new] = [&copy, &file]
                .map(|it| beneath::read_up_to(it.take(left), BLOCK_BYTES.min(left)).ok());
            let block = old.filter(|old| !old.is_empty() && Some(old) == new.as_ref())?;
            hasher.update(&block);
            left -= block.len() as u64;
        }
        is_as_seen().then(|| hasher.finalize().into())
    };
    if let Some(hash) = hash() {
        resolver.shared.store.note_hash(&stamp, &hash);
        before.content = Content::Hashed(hash);
    }
}

/// The git folder whose `HEAD`, `objects` or `refs` this touch has destroyed. Git never does that to a repository
/// that it keeps.
fn damaged_repository(path: &[u8], touch: &Touch) -> Option<Vec<u8>> {
    let (folder, name) = split(path);
    let before = touch.first.before.filter(|_| path.starts_with(b".git/"))?;
    let is_lost = match name {
        b"HEAD" => touch.now.is_none(),
        b"objects" | b"refs" => touch.now.is_none_or(|now| now.identity != before.identity),
        _ => false,
    };
    let is_inner = prefixes(folder).any(|it| matches!(split(it).1, b"refs" | b"logs"));
    (is_lost && !is_inner).then(|| folder.to_vec())
}

/// Decides which changes in generated folders and in the workdir's `.git` an undo takes back.
fn limit_undo(edits: &mut [TurnEdit], carried: &[bool], damaged: &HashSet<Vec<u8>>) {
    // These stay as they are in a move, whether or not the file was stored. A folder has only the first.
    let key = |side: Option<FileState>| side.map(|it| (it.identity, it.size, it.mtime));
    let sides = |side: fn(&TurnEdit) -> Option<FileState>| -> HashMap<_, _> {
        let counts = edits
            .iter()
            .zip(carried)
            .map(|(edit, carried)| (edit, *carried || edit.class != Class::Generated));
        counts.filter_map(|(edit, counts)| Some((key(side(edit))?, counts))).collect()
    };
    let (left, arrived) = (sides(|edit| edit.before), sides(|edit| edit.after));
    let is_moved =
        |key| left.get(&key).zip(arrived.get(&key)).is_some_and(|(from, to)| *from || *to);
    let is_new_folder = |edit: &&TurnEdit| {
        edit.class != Class::Generated
            && folder(edit.before).is_none()
            && folder(edit.after).is_some()
    };
    let made = edits.iter().filter(is_new_folder).map(|it| (it.path.clone(), it.before.is_some()));
    let was_file: HashMap<_, _> = made.collect();
    // A folder in the place of a file has to go with all that it holds. A new Python package could still be
    // imported if its bytecode kept it from going.
    let is_in_the_way = |path: &[u8]| {
        let is_bytecode = prefixes(path).any(|it| split(it).1 == b"__pycache__");
        prefixes(path).any(|it| was_file.get(it).is_some_and(|was_file| *was_file || is_bytecode))
    };
    for edit in edits {
        edit.undone = match edit.class {
            Class::Ordinary | Class::Ignored => true,
            Class::Generated if key(edit.before).is_some_and(is_moved) => true,
            Class::Generated => {
                let has_to_go = key(edit.after).is_some_and(is_moved) || is_in_the_way(&edit.path);
                edit.before = edit.before.filter(|it| it.is_folder() || !has_to_go);
                has_to_go
            }
            // An object that comes back changes no branch.
            Class::Repository => {
                let is_object = prefixes(&edit.path).any(|it| split(it).1 == b"objects");
                (is_object && edit.after.is_none())
                    || prefixes(&edit.path).any(|it| damaged.contains(it))
            }
        };
    }
}

/// The paths at which earlier files have come to look generated: by a move, or by a new marker above them.
fn newly_generated(edits: &[TurnEdit]) -> BTreeSet<&[u8]> {
    let identity =
        |side: Option<FileState>| side.filter(|it| !it.is_folder()).map(|it| it.identity);
    let is_generated = |edit: &&TurnEdit| edit.class == Class::Generated;
    let left: HashSet<_> =
        edits.iter().filter(|it| !is_generated(it)).filter_map(|it| identity(it.before)).collect();
    let arrived = edits.iter().filter(|it| identity(it.after).is_some_and(|it| left.contains(&it)));
    let new = || edits.iter().filter(|edit| edit.before.is_none() && !is_generated(edit));
    let marked = new().filter(|edit| is_marker(split(&edit.path).1)).map(|it| split(&it.path).0);
    let mut marked: BTreeSet<_> = marked.filter(|folder| !folder.is_empty()).collect();
    let fresh: HashSet<_> = new().filter_map(|edit| marked.take(&edit.path[..])).collect();
    for edit in arrived {
        let folder = split(&edit.path).0;
        marked.extend(prefixes(folder).find(|it| fresh.contains(it)));
        if is_generated(&edit) {
            marked.insert(prefixes(folder).find(|it| has_generated_name(it)).unwrap_or(folder));
        }
    }
    marked
}

/// Gives each original that was not stored the status by which it can be found now.
fn follow_moves(edits: &mut [TurnEdit]) {
    let afters = edits.iter().filter_map(|edit| edit.after);
    let now: HashMap<_, _> = afters
        .filter_map(|it| Some((it.content.stamp()?, (it.identity, it.mtime, it.ctime))))
        .collect();
    for before in edits.iter_mut().filter_map(|edit| edit.before.as_mut()) {
        if let Some(found) = before.content.stamp().and_then(|stamp| now.get(&stamp)) {
            (before.identity, before.mtime, before.ctime) = *found;
        }
    }
}
