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
    pub fn defaults(&self, request: &Options) -> Result<Options, Refusal> {
        let config = self.config;
        let named = request.harness.as_deref().or(config.defaults.harness.as_deref());
        let model = request.model.as_deref().or(config.defaults.model.as_deref());
        let first = named.unwrap_or_else(|| self.harness(model));
        let options = defaults_for(config, first)?;
        if first == COMMAND || model.is_some() || options.model.is_some() {
            return Ok(options);
        }
        let own = config.harness_registry.get(first)?.default_provider();
        let mut providers = [own].into_iter().chain(SERVICES.iter().map(|service| service.name));
        // With no key at all, planning asks for that of the harness's own provider.
        let usual = providers.find_map(|name| Some((name, self.model_of(name, None)?)));
        let harness = match &usual {
            Some((provider, model)) if named.is_none() && *provider != own => {
                self.harness(Some(model))
            }
            _ => first,
        };
        let options = defaults_for(config, harness)?;
        let preferred = self.preferred(config.harness_registry.get(harness)?);
        let preferred =
            preferred.filter(|_| request.user_config.or(options.user_config) != Some(false));
        let model = options.model.clone().or(preferred).or(usual.map(|(_, model)| model));
        Ok(Options { model, ..options })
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
        // An agent with a descriptor runs only where it is named.
        let is_usual = |it: &&Harness| !it.is_builtin && it.described.is_none();
        let mut runtimes: Vec<_> = all().filter(is_native).filter(is_usual).collect();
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
