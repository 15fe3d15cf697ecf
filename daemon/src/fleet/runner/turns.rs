//! Makes the hub's sessions, and begins each of their turns once.

use std::path::PathBuf;

use cavvy_link::{Assignment, Bundle, Order, Origin, SaveRequest, Saved, SessionRef};
use cavvy_proto::v1;
use cavvy_snapshot::Name;
use futures_util::TryStreamExt;
use tokio::io::AsyncRead;
use tokio::sync::OwnedMutexGuard;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::StreamReader;
use tonic::Status;

use super::Runner;
use crate::blocking::blocking;
use crate::harness::command::CallerStreams;
use crate::plan::workdir;
use crate::request::backend::Backend;
use crate::request::submission::{Source, Submission};
use crate::request::{Account, Caller, CallerId, HubTurn, Reason, Refusal, SessionId, not_found};
use crate::session::request::{HubIdentity, Request, Sender};

const NAMED_FILES: usize = 20;

impl Runner {
    pub(super) async fn begin(&self, assignment: Assignment) -> Result<v1::Session, Status> {
        let Assignment { session_ref, order, origin } = assignment;
        let (session_ref, order) = (session_ref.unwrap_or_default(), order.unwrap_or_default());
        let _one_at_a_time = self.lock_session(&session_ref.local).await;
        match self.turns(&session_ref.local).await? {
            Some(turns) if (1..=turns).contains(&session_ref.turn) => {}
            // Nothing may be unpacked or skipped for a turn that would then be refused.
            _ if order.work.is_some() && self.sessions.shutdown().drain.check().is_err() => {
                return Err(Refusal::new(Reason::Draining, "it is draining").into());
            }
            Some(_) => {
                self.continue_session(&session_ref, order, origin.and_then(|origin| origin.options))
                    .await?
            }
            None => {
                let origin = origin.ok_or_else(|| not_found(&session_ref.session))?;
                self.hub_sessions.add(&session_ref).await?;
                if let Err(status) = self.create(&session_ref, order, origin).await {
                    self.remove_partial(&session_ref.local).await;
                    return Err(status);
                }
            }
        }
        self.hub_sessions.began(session_ref.clone());
        // The turn has begun, so nothing may look like a refusal now.
        Ok(self.sessions.get_session(session_ref.local).await.unwrap_or_default())
    }

    /// Takes the session's lock. That waits for a Begin that is under way, which may be from a link
    /// that has broken since.
    pub(super) async fn lock_session(&self, local: &str) -> OwnedMutexGuard<()> {
        self.sessions.key_lock(&format!("\0{local}")).lock_owned().await
    }

    /// How many turns the session has, if it exists.
    async fn turns(&self, local: &str) -> Result<Option<u32>, Refusal> {
        match self.sessions.record(local).await {
            Ok(record) => self.hub_sessions.check(local).await.map(|()| Some(record.turns)),
            Err(refusal) if refusal.reason == Reason::SessionNotFound => Ok(None),
            Err(refusal) => Err(refusal),
        }
    }

    async fn continue_session(
        &self,
        session_ref: &SessionRef,
        order: Order,
        earlier: Option<v1::SessionOptions>,
    ) -> Result<(), Refusal> {
        let source = || Source::Exactly(session_ref.local.clone());
        if earlier.is_some() {
            self.submit(session_ref, source(), settings_order(earlier, &order), None).await?;
        }
        let handle = self.sessions.handle(&session_ref.local).await?;
        handle.skip_to(session_ref.turn.saturating_sub(1)).await?;
        self.submit(session_ref, source(), order, None).await
    }

    async fn create(
        &self,
        session_ref: &SessionRef,
        order: Order,
        origin: Origin,
    ) -> Result<(), Status> {
        let bundle = origin.bundle.clone().unwrap_or_default();
        let (workdir, identity) = self.prepare_workdir(&session_ref.local, &origin).await?;
        if origin.bundle.is_some() {
            cavvy_snapshot::unpack(&*self.chunks, name(&bundle.tree)?, workdir.as_ref()).await?;
        }
        if !bundle.export.is_empty() {
            let file = cavvy_snapshot::read_blob(self.chunks.clone(), name(&bundle.export)?);
            self.sessions.import(workdir, identity.creator.clone(), Some(identity), file).await?;
            return Ok(self.continue_session(session_ref, order, origin.options).await?);
        }
        let (source, place) = (self.source(&origin).await?, Some((workdir, identity)));
        if origin.options.is_none() && session_ref.turn <= 1 {
            return Ok(self.submit(session_ref, source, order, place).await?);
        }
        self.submit(session_ref, source, settings_order(origin.options, &order), place).await?;
        Ok(self.continue_session(session_ref, order, None).await?)
    }

    async fn source(&self, origin: &Origin) -> Result<Source, Refusal> {
        if origin.fork_of.is_empty() {
            return Ok(Source::New);
        }
        self.hub_sessions.check(&origin.fork_of).await?;
        Ok(Source::Session(origin.fork_of.clone()))
    }

    /// A new session's workdir: an empty folder for an upload, and an empty path for a clone.
    async fn prepare_workdir(
        &self,
        local: &str,
        origin: &Origin,
    ) -> Result<(String, HubIdentity), Refusal> {
        let creator = CallerId::at_hub(&origin.creator);
        let id = SessionId::parse(local)?;
        let identity = |first_path| HubIdentity { id, creator, first_path };
        if origin.workdir.is_empty() {
            return Ok((String::new(), identity(None)));
        } else if origin.bundle.is_none() {
            return Ok((self.resolve(origin.workdir.clone()).await?, identity(None)));
        }
        let folder = self.upload(local)?;
        let workdir = folder.to_string_lossy().into_owned();
        let create =
            move || crate::dir_tree::remove(&folder).and_then(|()| std::fs::create_dir(folder));
        blocking(create)
            .await
            .map_err(|error| Refusal::storage(format!("cannot create {workdir}: {error}")))?;
        Ok((workdir, identity(Some(origin.workdir.clone()))))
    }

    fn upload(&self, local: &str) -> Result<PathBuf, Refusal> {
        self.sessions.config().host.upload(local).ok_or_else(|| not_found(local))
    }

    /// The canonical form of a path that the hub may name.
    pub(super) async fn resolve(&self, path: String) -> Result<String, Refusal> {
        let (sessions, given) = (&self.sessions, path.clone());
        sessions.refresh().await?;
        let config = sessions.config();
        blocking(move || config.host.check_named_workdir(&given)).await?;
        workdir::find(path, sessions.config()).await.map(String::from)
    }

    /// Removes all that there is of a session that could not be made.
    async fn remove_partial(&self, local: &str) {
        let _ = self.sessions.remove(local, true).await;
        let _ = self.hub_sessions.remove(local).await;
        if let Ok(folder) = self.upload(local) {
            let _ = blocking(move || crate::dir_tree::remove(&folder)).await;
        }
    }

    async fn submit(
        &self,
        session_ref: &SessionRef,
        source: Source,
        order: Order,
        place: Option<(String, HubIdentity)>,
    ) -> Result<(), Refusal> {
        let (request, terminal) =
            self.request(session_ref, source, order, place, Sender::Hub).await?;
        self.sessions.submit(request).await?;
        if let Some(terminal) = terminal {
            self.terminals.insert(session_ref, terminal);
        }
        Ok(())
    }

    async fn request(
        &self,
        session_ref: &SessionRef,
        source: Source,
        Order { work, images, options, keep, env, caller, user_config, budgeted, .. }: Order,
        place: Option<(String, HubIdentity)>,
        sender: fn(Option<HubIdentity>) -> Sender,
    ) -> Result<(Request, Option<CallerStreams>), Refusal> {
        // The hub decides which of its callers may use which of its sessions.
        let account = Account { id: CallerId::at_hub(&caller), sees_all: true, inherits: false };
        let env = env.into_iter().collect();
        let user_config = user_config.map(Into::into);
        let hub = Some(HubTurn { session: session_ref.session.clone(), budgeted });
        let caller = Caller { account, env, user_config, hub, remote: true, ..Caller::default() };
        let submission =
            Submission { images, options, keep, ..Submission::new(caller, source, work) };
        let (workdir, identity) = place.unzip();
        let (request, terminal) = Request::new(submission, sender(identity))?;
        let request = Request { workdir: workdir.and_then(crate::text::non_empty), ..request };
        if let Source::Exactly(local) = &request.source {
            // The configuration may no longer allow the workdir in which the session was placed.
            let workdir = self.sessions.record(local).await?.workdir;
            if self.upload(local)?.as_os_str() != &workdir[..] {
                self.resolve(workdir.into()).await?;
            }
        }
        Ok((request, terminal))
    }

    pub(super) async fn check(&self, assignment: Assignment) -> Result<(), Refusal> {
        let (session_ref, order) =
            (assignment.session_ref.unwrap_or_default(), assignment.order.unwrap_or_default());
        let dry_run = async |source, order, place| {
            let request =
                self.request(&session_ref, source, order, place, Sender::HubDryRun).await?.0;
            self.sessions.submit(request).await.map(drop)
        };
        let Some(origin) = assignment.origin else {
            self.hub_sessions.check(&session_ref.local).await?;
            return dry_run(Source::Exactly(session_ref.local.clone()), order, None).await;
        };
        let order = if origin.options.is_some() {
            settings_order(origin.options.clone(), &order)
        } else {
            order
        };
        let (source, local) = (self.source(&origin).await?, crate::random::id());
        let place = self.prepare_workdir(&local, &origin).await?;
        let outcome = dry_run(source, order, Some(place)).await;
        self.remove_partial(&local).await;
        outcome
    }

    pub(super) async fn import(
        &self,
        assignment: Assignment,
        file: impl AsyncRead + Send + Unpin + 'static,
    ) -> Result<v1::Session, Refusal> {
        let session_ref = assignment.session_ref.unwrap_or_default();
        if self.turns(&session_ref.local).await?.is_some() {
            return Err(Refusal::invalid("a session has that id already"));
        }
        let origin = assignment.origin.unwrap_or_default();
        let workdir = self.resolve(origin.workdir).await?;
        self.hub_sessions.add(&session_ref).await?;
        let (id, creator) =
            (SessionId::parse(&session_ref.local)?, CallerId::at_hub(&origin.creator));
        let identity = HubIdentity { id, creator: creator.clone(), first_path: None };
        self.sessions.import(workdir, creator, Some(identity), file).await
    }

    pub(super) async fn save(&self, request: SaveRequest) -> Result<Saved, Status> {
        let SaveRequest { local, earlier, base } = request;
        let _one_at_a_time = self.lock_session(&format!("{local} save")).await;
        let options = cavvy_snapshot::Options {
            origin: cavvy_snapshot::FolderOwner::Agent,
            earlier: Some(name(&earlier)?),
            base: Some(name(&base)?),
            hide: self.sessions.record(&local).await?.options.hide,
            ..cavvy_snapshot::Options::default()
        };
        let packed =
            cavvy_snapshot::pack(&self.upload(&local)?, &options, &*self.chunks, &mut |_| {})
                .await?;
        let pieces = ReceiverStream::new(self.sessions.export(&local).await?);
        let file =
            StreamReader::new(pieces.map_ok(bytes::Bytes::from).map_err(std::io::Error::other));
        let export = cavvy_snapshot::put_blob(&*self.chunks, file).await?.to_string();
        let skipped =
            packed.skipped.iter().take(NAMED_FILES).map(|path| path.to_string_lossy().into());
        let left_out = packed.left_out.iter().map(|path| path.to_string_lossy().into());
        let left_out = left_out.chain(skipped.clone()).collect();
        Ok(Saved {
            bundle: Some(Bundle { tree: packed.tree.to_string(), export, left_out }),
            skipped: skipped.collect(),
        })
    }
}

/// An order that only gives a session these settings.
fn settings_order(options: Option<v1::SessionOptions>, order: &Order) -> Order {
    Order { options, env: order.env.clone(), caller: order.caller.clone(), ..Order::default() }
}

fn name(text: &str) -> Result<Name, Refusal> {
    text.parse().map_err(|_| Refusal::invalid("a tree is named by 64 hexadecimal digits"))
}
