"""Shell completion, by pressing Tab in bash."""

import os
import shlex
import shutil
import subprocess
import sys

import click
import pytest
from click.shell_completion import ShellComplete

from compilespec.cli.main import main
from support.faults import ROOT


def offered(line):
    *before, typed = line.split(" ")
    return [(e.type, e.value) for e in ShellComplete(main, {}, "", "").get_completions(before, typed)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run a.yaml --set precision.k", ["precision.keep_io_types=", "precision.keep_fp32="]),
        ("bench a.yaml --vary precision.compute=b", ["precision.compute=bfloat16"]),
        ("show a.yaml --set lazy=", ["lazy=true", "lazy=false"]),
        ("validate --ignore no-ef", ["no-effect"]),
        ("schema --backend o", ["onnxruntime", "openvino"]),
        ("backends i", ["inductor"]),
        ("show --cls compilespec:Precision --set c", ["compute=", "clip="]),
    ],
)
def test_keys_codes_and_backends_are_offered(line, words):
    assert [value for _, value in offered(line)] == words


def test_every_argument_is_a_path_unless_it_is_known_not_to_be():
    others = {
        "--env-prefix",
        "--dask",
        "--profile",
        "--output-names",
        "--set",
        "--vary",
        "--ignore",
        "--backend",
    }
    context = click.Context(main)
    for name in main.list_commands(context):
        for each in main.get_command(context, name).params:
            if each.type is click.STRING and others.isdisjoint(each.opts) and name != "backends":
                assert [item.type for item in each.shell_complete(context, "")] == ["file"], (name, each.name)


@pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="it needs bash and a terminal")
def test_tab_completes_a_line_in_bash(write, tmp_path):
    import pty

    write("", "my spec.yaml")
    start = "from compilespec.cli.main import main; main(prog_name='compilespec')"
    program = write(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", start])} "$@"', "bin/compilespec")
    program.chmod(0o755)
    keys = [
        'eval "$(_COMPILESPEC_COMPLETE=bash_source compilespec)"',
        "compilespec() { printf '%s\\n' \"$@\" > typed; }",
        "compilespec run my\t--set backend_o\t{} --set backend=onn\t--ignore no-ef\t",
        "exit\n",
    ]
    screen, terminal = pty.openpty()
    os.write(screen, "\n".join(keys).encode())
    variables = {
        "PATH": f"{program.parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HOME": str(tmp_path),
    }
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    subprocess.run(
        ["bash", "--norc", "-i"], cwd=tmp_path, env=variables, start_new_session=True, timeout=60, **streams
    )
    os.close(screen)
    os.close(terminal)
    assert (tmp_path / "typed").read_text().splitlines() == [
        *("run", "my spec.yaml", "--set", "backend_options={}"),
        *("--set", "backend=onnxruntime", "--ignore", "no-effect"),
    ]
