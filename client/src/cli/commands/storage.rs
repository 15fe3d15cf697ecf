//! `cavvy storage`: what the daemon keeps on its disk.

use std::time::SystemTime;

use cavvy::v1::{Eviction, SessionStorage, Storage, StorageSizes};

use super::Context;
use crate::args::StorageCommand;
use crate::exit::Failure;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};
use crate::view::json::{Object, present};
use crate::view::{self, words};

/// How many sessions and evictions are listed without `--json`.
const SHOWN_SESSIONS: usize = 20;
const SHOWN_EVICTIONS: usize = 10;

pub(super) async fn run(
    command: Option<StorageCommand>,
    context: Context<'_>,
) -> Result<(), Failure> {
    let client = context.client().await?;
    let screen = &mut context.terminal.screen;
    match command {
        Some(StorageCommand::Prune) => {
            let freed = client.prune_storage().await?;
            let sentence = format!("Freed {}.", words::bytes(freed.total()));
            view::outcome(with_sizes(Object::of_type("pruned"), Some(freed)), &sentence, screen);
        }
        None if screen.setup.json => object(&client.storage().await?).show(screen),
        None => show(&client.storage().await?, screen),
    }
    Ok(())
}

fn with_sizes(object: Object, sizes: Option<StorageSizes>) -> Object {
    let sizes = sizes.unwrap_or_default();
    let object = object.with("total", sizes.total());
    sizes.kinds().into_iter().fold(object, |object, (kind, bytes)| object.with(kind, bytes))
}

fn object(storage: &Storage) -> Object {
    let session = |it: &SessionStorage| {
        let object = Object::default().with("session", &it.session).with("workdir", &it.workdir);
        with_sizes(object, it.sizes)
    };
    let eviction = |it: &Eviction| {
        Object::default()
            .with("session", &it.session)
            .with("turn", Some(it.turn).filter(|turn| *turn > 0))
            .with("time", words::date(it.time))
            .with("message", &it.message)
    };
    with_sizes(Object::of_type("storage").with("folder", present(&storage.folder)), storage.sizes)
        .with("free", storage.free)
        .with("session_count", storage.session_count)
        .with_list("sessions", storage.sessions.iter().map(session))
        .with_list("evictions", storage.evictions.iter().map(eviction))
}

fn show(storage: &Storage, screen: &mut Screen) {
    let (sizes, is_hub) = (storage.sizes.unwrap_or_default(), storage.folder.is_empty());
    let place = if is_hub { "the hub's JetStream".into() } else { escape::name(&storage.folder) };
    let sessions = words::count(storage.session_count as usize, "session");
    let free =
        storage.free.map(|free| format!("; {} free", words::bytes(free))).unwrap_or_default();
    screen.print(&format!("{} in {place}, with {sessions}{free}", words::bytes(sizes.total())));
    for (kind, bytes) in sizes.kinds().into_iter().filter(|(_, bytes)| *bytes > 0) {
        screen.print(&format!("  {kind:13}  {:>8}", words::bytes(bytes)));
    }
    if !storage.sessions.is_empty() {
        table(&storage.sessions[..storage.sessions.len().min(SHOWN_SESSIONS)], screen);
    }
    if !storage.evictions.is_empty() {
        screen.print("");
    }
    for eviction in storage.evictions.iter().take(SHOWN_EVICTIONS) {
        let ago = words::time(eviction.time).map(|time| words::ago(time, SystemTime::now()));
        screen.print(&format!("{}: {}", ago.unwrap_or_default(), escape::name(&eviction.message)));
    }
    if is_hub {
        screen.note(&[(Style::Dim, "`cavvy storage` on a runner's machine shows what it holds.")]);
    } else if storage.sessions.len() > SHOWN_SESSIONS || storage.evictions.len() > SHOWN_EVICTIONS {
        screen.note(&[(Style::Dim, "`cavvy storage --json` lists more.")]);
    }
}

/// Prints the sessions, with a column for each kind of storage that any of them uses.
fn table(sessions: &[SessionStorage], screen: &mut Screen) {
    let sizes = |session: &SessionStorage| session.sizes.unwrap_or_default();
    let is_used = |at: usize| sessions.iter().any(|session| sizes(session).kinds()[at].1 > 0);
    let line = |session: &str,
                sizes: StorageSizes,
                cell: fn(&str, u64) -> String,
                workdir: &str| {
        let kinds = sizes.kinds().into_iter().enumerate().filter(|(at, _)| is_used(*at));
        let cells = [("total", sizes.total())].into_iter().chain(kinds.map(|(_, kind)| kind));
        let padded = |(kind, bytes): (&str, u64)| {
            format!("  {:>width$}", cell(kind, bytes), width = kind.len().max(8))
        };
        escape::name(&format!("{session:16}{}  {workdir}", cells.map(padded).collect::<String>()))
    };
    let heading =
        line("SESSION", StorageSizes::default(), |kind, _| kind.to_uppercase(), "WORKDIR");
    screen.print("");
    screen.print(&screen.paint(Stream::Out, Style::Dim, &heading));
    for it in sessions {
        screen.print(&line(&it.session, sizes(it), |_, bytes| words::bytes(bytes), &it.workdir));
    }
}
