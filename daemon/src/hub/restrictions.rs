//! Adds the hidden patterns and the policies of a hub's own configuration to each request.

use std::sync::Arc;

use cavvy_files::patterns::union;
use cavvy_link::Order;
use cavvy_link::order::Work;
use cavvy_link::state::SessionRecord;
use cavvy_proto::v1;

use super::Hub;
use crate::blocking::blocking;
use crate::config::{self, Loaded};
use crate::options::PolicyFile;
use crate::refusal::Refusal;

impl Hub {
    /// `original` is the session that the request goes on with.
    pub(super) async fn restrict(
        self: &Arc<Self>,
        mut order: Order,
        original: Option<&SessionRecord>,
    ) -> Result<Order, Refusal> {
        let earlier = original.and_then(|record| record.origin.as_ref()?.options.as_ref());
        let reset = earlier.into_iter().chain(&order.options).flat_map(|it| &it.reset);
        let (hub, reset): (_, Vec<_>) = (self.clone(), reset.cloned().collect());
        blocking(move || {
            let edited = hub.config.is_outdated().then(|| hub.config.read_again());
            let edited = edited.transpose().map_err(config::refusal)?;
            add(edited.as_ref().unwrap_or(&hub.config), &mut order, &reset);
            Ok(order)
        })
        .await
    }
}

fn add(config: &Loaded, order: &mut Order, reset: &[String]) {
    let mut defaults = config.defaults.clone();
    for field in reset {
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
    if matches!(order.work, Some(Work::Prompt(_))) {
        options.disable_tools.extend(defaults.disable_tools);
    }
}
