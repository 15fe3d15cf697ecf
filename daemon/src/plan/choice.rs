//! Chooses a new session's harness and model where nothing names them, by the runtimes that are
//! installed and the keys that are there.

use cavvy_proto::UsualProvider;

use super::options::{defaults_for, split_model};
use crate::config::Config;
use crate::gateway::{Provider, ProviderVariables, SERVICES};
use crate::harness::{COMMAND, Harness, ProgramSearch};
use crate::request::{Caller, Options, Refusal};

/// What a choice depends on. Its methods may block.
pub struct Choice<'a> {
    pub config: &'a Config,
    pub caller: &'a Caller,
    pub search: ProgramSearch<'a>,
}

impl Choice<'_> {
    /// The options of a new session before a request's, given what that request names.
    pub fn defaults(&self, harness: Option<&str>, model: Option<&str>) -> Result<Options, Refusal> {
        let config = self.config;
        let named = harness.or(config.defaults.harness.as_deref());
        let model = model.or(config.defaults.model.as_deref());
        let first = named.unwrap_or_else(|| self.harness(model));
        let options = defaults_for(config, first)?;
        if first == COMMAND || model.is_some() || options.model.is_some() {
            return Ok(options);
        }
        let harness = config.harness_registry.get(first)?;
        if let Some(model) = self.preferred(harness).filter(|_| options.user_config != Some(false))
        {
            return Ok(Options { model: Some(model), ..options });
        }
        let own = harness.default_provider();
        let mut providers = [own].into_iter().chain(SERVICES.iter().map(|service| service.name));
        // With no key at all, planning asks for that of the harness's own provider.
        let Some((provider, model)) =
            providers.find_map(|name| Some((name, self.model_of(name, None)?)))
        else {
            return Ok(options);
        };
        let options = if named.is_some() || provider == own {
            options
        } else {
            defaults_for(config, self.harness(Some(&model)))?
        };
        Ok(Options { model: options.model.clone().or(Some(model)), ..options })
    }

    /// The first installed harness that needs no translation for this model, and its maker's first.
    fn harness(&self, model: Option<&str>) -> &str {
        let config = self.config;
        let (provider, name) = model.and_then(|model| model.split_once('/')).unwrap_or_default();
        let found = Provider::find(provider, config.providers(), self.caller.access(provider));
        let found = found.ok().map(|found| found.serving(name));
        let is_native = |harness: &&Harness| match (harness.wire, &found) {
            (Some(wire), Some(found)) => found.wire_for(wire) == wire,
            _ => true,
        };
        let all = || config.harness_registry.iter().map(AsRef::as_ref);
        let mut runtimes: Vec<_> = all().filter(is_native).filter(|it| !it.is_builtin).collect();
        runtimes.sort_by_key(|harness| harness.default_provider() != provider);

        let command =
            |it: &Harness| config.harness(&it.name).and_then(|own| own.command.as_deref());
        let installed = runtimes.iter().find(|it| self.search.runtime(it, command(it)).is_ok());
        // A configured command that is missing has to be reported. It must not fall back on the
        // built-in harness.
        let configured = || runtimes.iter().find(|harness| command(harness).is_some());
        let builtin = || all().find(|harness| harness.is_builtin);
        installed.or_else(configured).copied().or_else(builtin).map_or("", |it| &it.name)
    }

    /// The model that the caller's own settings of a runtime name, if its provider can be called.
    fn preferred(&self, harness: &Harness) -> Option<String> {
        let model = (harness.preferred_model)(self.caller.user_config.as_deref()?)?;
        let (provider, name) = split_model(&model).ok()?;
        let is_configured = self.config.providers().any(|(name, _)| name == provider);
        if is_configured { Some(model) } else { self.model_of(provider, Some(name)) }
    }

    /// A usual provider's model, if the provider has a table or a key: that of its variables, or else
    /// the preferred one, or else its default.
    fn model_of(&self, provider: &str, preferred: Option<&str>) -> Option<String> {
        let (config, brought) = (self.config, self.caller.access(provider));
        let variables = ProviderVariables::of(UsualProvider::named(provider)?, brought);
        let is_configured = config.providers().any(|(name, _)| name == provider);
        if !is_configured && variables.key.is_none() {
            return None;
        }
        let default = SERVICES.iter().find(|service| service.name == provider)?.default_model;
        let chosen = variables.model(preferred).filter(|_| !is_configured);
        Some(format!("{provider}/{}", chosen.or(default)?))
    }
}

/// The model that the variables give for an alias such as `anthropic/opus`, if they give one.
pub fn aliased(model: &str, caller: &Caller) -> Option<String> {
    let (provider, name) = model.split_once('/')?;
    let variables = ProviderVariables::of(UsualProvider::named(provider)?, caller.access(provider));
    Some(format!("{provider}/{}", variables.alias(name)?))
}
