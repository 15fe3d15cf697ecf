"""Generates `cavvy.v1` from the .proto files and their lists while the package is built."""

import re
import shutil
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

README = "docs/reference/python.md"
LISTS = ["variables", "user_config"]
LICENSES = ["LICENSE-APACHE", "LICENSE-MIT"]


def shared(root, path):
    """A file of the repository. A source archive has its own copy."""
    root = Path(root)
    return (root if (root / "PKG-INFO").exists() else root.parent.parent) / path


class Readme(MetadataHookInterface):
    def update(self, metadata):
        text = shared(self.root, README).read_text(encoding="utf-8")
        metadata["readme"] = {"content-type": "text/markdown", "text": text}


class Generate(BuildHookInterface):
    def initialize(self, version, build_data):
        if self.target_name == "sdist":
            for path in [
                "proto/cavvy",
                *(f"proto/{name}.txt" for name in LISTS),
                README,
                *LICENSES,
            ]:
                build_data["force_include"][str(shared(self.root, path))] = path
            return
        protos, source = shared(self.root, "proto"), Path(self.root, "src")
        package = source / "cavvy/v1"
        shutil.rmtree(package, ignore_errors=True)
        arguments = [f"-I{protos}", f"-I{files('grpc_tools') / '_proto'}"]
        arguments += [f"--{kind}_out={source}" for kind in ["python", "pyi", "grpc_python"]]
        arguments += sorted(map(str, protos.glob("cavvy/v1/*.proto")))
        if protoc.main(["protoc", *arguments]) != 0:
            raise RuntimeError(f"cannot compile the .proto files in {protos}")
        (package / "__init__.py").write_text('"""The generated gRPC API."""\n')
        for name in LISTS:
            lines = (protos / f"{name}.txt").read_text(encoding="utf-8").splitlines()
            words = [line.split() for line in lines if line.strip() and not line.startswith("#")]
            (package / f"{name}.py").write_text(f"LINES: list[list[str]] = {words!r}\n")
        for library, module, pattern in [
            ("protobuf", "cavvy_pb2.py", r"Protobuf Python Version: (\S+)"),
            ("grpcio", "cavvy_pb2_grpc.py", r"GRPC_GENERATED_VERSION = '(.+)'"),
        ]:
            floor = re.search(pattern, (package / module).read_text(encoding="utf-8"))[1]
            build_data["dependencies"].append(f"{library}>={floor}")
        for name in LICENSES:
            build_data["extra_metadata"][str(shared(self.root, name))] = name
