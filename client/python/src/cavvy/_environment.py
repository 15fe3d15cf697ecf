"""Chooses the variables and keys of this process that each kind of request carries."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from cavvy import _user_config
from cavvy.errors import HarnessError
from cavvy.v1.sessions_pb2 import Caller, ProviderAccess, SessionOptions
from cavvy.v1.variables import LINES


def _lines(list_name: str) -> list[list[str]]:
    """The members on each line of one of the lists in proto/variables.txt."""
    return [members for first, *members in LINES if first == list_name]


def _is_listed(list_name: str, name: str) -> bool:
    members = (member for line in _lines(list_name) for member in line)
    return any(name.startswith(it[:-1]) if it.endswith("*") else name == it for it in members)


def _set_variables(list_name: str) -> list[str]:
    return [name for name in os.environ if _is_listed(list_name, name) and variable(name)]


def variable(name: str) -> str:
    """A variable's value as valid UTF-8. One that is unset is empty."""
    return os.fsencode(os.environ.get(name, "")).decode(errors="replace")


def _first(names: list[str]) -> str:
    """The value of the first of these variables that is set."""
    return next(filter(None, map(variable, names)), "")


def for_daemon() -> dict[str, str]:
    """What a daemon starts with. It outlives this process, so it gets no keys."""
    variables = {}
    for name, value in os.environ.copy().items():
        if not value or _is_listed("daemon_secret", name):
            continue
        if _is_listed("daemon_path", name):
            variables[name] = os.path.abspath(value)
        elif _is_listed("daemon", name) or _is_listed("network", name.upper()):
            variables[name] = value
    return variables


@dataclass(frozen=True)
class CallerBuilder:
    """Builds a request's `Caller`: the PATH, variables and keys that go with its settings."""

    settings: SessionOptions = field(repr=False)
    # The provider that `api_key` and `api_base` are for.
    provider: str
    api_key: str = field(repr=False)
    api_base: str = field(repr=False)

    def caller(self, *, remote: bool) -> Caller:
        """The caller of a first attempt. Another machine gets the locale and what is named."""
        caller = Caller()
        _add_variables(caller, _named(self.settings))
        _add_variables(caller, _set_variables("locale"))
        if self.settings.user_config:
            caller.user_config.CopyFrom(_user_config.collect())
        accesses: dict[str, ProviderAccess] = {}
        if not remote:
            caller.path = variable("PATH")
            _add_variables(caller, _set_variables("toolchain"))
            # With no model the daemon may choose any provider, and a sub-agent may use another.
            only = "" if self.settings.agents else self.settings.model.partition("/")[0]
            for name, keys, urls, *further in _lines("provider"):
                if only in {"", name}:
                    accesses[name] = self._usual_access(name, keys.split(","), urls, further)
        own = accesses.setdefault(self.provider, ProviderAccess(provider=self.provider))
        own.api_key, own.base_url = self.api_key or own.api_key, self.api_base or own.base_url
        caller.providers.extend(it for it in accesses.values() if it.api_key or it.base_url)
        return caller

    def _usual_access(
        self, name: str, keys: list[str], urls: str, further: list[str]
    ) -> ProviderAccess:
        """What this process's variables say of a provider."""
        if name == self.provider and self.api_base:
            # Headers and tokens are for the URL that they came with.
            keys, further = [it for it in keys if it not in further], []
        elif name == self.provider and self.api_key:
            further = [it for it in further if it not in keys]
        return ProviderAccess(
            provider=name,
            api_key=_first(keys),
            base_url=_first(urls.split(",")),
            variables={it: variable(it) for it in further if variable(it)},
        )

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
    yield from (entry.partition("@")[0].strip() for entry in settings.secrets)
    for agent in settings.agents:
        yield from _named(agent.options)


def _add_variables(caller: Caller, names: Iterable[str]) -> None:
    caller.env.update({name: variable(name) for name in names if name in os.environ})
