//! Adds the hidden patterns and the policies of a hub's own configuration to each request.

use std::sync::Arc;

use cavvy_files::patterns::union;
use cavvy_link::order::Work;
use cavvy_link::state::SessionRecord;
use cavvy_link::{Order, Resets};
use cavvy_policy::Origin;
use cavvy_proto::v1;

use super::Hub;
use crate::blocking::blocking;
use crate::config::{self, Loaded};
use crate::request::options::api::policy_files;
use crate::request::{Options, PolicyFile, Reason, Refusal, Restrictions};

impl Hub {
    /// Takes the `[[notify]]` entries from the file, as each request does.
    pub async fn reload(self: &Arc<Self>) {
        let hub = self.clone();
        match blocking(move || hub.config.read_again()).await {
            Ok(config) => {
                self.activity.notifier.configure(&config);
                tracing::warn!(
                    "reloaded [[notify]]; a hub reads its patterns and policies at each request, and the rest only at its start"
                );
            }
            Err(error) => tracing::error!("the old configuration stays: {error:#}"),
        }
    }

    /// `original` is the session that the request goes on with.
    pub(super) async fn restrict(
        self: &Arc<Self>,
        mut order: Order,
        original: Option<&SessionRecord>,
    ) -> Result<Order, Refusal> {
        let origin = original.and_then(|record| record.origin.clone()).unwrap_or_default();
        let hub = self.clone();
        blocking(move || {
            let edited = hub.config.is_outdated().then(|| hub.config.read_again());
            let edited = edited.transpose().map_err(config::refusal)?;
            let config = edited.as_ref().unwrap_or(&hub.config);
            hub.activity.notifier.configure(config);
            order.resets = Some(resets(&config.defaults, &order, origin.resets)?);
            add(config, &mut order);
            check_labels(config, &order, origin.options.unwrap_or_default())?;
            Ok(order)
        })
        .await
    }
}

/// Checks that the session's policies leave the labels of the hub's policies alone. A runner cannot
/// check that, because it gets both as the session's.
fn check_labels(
    config: &Loaded,
    order: &Order,
    earlier: v1::SessionOptions,
) -> Result<(), Refusal> {
    let is_on_files = matches!(
        order.work,
        Some(Work::Undo(_) | Work::Apply(_) | Work::Discard(_) | Work::Rewind(_) | Work::Rebase(_))
    );
    let is_bound = !is_on_files && !config.policy_files.is_empty();
    let Some(options) = order.options.as_ref().filter(|_| is_bound) else { return Ok(()) };
    let is_reset = options.reset.iter().any(|field| field == "policies");
    let (earlier, given) = (policy_files(earlier.policies), policy_files(options.policies.clone()));
    let stays = |file: &&PolicyFile| !is_reset && !given.iter().any(|it| it.is_same_file(file));
    let mut policies = config.policies.clone();
    for file in earlier.iter().filter(stays).chain(&given[config.policy_files.len()..]) {
        let loaded = policies.load(Origin::Session, &file.name, &file.text);
        loaded.map_err(|error| Refusal::new(Reason::InvalidPolicy, error))?;
    }
    Ok(())
}

/// As on a daemon, a reset lasts until the configured restrictions are edited.
fn resets(defaults: &Options, order: &Order, earlier: Option<Resets>) -> Result<Resets, Refusal> {
    // Each of these also has its line in `add`.
    let Restrictions { hide, policies, disable_tools, deny_rules } = defaults.restrictions();
    let json = serde_json::to_vec(&(hide, policies, disable_tools, deny_rules));
    let configured = blake3::hash(&json.map_err(Refusal::storage)?).to_string();
    let mut fields = earlier.filter(|it| it.configured == configured).unwrap_or_default().fields;
    fields.extend(order.options.iter().flat_map(|options| options.reset.clone()));
    fields.sort();
    fields.dedup();
    Ok(Resets { configured, fields })
}

fn add(config: &Loaded, order: &mut Order) {
    let mut defaults = config.defaults.clone();
    for field in order.resets.iter().flat_map(|resets| &resets.fields) {
        // A wrong name is refused with the rest of the request.
        let _ = defaults.reset(field);
    }
    let options = order.options.get_or_insert_default();
    options.hide = union(defaults.hide, &options.hide);
    let is_replaced = |file: &PolicyFile| options.policies.iter().any(|own| own.name == file.name);
    defaults.policies.retain(|file| !is_replaced(file));
    let files = config.policy_files.iter().cloned().chain(defaults.policies);
    options
        .policies
        .splice(..0, files.map(|PolicyFile { name, text }| v1::PolicyFile { name, text }));
    options.deny_rules.extend(defaults.deny_rules);
    if matches!(order.work, Some(Work::Prompt(_) | Work::Compact(_))) {
        options.disable_tools.extend(defaults.disable_tools);
    }
}
