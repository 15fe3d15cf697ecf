//! Chooses the variables and keys of this process that each kind of request carries.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;

use cavvy_proto::{
    USUAL_PROVIDERS, is_daemon_path_variable, is_daemon_variable, is_locale_variable,
    is_npm_variable, is_toolchain_variable,
};

use crate::Error;
use crate::v1::{Caller, ProviderAccess, Reason};

/// A copy of the process's variables. One that is empty counts as unset, unless it is named.
pub(crate) struct Environment {
    variables: BTreeMap<String, OsString>,
    /// For a remote daemon: the variables that the session's `env` names, and no others.
    named: BTreeMap<String, OsString>,
}

impl Environment {
    pub(crate) fn of_process() -> Self {
        Self::of(std::env::vars_os())
    }

    pub(crate) fn of(variables: impl Iterator<Item = (OsString, OsString)>) -> Self {
        let variables =
            variables.filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        Self { variables: variables.collect(), named: BTreeMap::new() }
    }

    /// What another machine may get, whatever it asks for: the locale, and what a call names.
    pub(crate) fn for_server(self, names: &[&str]) -> Self {
        let (variables, mut named): (BTreeMap<_, _>, BTreeMap<_, _>) =
            self.variables.into_iter().partition(|(name, _)| is_locale_variable(name));
        named.retain(|name, _| names.contains(&name.as_str()));
        Self { variables, named }
    }

    fn text(&self, name: &str) -> Option<String> {
        let value = self.variables.get(name).filter(|value| !value.is_empty())?;
        Some(value.to_string_lossy().into_owned())
    }

    /// The `Caller` of a request that needs no model: PATH, the toolchain variables and the locale.
    pub(crate) fn caller(&self) -> Caller {
        let env = self.picked(|name| is_toolchain_variable(name) || is_locale_variable(name));
        Caller { path: self.text("PATH").unwrap_or_default(), env, ..Caller::default() }
    }

    /// The same with the key and URL of the model's provider. With no model named the daemon may
    /// choose any provider, so all are sent.
    pub(crate) fn caller_for(&self, model: &str) -> Caller {
        let named = model.split_once('/').map(|(provider, _)| provider);
        let providers = USUAL_PROVIDERS
            .iter()
            .filter(|usual| named.is_none_or(|name| name == usual.name))
            .map(|usual| ProviderAccess {
                provider: usual.name.to_owned(),
                base_url: usual.url_variables().find_map(|it| self.text(it)).unwrap_or_default(),
                api_key: usual.key_variables().find_map(|it| self.text(it)).unwrap_or_default(),
                variables: self.picked(|name| usual.further_variables.contains(&name)),
            })
            .filter(|access| !access.base_url.is_empty() || !access.api_key.is_empty());
        Caller { providers: providers.collect(), ..self.caller() }
    }

    /// Adds this process's value for each entry of a session's `env` that is a bare name.
    pub(crate) fn with_named<'a>(
        &self,
        mut caller: Caller,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Caller {
        let find = |name: &str| self.variables.get(name).or(self.named.get(name));
        let value = |name: &str| Some((name.into(), find(name)?.to_str()?.into()));
        caller.env.extend(names.into_iter().filter_map(value));
        caller
    }

    /// The `Caller` to try again with, if a refusal asks for a key or variables that this has.
    pub(crate) fn caller_after(&self, error: &Error, sent: &Caller) -> Option<Caller> {
        let Error::Refused(refusal) = error else { return None };
        let caller = match refusal.reason {
            Reason::MissingVariable => {
                self.with_named(sent.clone(), refusal.metadata.get("variables")?.split(','))
            }
            Reason::MissingKey => {
                let access = ProviderAccess {
                    provider: refusal.metadata.get("provider")?.clone(),
                    base_url: refusal.metadata.get("base_url")?.clone(),
                    api_key: self.text(refusal.metadata.get("api_key_env")?)?,
                    variables: HashMap::new(),
                };
                let mut caller = sent.clone();
                caller.providers.retain(|other| other.provider != access.provider);
                caller.providers.push(access);
                caller
            }
            _ => return None,
        };
        (caller != *sent).then_some(caller)
    }

    /// The names of the variables that have a value.
    pub(crate) fn names(&self) -> Vec<String> {
        self.picked(|_| true).into_keys().collect()
    }

    pub(crate) fn for_npm(&self) -> HashMap<String, String> {
        self.picked(is_npm_variable)
    }

    fn picked(&self, wanted: impl Fn(&str) -> bool) -> HashMap<String, String> {
        let names = self.variables.keys().filter(|name| wanted(name));
        names.filter_map(|name| Some((name.clone(), self.text(name)?))).collect()
    }

    /// What a daemon starts with. It outlives this process, so it gets no keys.
    pub(crate) fn for_daemon(&self) -> std::io::Result<BTreeMap<&str, OsString>> {
        let mut variables = BTreeMap::new();
        for (name, value) in self.variables.iter().filter(|(_, value)| !value.is_empty()) {
            let name = name.as_str();
            if is_daemon_path_variable(name) {
                variables.insert(name, std::path::absolute(value)?.into());
            } else if is_daemon_variable(name) {
                variables.insert(name, value.clone());
            }
        }
        Ok(variables)
    }
}

/// Refuses what the shell makes of `--secret $NAME@HOST`. The daemon would take that value for a
/// name, and quote it.
pub(crate) fn check_secret_name(name: &str) -> Result<(), Error> {
    let is_value = || std::env::vars_os().any(|(_, value)| value == name);
    if name.is_empty() || std::env::vars_os().any(|(other, _)| other == name) || !is_value() {
        return Ok(());
    }
    let message = "cannot use that --secret: before the `@` is a variable's value; write the \
                   variable's name, with no `$`";
    Err(cavvy_proto::status::refusal(Reason::InvalidRequest, message.into(), HashMap::new()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment() -> Environment {
        let variables = [
            ("PATH", "/bin"),
            ("OPENAI_API_KEY", "openai-key"),
            ("ANTHROPIC_API_KEY", ""),
            ("LITELLM_PROXY_API_BASE", "http://example.com"),
            ("GATEWAY_KEY", "gateway-key"),
            ("CAVVY_STATE_DIR", "state"),
            ("CAVVY_TOKEN", "cavvy_secret"),
            ("XDG_RUNTIME_DIR", "/run/user/7"),
            ("https_proxy", "http://proxy.example.com"),
            ("npm_config_cache", "/cache"),
        ];
        Environment::of(variables.into_iter().map(|(name, value)| (name.into(), value.into())))
    }

    fn access(provider: &str, base_url: &str, api_key: &str) -> ProviderAccess {
        let (provider, base_url, api_key) = (provider.into(), base_url.into(), api_key.into());
        ProviderAccess { provider, base_url, api_key, variables: HashMap::new() }
    }

    #[test]
    fn only_the_models_own_provider_is_sent() {
        let providers = |model| environment().caller_for(model).providers;
        let openai = access("openai", "", "openai-key");
        let litellm = access("litellm_proxy", "http://example.com", "");
        assert_eq!(providers(""), [openai.clone(), litellm.clone()]);
        assert_eq!(providers("openai/gpt"), [openai]);
        assert_eq!(providers("litellm_proxy/openai/gpt"), [litellm]);
        assert_eq!(providers("local/gpt"), []);
    }

    #[test]
    fn only_listed_and_named_variables_are_sent() {
        let pairs = |pairs: &[(&str, &str)]| {
            pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
        };
        let listed = ("npm_config_cache", "/cache");
        let caller = environment().caller();
        assert_eq!(
            caller,
            Caller { path: "/bin".into(), env: pairs(&[listed]), ..Caller::default() }
        );

        let names = ["GATEWAY_KEY", "ANTHROPIC_API_KEY", "UNSET", "OPENAI_API_KEY=own"];
        let named = pairs(&[listed, ("GATEWAY_KEY", "gateway-key"), ("ANTHROPIC_API_KEY", "")]);
        assert_eq!(environment().with_named(caller, names).env, named);
    }

    #[test]
    fn a_missing_key_is_supplied_with_the_url_that_the_daemon_named() {
        let after = |reason, variable| {
            let metadata = [
                ("provider", "local"),
                ("base_url", "http://a.example.com"),
                ("api_key_env", variable),
            ];
            let metadata = metadata.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
            let error = cavvy_proto::status::refusal(reason, String::new(), metadata).into();
            environment().caller_after(&error, &Caller::default()).map(|caller| caller.providers)
        };
        let supplied = vec![access("local", "http://a.example.com", "gateway-key")];
        assert_eq!(after(Reason::MissingKey, "GATEWAY_KEY"), Some(supplied));
        assert_eq!(after(Reason::MissingKey, "UNSET_KEY"), None);
        assert_eq!(after(Reason::QueueFull, "GATEWAY_KEY"), None);
    }

    #[test]
    fn a_server_gets_only_what_the_call_names_whatever_it_asks_for() {
        let environment = environment().for_server(&["OPENAI_API_KEY"]);
        assert_eq!(environment.caller_for(""), Caller::default());
        let after = |reason, variable: &str| {
            let keys = ["provider", "base_url", "api_key_env", "variables"];
            let metadata = keys.map(|key| (key.to_owned(), variable.to_owned())).into();
            let error = cavvy_proto::status::refusal(reason, String::new(), metadata).into();
            environment.caller_after(&error, &Caller::default()).map(|caller| caller.env)
        };
        let named = HashMap::from([("OPENAI_API_KEY".into(), "openai-key".into())]);
        assert_eq!(after(Reason::MissingVariable, "GATEWAY_KEY,PATH,OPENAI_API_KEY"), Some(named));
        assert_eq!(after(Reason::MissingKey, "GATEWAY_KEY"), None);
        assert_eq!(after(Reason::MissingKey, "OPENAI_API_KEY"), None);
    }

    #[test]
    fn a_daemon_inherits_no_keys_and_no_relative_paths() {
        let expected = BTreeMap::from([
            ("CAVVY_STATE_DIR", std::env::current_dir().unwrap().join("state").into()),
            ("PATH", "/bin".into()),
            ("XDG_RUNTIME_DIR", "/run/user/7".into()),
            ("https_proxy", "http://proxy.example.com".into()),
        ]);
        assert_eq!(environment().for_daemon().unwrap(), expected);
    }

    #[test]
    fn npm_gets_its_own_variables_and_the_networks() {
        let mut names: Vec<_> = environment().for_npm().into_keys().collect();
        names.sort();
        assert_eq!(names, ["https_proxy", "npm_config_cache"]);
    }
}
