"""Which of the process's variables go to the daemon, and with what."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from cavvy.errors import HarnessError
from cavvy.v1.sessions_pb2 import Caller, ProviderAccess, SessionOptions

TOOLCHAIN_VARIABLES = """
    HOME XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME
    CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN
    NODENV_ROOT NODENV_VERSION NVM_DIR PNPM_HOME VOLTA_HOME YARN_CACHE_FOLDER npm_config_cache
    PIP_CACHE_DIR PYENV_ROOT PYENV_VERSION PYTHONUSERBASE UV_CACHE_DIR UV_PYTHON_INSTALL_DIR
    VIRTUAL_ENV CONDA_DEFAULT_ENV CONDA_EXE CONDA_PREFIX MAMBA_ROOT_PREFIX
    GOCACHE GOENV_ROOT GOENV_VERSION GOMODCACHE GOPATH GOROOT GOTOOLCHAIN
    GRADLE_USER_HOME JAVA_HOME MAVEN_USER_HOME SDKMAN_DIR DOTNET_ROOT RBENV_ROOT RBENV_VERSION
    ASDF_DATA_DIR ASDF_DIR HOMEBREW_CELLAR HOMEBREW_PREFIX MISE_DATA_DIR
    AWS_CA_BUNDLE CARGO_HTTP_CAINFO CURL_CA_BUNDLE GIT_SSL_CAINFO NIX_SSL_CERT_FILE
    NODE_EXTRA_CA_CERTS PIP_CERT REQUESTS_CA_BUNDLE SSL_CERT_DIR SSL_CERT_FILE
"""
NETWORK_VARIABLES = """
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS
"""
# Each provider that needs no configuration, with the variables of its key and its URL.
USUAL_PROVIDERS = {
    "openai": ("OPENAI_API_KEY", "OPENAI_BASE_URL"),
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"),
    "litellm_proxy": ("LITELLM_PROXY_API_KEY", "LITELLM_PROXY_API_BASE"),
}
_LOCALE_VARIABLES = {"LANG", "LANGUAGE", "TZ", "TERM"}


def variable(name: str) -> str:
    """A variable's value as valid UTF-8. One that is unset is empty."""
    return os.fsencode(os.environ.get(name, "")).decode(errors="replace")


def for_daemon() -> dict[str, str]:
    """What a daemon starts with. It outlives this process, so it gets no keys."""
    variables = {}
    for name, value in os.environ.copy().items():
        if not value or name == "CAVVY_TOKEN":
            continue
        if name in {"CAVVY_STATE_DIR", "CAVVY_CONFIG"}:
            variables[name] = os.path.abspath(value)
        elif (
            name in {"HOME", "PATH", "USER", "LOGNAME", "LANG", "TZ"}
            or name.startswith(("XDG_", "CAVVY_"))
            or name.upper() in NETWORK_VARIABLES.split()
        ):
            variables[name] = value
    return variables


@dataclass(frozen=True)
class Keys:
    """What a call brings to the daemon beside its settings."""

    settings: SessionOptions = field(repr=False)
    # The provider that `api_key` and `api_base` are for.
    provider: str
    api_key: str = field(repr=False)
    api_base: str = field(repr=False)

    def caller(self, *, remote: bool) -> Caller:
        """The caller of a first attempt. Another machine gets the locale and what is named."""
        caller = Caller()
        _add_variables(caller, _named(self.settings))
        locale = [name for name in os.environ if name.startswith("LC_")]
        _add_variables(caller, filter(variable, [*_LOCALE_VARIABLES, *locale]))
        accesses = {}
        if not remote:
            caller.path = variable("PATH")
            _add_variables(caller, filter(variable, TOOLCHAIN_VARIABLES.split()))
            # With no model the daemon may choose any provider, and a sub-agent may use another.
            only = "" if self.settings.agents else self.settings.model.partition("/")[0]
            for name, (key, url) in USUAL_PROVIDERS.items():
                if only in {"", name}:
                    accesses[name] = variable(key), variable(url)
        key, url = accesses.get(self.provider, ("", ""))
        accesses[self.provider] = self.api_key or key, self.api_base or url
        for name, (key, url) in accesses.items():
            if key or url:
                caller.providers.add(provider=name, api_key=key, base_url=url)
        return caller

    def after(self, error: HarnessError, sent: Caller, *, remote: bool) -> Caller | None:
        """The caller with the key or the variables that a refusal asks for, if that adds any."""
        caller = Caller()
        caller.CopyFrom(sent)
        asked = error.metadata
        if error.reason == "MISSING_VARIABLE" and not remote:
            _add_variables(caller, asked.get("variables", "").split(","))
        elif error.reason == "MISSING_KEY" and {"provider", "base_url", "api_key_env"} <= {*asked}:
            provider = asked["provider"]
            if provider == self.provider and self.api_base:
                # The daemon would use another URL than the one that this call chose.
                return None
            key = self.api_key if provider == self.provider else ""
            key = key or ("" if remote else variable(asked["api_key_env"]))
            if key:
                others = [access for access in sent.providers if access.provider != provider]
                access = ProviderAccess(provider=provider, base_url=asked["base_url"], api_key=key)
                del caller.providers[:]
                caller.providers.extend([*others, access])
        return None if caller == sent else caller


def _named(settings: SessionOptions) -> Iterator[str]:
    yield from (entry for entry in settings.env if "=" not in entry)
    for agent in settings.agents:
        yield from _named(agent.options)


def _add_variables(caller: Caller, names: Iterable[str]) -> None:
    caller.env.update({name: variable(name) for name in names if name in os.environ})
