//! Finds the session that a command means when it names none: the latest of a folder.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cavvy::Client;
use cavvy::v1::{Session, SessionFilter, SessionKind};
use futures_util::TryStreamExt;

use crate::exit::{ErrorReport, Failure};
use crate::input;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Style};
use crate::view::words;

/// How much of a session's title is shown, in columns.
const TITLE_COLUMNS: usize = 60;

/// How many of the latest sessions are searched for other attempts.
const LISTED_ATTEMPTS: usize = 16;

/// The folder in which the user is, and those around it in which its sessions may have begun.
pub struct Here {
    /// The nearest first, up to the top of the repository.
    folders: Vec<String>,
    /// Whether the first is a path on a server, whose links only the server can follow.
    is_servers: bool,
}

impl Here {
    /// `workdir` is the value of `-C`.
    pub fn new(workdir: Option<&Path>, is_remote: bool) -> Result<Self, Failure> {
        let given: PathBuf = Path::new(&input::workdir(workdir)?).components().collect();
        let is_servers = is_remote && workdir.is_some();
        let real = given.canonicalize().ok();
        let mut folders = Vec::from_iter((is_servers || real.is_none()).then_some(&*given));
        for folder in real.iter().flat_map(|real| real.ancestors()) {
            folders.push(folder);
            if folder.join(".git").exists() {
                break;
            }
        }
        folders.dedup();
        let folders = folders.into_iter().filter_map(|folder| Some(folder.to_str()?.into()));
        Ok(Self { folders: folders.collect(), is_servers })
    }

    /// The matching sessions of the nearest folder that has any, the latest first.
    pub async fn sessions(
        &self,
        client: &Client,
        filter: &SessionFilter,
        limit: Option<usize>,
    ) -> Result<Vec<Session>, Failure> {
        for (place, folder) in self.folders.iter().enumerate() {
            let filter = SessionFilter { workdir: folder.clone(), ..filter.clone() };
            let mut found: Vec<_> = client.sessions_matching(filter, limit).try_collect().await?;
            // A hub that lies must not have this process write to another folder that it uploaded.
            found.retain(|session| {
                workdir(session) == folder
                    || (self.is_servers && place == 0 && session.upload.is_none())
            });
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }

    /// The matching sessions of all these folders that were used after a time, up to `limit` of each.
    pub async fn sessions_since(
        &self,
        client: &Client,
        filter: &SessionFilter,
        since: Option<SystemTime>,
        limit: usize,
    ) -> Result<Vec<Session>, Failure> {
        let mut found = Vec::new();
        for folder in &self.folders {
            let filter = SessionFilter { workdir: folder.clone(), ..filter.clone() };
            let sessions: Vec<_> =
                client.sessions_matching(filter, Some(limit)).try_collect().await?;
            found.extend(sessions.into_iter().filter(|it| words::time(it.updated) > since));
        }
        found.sort_by_key(|it| Reverse(words::time(it.updated)));
        Ok(found)
    }

    /// The caller's latest agent session, which is named on the screen. An empty `harness` means any.
    pub async fn latest(
        &self,
        client: &Client,
        harness: &str,
        screen: &mut Screen,
    ) -> Result<Session, Failure> {
        let filter = SessionFilter { harness: harness.into(), ..own(SessionKind::Agent) };
        let sessions = self.sessions(client, &filter, Some(LISTED_ATTEMPTS)).await?;
        refuse_attempts(&sessions)?;
        let session = sessions.into_iter().next().ok_or_else(|| self.has_none(harness))?;
        self.announce(&session, screen);
        Ok(session)
    }

    /// Says which session a command has taken.
    pub fn announce(&self, session: &Session, screen: &mut Screen) {
        let harness = session.options.as_ref().map_or("", |options| &options.harness);
        let mut line = format!("Session {} ({harness})", session.id);
        if self.folders.first().is_some_and(|folder| folder != workdir(session)) {
            line += &format!(" in {}", workdir(session));
        }
        let title = title(session);
        let colon = if title.is_empty() { "" } else { ": " };
        screen.note(&[(Style::Dim, &(escape::name(&line) + colon + &title))]);
    }

    /// The refusal for a folder with no agent session, or with none of this harness.
    pub fn has_none(&self, harness: &str) -> Failure {
        let kind = if harness.is_empty() { "agent" } else { harness };
        let folder = self.folders.first().map_or("this folder", String::as_str);
        let message = format!(
            "you have no {kind} session in {folder}; start one, or name a session from `cavvy ls`"
        );
        Failure::Refused(ErrorReport { reason: "SESSION_NOT_FOUND".into(), message })
    }
}

/// Refuses to take the first of these if it is the latest only because it ended after other attempts.
pub fn refuse_attempts(sessions: &[Session]) -> Result<(), Failure> {
    let group = |it: &Session| it.options.as_ref().map(|it| it.attempt_group.clone());
    let latest = sessions.first().filter(|it| it.turns <= 1).and_then(group);
    let latest = latest.filter(|group| !group.is_empty());
    let ids = sessions.iter().filter(|it| latest.is_some() && group(it) == latest);
    match &ids.map(|it| escape::name(&it.id)).collect::<Vec<_>>()[..] {
        [] | [_] => Ok(()),
        ids => Err(Failure::invalid(format!(
            "this folder's latest sessions are attempts at one prompt, so name one, such as {}",
            ids.join(" or ")
        ))),
    }
}

/// The filter for the caller's own sessions of one kind.
pub fn own(kind: SessionKind) -> SessionFilter {
    SessionFilter { kinds: vec![kind.into()], own: true, ..SessionFilter::default() }
}

pub fn workdir(session: &Session) -> &str {
    session.options.as_ref().map_or("", |options| &options.workdir)
}

/// The beginning of a session's title, escaped for the screen.
pub fn title(session: &Session) -> String {
    escape::line(session.title.lines().next().unwrap_or_default(), TITLE_COLUMNS)
}
