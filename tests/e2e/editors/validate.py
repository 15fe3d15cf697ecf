"""Checks an agent's messages against the schema. Each line of input is [METHOD, MESSAGE]."""

import json
import sys
from pathlib import Path

from jsonschema import Draft202012Validator


def main() -> None:
    types = json.loads(Path(sys.argv[1]).read_text())["$defs"]
    names = {
        (body["x-method"], name.endswith("Response")): name
        for name, body in types.items()
        if "x-method" in body
    }
    for method, message in map(json.loads, sys.stdin):
        [part] = message.keys() & {"params", "result", "error"}
        assert message["jsonrpc"] == "2.0", message
        name = "Error" if part == "error" else names[method, part == "result"]
        Draft202012Validator({"$defs": types, "$ref": f"#/$defs/{name}"}).validate(message[part])


main()
