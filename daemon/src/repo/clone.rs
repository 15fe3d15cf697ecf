//! Fills an empty workdir from a repository on a server.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cavvy_sandbox::Access;
use futures_util::TryFutureExt;
use tokio::sync::Semaphore;

use super::clone_state::CLONED;
use super::git::{Git, failed};
use super::{TIME_LIMIT, has_room};
use crate::plan::Plan;
use crate::request::{Refusal, RepoUrl, SessionId};
use crate::runtime::{JobSandbox, Launcher, Protections};

/// Further clones wait.
static AT_ONCE: Semaphore = Semaphore::const_new(16);
const DISK_POLL: Duration = Duration::from_millis(100);

/// Nothing writes to the folder once this returns. `stop` ends it early.
pub async fn clone(
    launcher: &Arc<Launcher>,
    session: &SessionId,
    plan: &Plan,
    repo: &RepoUrl,
    stop: impl Future<Output = Refusal>,
) -> Result<(), Refusal> {
    let mut spec = plan.launch.spec.clone();
    spec.workdir.access = Access::Writable;
    let folder = spec.workdir.source.clone();
    let mut stop = std::pin::pin!(async {
        tokio::select! {
            refusal = stop => refusal,
            refusal = until_full(&folder) => refusal,
            () = tokio::time::sleep(TIME_LIMIT) => {
                failed("it took over 9 minutes; keep a checkout on the daemon's machine, and use -C with --staged")
            }
        }
    });
    let cloned = async {
        let _permit = tokio::select! {
            permit = AT_ONCE.acquire() => permit,
            refusal = &mut stop => return Err(refusal),
        };
        let protections = Protections::inspect(launcher, session, &plan.launch).await?;
        let sandbox = JobSandbox::start_online(launcher, plan, spec, Some(&protections)).await?;
        let git = Git::new(sandbox, &["advice.detachedHead=false"]);
        let outcome = tokio::select! {
            outcome = check_out(&git, repo).and_then(|()| note_start(&git)) => outcome,
            refusal = stop => Err(refusal),
        };
        git.sandbox.stop().await.and(outcome)
    };
    cloned.await.map_err(|refusal| {
        let message = format!("cannot clone {}: {refusal}{}", repo.url, login_hint(&refusal, repo));
        Refusal { message, ..refusal }
    })
}

/// How to give a server the login that it has asked for.
pub fn login_hint(refusal: &Refusal, repo: &RepoUrl) -> String {
    if !refusal.message.contains("terminal prompts disabled") {
        return String::new();
    }
    format!("\nthe server wants a login; export a token, and add --secret NAME@{}", repo.target)
}

async fn check_out(git: &Git, RepoUrl { url, revision, .. }: &RepoUrl) -> Result<(), Refusal> {
    let clone = ["clone", "--quiet", "--origin=origin", url.as_str(), "."];
    let Some(revision) = revision else { return git.text(&clone, "").await.map(drop) };
    git.text(&[&clone[..], &["--no-checkout"]].concat(), "").await?;
    let known = [format!("refs/remotes/origin/{revision}"), format!("{revision}^{{commit}}")];
    let mut wanted = revision.as_str();
    if git.resolve(&known[0]).await?.is_none() && git.resolve(&known[1]).await?.is_none() {
        // A clone lacks such references as a pull request's.
        wanted = "refs/remotes/cloned";
        git.text(&["fetch", "--quiet", "origin", &format!("{revision}:{wanted}")], "").await?;
    }
    git.text(&["checkout", "--quiet", wanted, "--"], "").await.map(drop)
}

async fn note_start(git: &Git) -> Result<(), Refusal> {
    let Some(head) = git.resolve("HEAD").await? else { return Ok(()) };
    git.text(&["update-ref", CLONED, &head], "").await.map(drop)
}

async fn until_full(folder: &Path) -> Refusal {
    while has_room(folder, 0) {
        tokio::time::sleep(DISK_POLL).await;
    }
    Refusal::storage(format!("the disk that holds {folder:?} is nearly full; free some space"))
}
