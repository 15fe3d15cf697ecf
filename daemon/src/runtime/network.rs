//! Starts a sandbox's egress proxy, and forwards its reports to the running turn.

use cavvy_egress::{Attempt, Egress, Error, NetworkRules, Report, Reporter};
use cavvy_proto::v1::Network;
use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::Sandbox;
use tokio::sync::mpsc;

use super::Alert;
use crate::config::Config;
use crate::events::notice;
use crate::request::{Reason, Refusal};

pub async fn start(
    config: &Config,
    sandbox: &Sandbox,
    rules: &NetworkRules,
    alert_sender: mpsc::Sender<Alert>,
) -> Result<Egress, Refusal> {
    let reporter: Reporter = Box::new(move |report| {
        let alert_sender = alert_sender.clone();
        // No one listens once the sandbox is being stopped.
        Box::pin(async move { _ = alert_sender.send(alert(report)).await })
    });
    let upstream = config.network.clone();
    Egress::start(sandbox.control(), rules.clone(), upstream, reporter).await.map_err(|error| {
        match error {
            Error::Host { .. } => Refusal::invalid(error),
            Error::Inside { .. } => Refusal::new(Reason::SandboxUnavailable, error),
        }
    })
}

fn alert(report: Report) -> Alert {
    match report {
        Report::Attempt(Attempt { target, allowed, reason }) => {
            let (host, port) = (target.host.to_string(), target.port.into());
            Alert::Event(Kind::Network(Network { host, port, allowed, reason }))
        }
        Report::Cut(message) => Alert::Event(notice("network_cut", message)),
        Report::Ask(target, allowed) => {
            Alert::AskHost { host: target.host.to_string(), port: target.port, allowed }
        }
    }
}
