//! Joins a hub, and stores the runner's key and certificate.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Context;
use cavvy_link::{EnrolRequest, Invitation, Membership};
use prost::Message;

use crate::blocking::blocking;
use crate::config::{HubUrl, Loaded, check_runner_name, is_runner_name};
use crate::lock::lock;
use crate::state::save;
use crate::state::{State, private_folder};
use crate::systemd_credentials;

/// The systemd credential that can take the place of `--join`.
const CREDENTIAL: &str = "join-token";
const MAX_HUBS: usize = 32;

/// What the command line says about joining.
pub struct JoinFlags {
    pub token: Option<String>,
    pub name: Option<String>,
}

/// A runner's key, certificate and list of hubs, with the file that keeps them.
pub struct MembershipStore {
    file: PathBuf,
    membership: Mutex<Membership>,
}

/// Joins if there is a token that has not been used here, and gives the daemon's membership if it
/// has one. A join that fails leaves an earlier membership as it was.
pub async fn join(
    join: JoinFlags,
    config: &Loaded,
    state: &State,
) -> anyhow::Result<Option<MembershipStore>> {
    let file = state.fleet().join("membership");
    let token = join.token.or_else(|| systemd_credentials::read(CREDENTIAL));
    let invitation = token.as_deref().map(Invitation::from_token).transpose()?;
    let membership = match (read(&file), invitation) {
        (Ok(Some(own)), Some(invitation)) if own.is_from(&invitation) => own,
        (_, Some(invitation)) => {
            let name = join.name.or_else(|| config.runner.name.clone());
            enrol(&file, invitation, name, config.runner.hubs.first())
                .await
                .context("cannot join")?
        }
        (own, None) => match own? {
            Some(own) => own,
            None => return Ok(None),
        },
    };
    private_folder(&state.hub_markers())?;
    Ok(Some(MembershipStore { file, membership: membership.into() }))
}

fn read(file: &Path) -> anyhow::Result<Option<Membership>> {
    match std::fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => anyhow::Ok(())
            .and_then(|()| Ok(Some(Membership::read(&bytes?)?)))
            .with_context(|| format!("cannot read {}", file.display())),
    }
}

async fn enrol(
    file: &Path,
    invitation: Invitation,
    name: Option<String>,
    hub: Option<&HubUrl>,
) -> anyhow::Result<Membership> {
    let name_may_vary = name.is_none();
    let name = name.unwrap_or_else(host_name);
    check_runner_name(&name)?;
    // The key is stored first. If the hub's answer is lost, the same key may use the token again.
    let draft = file.with_extension("new");
    let earlier = read(&draft).ok().flatten().filter(|earlier| earlier.is_from(&invitation));
    let mut membership = earlier.map_or_else(|| Membership::new(&invitation, name.clone()), Ok)?;
    file.parent().map(private_folder).transpose()?;
    save(&draft, &membership.encode_to_vec())?;
    let url = hub.map_or(&invitation.url, |hub| &hub.0);
    let request = EnrolRequest { secret: invitation.secret.clone(), name, name_may_vary };
    membership.enrol(url, request).await?;
    save(file, &membership.encode_to_vec())?;
    std::fs::remove_file(draft)?;
    tracing::info!("joined the hub at {url} as {}", membership.name);
    Ok(membership)
}

fn host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    let first = name.to_string_lossy().split('.').next().map(String::from);
    first.filter(|name| name.len() < 56 && is_runner_name(name)).unwrap_or_else(|| "runner".into())
}

impl MembershipStore {
    pub(super) fn current(&self) -> Membership {
        lock(&self.membership).clone()
    }

    pub(super) async fn renew(&self, url: &str) -> Result<(), cavvy_link::Error> {
        let mut renewed = self.current();
        let request = EnrolRequest { name: renewed.name.clone(), ..EnrolRequest::default() };
        renewed.enrol(url, request).await?;
        tracing::info!("renewed the runner's certificate");
        self.change(|own| {
            (own.certificate, own.renew_at) = (renewed.certificate, renewed.renew_at)
        })
        .await;
        Ok(())
    }

    /// Remembers the hubs that are up, before those that were known earlier.
    pub(super) async fn add_hubs(&self, hubs: Vec<String>) {
        let known = self.current().hubs;
        let hubs = hubs.into_iter().filter_map(|url| Some(HubUrl::try_from(url).ok()?.0));
        let new: Vec<_> = hubs.filter(|url| !known.contains(url)).collect();
        if !new.is_empty() {
            self.change(|own| {
                let at = own.hubs.len().min(1);
                own.hubs.splice(at..at, new);
                own.hubs.truncate(MAX_HUBS);
            })
            .await;
        }
    }

    /// All that changes here can be had from the hub again, so a failure to store it is only
    /// logged.
    async fn change(&self, change: impl FnOnce(&mut Membership)) {
        let bytes = {
            let mut own = lock(&self.membership);
            change(&mut own);
            own.encode_to_vec()
        };
        let file = self.file.clone();
        if let Err(error) = blocking(move || save(&file, &bytes)).await {
            tracing::warn!("cannot write {}: {error}", self.file.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_runner_knows_the_hub_that_it_joined_at_and_the_31_newest() {
        let folder = tempfile::tempdir().unwrap();
        let membership =
            MembershipStore { file: folder.path().join("file"), membership: Mutex::default() };
        let url = |number| format!("https://hub{number}.example.com");
        membership.add_hubs((0..32).map(url).collect()).await;
        assert_eq!(membership.current().hubs, Vec::from_iter((0..32).map(url)));
        membership.add_hubs(vec![url(32)]).await;
        let expected = [0, 32].into_iter().chain(1..31).map(url);
        assert_eq!(membership.current().hubs, Vec::from_iter(expected));
    }
}
