"""A launcher with settings of its own. Try: python launcher.py --spec app.yaml --set requests.count=5"""

import argparse
import sys
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

import compilespec
from compilespec import CompileSpec, Diagnostic, Document, Settings, SpecError, setting


class Requests(Settings):
    count: int = setting(3, doc="How many batches to run.", ge=1)
    batch_size: int = setting(4, doc="Sequences in each batch.", ge=1)


def group_request_settings(old: Document) -> Document:
    """Version 1 had `requests: 10` and `batch`, whose default was 1."""
    return old.move("requests", "requests.count").default("batch", 1).move("batch", "requests.batch_size")


class App(Settings):
    bc_version = 2
    migrations: ClassVar = {1: group_request_settings}

    model: str = setting(doc="The .pt2 file to serve.")
    requests: Requests = Requests()
    compile: CompileSpec = setting(doc="How to compile the model.")

    def check(self) -> Iterator[Diagnostic]:
        if self.compile.replicas > self.requests.count:
            yield compilespec.warning("idle-replica", "some replicas get no request", "compile.replicas")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    compilespec.add_arguments(parser)
    args = parser.parse_args()
    try:
        app = compilespec.load(args.spec, cls=App, overrides=args.overrides, env_prefix="APP")
        runner = compilespec.launch(app.compile, app.model)
        for number in range(app.requests.count):
            output = runner(np.full((app.requests.batch_size, 8), number % 64, dtype=np.int64))
            print(f"request {number}: {output.shape}")
    except SpecError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
