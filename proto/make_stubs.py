"""Writes the Python stubs of generate.proto under the given folder (by default, this one)."""

import sys
from pathlib import Path

from grpc_tools import protoc

HERE = Path(__file__).parent


def make_stubs(out: Path) -> None:
    plugins = Path(sys.executable).parent
    status = protoc.main(
        [
            "protoc",
            f"-Itext_generation_proto={HERE}",  # so that the stubs import each other as a package
            f"--plugin=protoc-gen-mypy={plugins / 'protoc-gen-mypy'}",
            f"--plugin=protoc-gen-mypy_grpc={plugins / 'protoc-gen-mypy_grpc'}",
            *(f"--{kind}_out={out}" for kind in ("python", "grpc_python")),
            *(f"--{kind}_out=quiet:{out}" for kind in ("mypy", "mypy_grpc")),
            "text_generation_proto/generate.proto",
        ]
    )
    if status:
        sys.exit(status)


if __name__ == "__main__":
    make_stubs(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE)
