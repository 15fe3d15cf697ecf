"""Plain functions as tools."""

from __future__ import annotations

import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Annotated, Any

import pydantic

from cavvy.v1 import supervision_pb2

_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Returns|Raises|Yields)(?::|\n-+)$|:(?:param|returns?|raises)\b)",
    re.M,
)


class Tool:
    """A function that the agent calls and this process runs, outside the sandbox.

    `tools=` takes the bare function too. Its type hints give the schema, and its docstring the
    descriptions. The arguments are validated, but are still the model's: do not trust them.

    `repeatable` exempts it from the repeat guard, as for polling. `timeout` is in seconds, and
    is 600 by default.
    """

    def __init__(
        self,
        function: Callable[..., object],
        *,
        name: str | None = None,
        description: str | None = None,
        repeatable: bool = False,
        timeout: float | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"a tool must be a function, not {function!r}")
        inner: Any = function.func if isinstance(function, functools.partial) else function
        self.function, self.repeatable, self.timeout = function, repeatable, timeout
        self.name: str = name or getattr(inner, "__name__", type(inner).__name__)
        if not re.fullmatch(r"[\w-]{1,48}", self.name, re.A):
            raise ValueError(f"a tool cannot be called {self.name!r}; use Tool(function, name=...)")
        docstring = inspect.getdoc(inner) or ""
        self.description = description or _SECTION.split(docstring)[0].strip()
        self._parameters = self._offered()
        # The fields go by aliases, because pydantic reserves names such as `schema` and `_id`.
        fields: dict[str, Any] = {
            f"field_{place}": _field(parameter, docstring)
            for place, parameter in enumerate(self._parameters)
        }
        try:
            config = pydantic.ConfigDict(extra="forbid")
            self._model = pydantic.create_model(self.name, __config__=config, **fields)
            self.schema: dict[str, Any] = self._model.model_json_schema()
        except pydantic.PydanticUserError as error:
            raise TypeError(f"the tool {self.name} has a type that JSON cannot hold") from error

    def _offered(self) -> list[inspect.Parameter]:
        try:
            parameters = inspect.signature(self.function, eval_str=True).parameters.values()
        except NameError as error:
            raise TypeError(f"cannot read the type hints of {self.name}: {error}") from None
        # What a partial has bound is neither shown to the model nor open to it.
        bound = self.function.keywords if isinstance(self.function, functools.partial) else {}
        return [
            parameter
            for parameter in parameters
            if parameter.name not in bound
            and parameter.kind not in {parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD}
        ]

    def _declaration(self) -> supervision_pb2.Tool:
        return supervision_pb2.Tool(
            name=self.name,
            description=self.description,
            input_schema=json.dumps(self.schema),
            repeatable=self.repeatable,
        )

    def _call(self, arguments: str) -> object:
        values = self._model.model_validate_json(arguments)
        positional, named = [], {}
        for place, parameter in enumerate(self._parameters):
            field = f"field_{place}"
            # pydantic copies a mutable default, and the function may count on having its own.
            is_default = field not in values.model_fields_set and not isinstance(
                parameter.default, pydantic.fields.FieldInfo
            )
            is_own = is_default and parameter.default is not parameter.empty
            value = parameter.default if is_own else getattr(values, field)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[parameter.name] = value
        return self.function(*positional, **named)


def _field(parameter: inspect.Parameter, docstring: str) -> tuple[Any, Any]:
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    details: dict[str, Any] = {"alias": parameter.name}
    if description := _described(parameter.name, docstring):
        details["description"] = description
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[hint, pydantic.Field(**details)], default


def _described(name: str, docstring: str) -> str:
    """What a docstring in the style of Sphinx, NumPy or Google says about a parameter."""
    start = _SECTION.search(docstring)
    for head in [
        rf"():param (?:[^:\n]+ )?{name}:",
        rf"(){name}(?: *:.*)?$",
        rf"( +){name}(?: \(.*?\))?:",
    ]:
        found = start and re.search(rf"^{head}(.*(?:\n\1 +.*)*)", docstring[start.start() :], re.M)
        if found:
            return " ".join(found[2].split())
    return ""
