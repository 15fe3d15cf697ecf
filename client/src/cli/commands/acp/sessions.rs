//! Opens, lists and closes the editor's sessions, and sets their modes.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use cavvy::v1::{
    Follow, ListSessionsRequest, Session, SessionFilter, SessionKind, SessionOptions, SessionState,
};
use cavvy::{AttachOptions, Error, TurnOptions};
use clap::ValueEnum;
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::Agent;
use super::settings::{for_loading, permissions};
use crate::args::Permissions;
use crate::commands::{latest, request, uploads};
use crate::exit::Failure;
use crate::input;
use crate::terminal::{self, Terminal, escape};
use crate::view::acp::{self, Folder, Updates};
use crate::view::{TranscriptMode, words};

/// A session that the editor has made, loaded or resumed.
pub struct OpenSession {
    pub id: String,
    pub folder: Folder,
    /// Whether this connection made it. It is then removed if it is closed without a prompt.
    is_new: bool,
    /// What goes with each prompt. It is locked while a call that opens or closes the session is
    /// on its way, so that such calls keep their order.
    pub settings: Mutex<SessionOptions>,
    /// The mode that the editor shows, and whether the user has chosen one there.
    pub mode: Cell<i32>,
    pub has_chosen: Cell<bool>,
    /// An editor shows no update before it has the session's id, so this waits for a prompt.
    pub warning: Cell<Option<String>>,
    cancellation: RefCell<CancellationToken>,
}

impl OpenSession {
    /// What the next cancel sets off.
    pub fn cancellation(&self) -> CancellationToken {
        self.cancellation.borrow().clone()
    }

    /// Cancels the prompts that have come so far.
    pub fn cancel(&self) {
        self.cancellation.take().cancel();
    }
}

/// Whether the editor is sent a stored session's conversation.
#[derive(PartialEq)]
pub enum History {
    Replayed,
    Skipped,
}

/// The parameters of `session/new`, `session/load` and `session/resume`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Opening {
    #[serde(default)]
    session_id: String,
    cwd: PathBuf,
    mcp_servers: Option<Vec<McpServer>>,
}

#[derive(Deserialize)]
struct McpServer {
    name: String,
}

#[derive(Deserialize)]
pub struct Listing {
    cwd: Option<PathBuf>,
    cursor: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mode {
    mode_id: String,
}

impl Agent {
    pub(super) async fn create(&self, opening: Opening) -> Result<Value, Failure> {
        let workdir = self.workdir(&opening.cwd)?;
        let mut settings = SessionOptions { workdir, ..self.settings.clone() };
        let client = self.client().await?;
        if self.upload {
            let mut terminal = Terminal::new(false);
            let sent = uploads::send_workdir(&mut settings, None, &client, &mut terminal).await;
            terminal.finish().await.ok();
            sent?;
        }
        let session = client.open(None, TurnOptions::new(settings.clone())).await?;
        if self.upload {
            uploads::record_folder(&session.id, &settings.workdir);
        }
        self.keep(&session, opening, settings);
        Ok(json!({"sessionId": session.id, "modes": modes(&session)}))
    }

    pub(super) async fn reopen(
        &self,
        opening: Opening,
        history: History,
    ) -> Result<Value, Failure> {
        let (workdir, client) = (self.workdir(&opening.cwd)?, self.client().await?);
        let stored = client.session(&opening.session_id).await?;
        let (id, own) = (&stored.id, latest::workdir(&stored));
        if *id != opening.session_id {
            return Err(Failure::invalid(format!("give the session's whole id, which is {id}")));
        }
        let real = tokio::fs::canonicalize(&workdir).await.unwrap_or_default();
        if ![Path::new(&workdir), &real].contains(&Path::new(own)) {
            return Err(Failure::invalid(format!(
                "session {id} works in {own}, and not in {workdir}; open that folder, or fork it \
                 with `cavvy chat {id} -C {workdir}`"
            )));
        }
        let settings = for_loading(self.settings.clone(), &stored);
        let options = TurnOptions::new(settings.clone());
        let session = client.open(Some(id.as_str().into()), options).await?;
        let open = self.keep(&session, opening, settings);
        if history == History::Replayed {
            let mut updates = Updates::new(open.folder.clone(), TranscriptMode::Replay);
            let mut events = client.attach(id, AttachOptions::new().follow(Follow::None)).await?;
            while let Some(event) = events.next().await? {
                self.editor.update(id, updates.of(&event)).await;
            }
        }
        if is_busy(&session) {
            let message = format!(
                "a turn of this session is still running, and a prompt waits for it; `cavvy \
                 attach {id}` follows it, and `cavvy cancel {id}` ends it"
            );
            self.editor.update(id, [acp::notice(&message)]).await;
            let mut waiting = client.approvals(Some(id)).await?;
            while let Some(pending) = waiting.try_next().await? {
                let approval = pending.approval.unwrap_or_default().id;
                let message = format!(
                    "that turn waits for an approval; `cavvy approvals {id}` shows it, and `cavvy \
                     approve {approval}` or `cavvy deny {approval}` answers it"
                );
                self.editor.update(id, [acp::notice(&message)]).await;
            }
        }
        Ok(json!({"modes": modes(&session)}))
    }

    fn keep(&self, session: &Session, opening: Opening, sent: SessionOptions) -> Rc<OpenSession> {
        let servers = opening.mcp_servers.into_iter().flatten();
        let names: Vec<_> = servers.map(|server| server.name).collect();
        let warning = (!names.is_empty()).then(|| {
            format!(
                "the agent goes without the editor's MCP servers ({}); declare those that it needs \
                 under `mcp_servers` in the daemon's configuration",
                escape::line(&names.join(", "), 1000)
            )
        });
        warning.iter().for_each(|warning| terminal::complain(warning));
        let workdir = PathBuf::from(latest::workdir(session));
        let shown = if self.settings.workdir.is_empty() { opening.cwd } else { workdir.clone() };
        let is_staged = session.options.as_ref().is_some_and(SessionOptions::staged);
        let mut sessions = self.sessions.borrow_mut();
        // A session may be loaded again while one of its prompts runs.
        let cancellation = sessions.get(&session.id).map(|earlier| earlier.cancellation());
        let open = Rc::new(OpenSession {
            id: session.id.clone(),
            folder: Folder { workdir, shown, is_copy: is_staged || session.upload.is_some() },
            is_new: opening.session_id.is_empty(),
            settings: Mutex::new(request::with_each_prompt(sent, session)),
            mode: Cell::new(permissions(session)),
            has_chosen: Cell::new(false),
            warning: Cell::new(warning),
            cancellation: RefCell::new(cancellation.unwrap_or_default()),
        });
        sessions.insert(session.id.clone(), Rc::clone(&open));
        open
    }

    /// The workdir for the editor's folder.
    fn workdir(&self, cwd: &Path) -> Result<String, Failure> {
        if !self.settings.workdir.is_empty() {
            Ok(self.settings.workdir.clone())
        } else if cwd.is_absolute() {
            input::workdir(Some(cwd))
        } else {
            Err(Failure::invalid("`cwd` has to be an absolute path"))
        }
    }

    /// A page of the user's sessions that have had a prompt.
    pub(super) async fn list(&self, Listing { cwd, cursor }: Listing) -> Result<Value, Failure> {
        let filter = SessionFilter {
            workdir: match &cwd {
                Some(cwd) => self.workdir(cwd)?,
                None => self.settings.workdir.clone(),
            },
            harness: self.settings.harness.clone(),
            ..latest::own(SessionKind::Agent)
        };
        let (page, filter) = (cursor.unwrap_or_default(), Some(filter));
        let request = ListSessionsRequest { page, filter, ..Default::default() };
        let answer = self.client().await?.api().list_sessions(request).await;
        let page = answer.map_err(Error::from)?.into_inner();
        let sessions = page.sessions.iter().filter(|session| session.turns > 0).map(|session| {
            json!({
                "sessionId": session.id,
                "cwd": cwd.as_deref().unwrap_or(latest::workdir(session).as_ref()),
                "title": latest::title(session),
                "updatedAt": words::date(session.updated),
            })
        });
        let next = Some(&page.next_page).filter(|next| !next.is_empty());
        Ok(json!({"sessions": Vec::from_iter(sessions), "nextCursor": next}))
    }

    pub(super) async fn close(&self, session: &OpenSession) -> Result<Value, Failure> {
        session.cancel();
        self.sessions.borrow_mut().remove(&session.id);
        let _order = session.settings.lock().await;
        let client = self.client().await?;
        if client.close(&session.id).await?.turns == 0 && session.is_new {
            client.remove(&session.id, false).await?;
        }
        Ok(json!({}))
    }

    pub(super) async fn set_mode(
        &self,
        session: &OpenSession,
        mode: Mode,
    ) -> Result<Value, Failure> {
        let permissions = Permissions::from_str(&mode.mode_id, false)
            .map_err(|_| Failure::invalid("the modes are read-only, ask, edit and full"))?;
        let settings = session.settings.lock().await;
        let changed = SessionOptions { permissions: permissions as i32, ..settings.clone() };
        let (source, options) = (session.id.as_str().into(), TurnOptions::new(changed));
        let opened = self.client().await?.open(Some(source), options).await?;
        session.mode.set(permissions as i32);
        session.has_chosen.set(true);
        if is_busy(&opened) {
            let message = "the new mode holds from the next prompt on; this turn keeps its own";
            self.editor.update(&session.id, [acp::notice(message)]).await;
        }
        Ok(json!({}))
    }
}

fn is_busy(session: &Session) -> bool {
    matches!(session.state(), SessionState::Running | SessionState::Queued)
}

/// The values of `--permissions`.
fn modes(session: &Session) -> Value {
    let all = Permissions::value_variants().iter().filter_map(ValueEnum::to_possible_value);
    let all = all.map(|mode| {
        let description = mode.get_help().map(ToString::to_string);
        json!({"id": mode.get_name(), "name": mode.get_name(), "description": description})
    });
    let current = words::permissions(permissions(session));
    json!({"currentModeId": current, "availableModes": Vec::from_iter(all)})
}
