"""Picks the subcommand, prints its report, and turns errors into exit codes."""

from __future__ import annotations

import dataclasses
import gc
import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tftrt_py
from tftrt_py.cli.commands import COMMANDS
from tftrt_py.cli.flags import Command, two_columns
from tftrt_py.cli.process import interruptible
from tftrt_py.errors import InvalidOption, TftrtError
from tftrt_py.options import Options, suggest

CHECK_FAILED, USER_ERROR = 1, 2
_HELP = {"-h", "--help", "-help", "--helpfull", "--helpshort"}
_READ = ("input", "original", "converted", "rewriter_config")


def main(argv: Sequence[str] | None = None) -> int:
    with interruptible() as signals:
        try:
            return _dispatch(sys.argv[1:] if argv is None else list(argv))
        except BaseException as error:
            # An interrupt can come out of a library as any other exception.
            if signals or isinstance(error, KeyboardInterrupt):
                print("tftrt: interrupted", file=sys.stderr)
                return 128 + (signals[0] if signals else signal.SIGINT)
            if isinstance(error, BrokenPipeError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                return 128 + signal.SIGPIPE
            if not isinstance(error, TftrtError | OSError):
                raise
            print(f"tftrt: {error}", file=sys.stderr)
            return USER_ERROR
        finally:
            if argv is None:
                gc.freeze()  # The process ends next. Collecting TensorFlow's objects would only delay it.


def _overview() -> str:
    rows = two_columns({name: command.summary for name, command in COMMANDS.items()})
    return "\n".join(["usage: tftrt COMMAND [flags]", "", *rows, "", "For its flags: tftrt COMMAND --help"])


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    name, *rest = words or ["--help"]
    if name in _HELP:
        print(_overview())
    elif name == "--version":
        print(f"tftrt {tftrt_py.__version__}")
    elif name not in COMMANDS:
        raise InvalidOption(f"There is no command {name!r}.{suggest(name, COMMANDS)} See: tftrt --help")
    elif _HELP.intersection(rest):
        print(COMMANDS[name].help())
    else:
        return _run(COMMANDS[name], COMMANDS[name].parse(rest))
    return 0


def _run(command: Command, given: dict[str, Any]) -> int:
    _check_before_work(given)
    report_path, as_json = given.pop("report", None), given.pop("json", False)
    report = command.run(**given)
    document = json.dumps(report.to_dict(), indent=1)
    if report_path:
        Path(report_path).write_text(document + "\n", "utf-8")
    print(document if as_json else report, flush=True)
    if failure := getattr(report, "failure", None):
        print(f"tftrt: {failure}", file=sys.stderr)
        return CHECK_FAILED
    return 0


def _check_before_work(given: dict[str, Any]) -> None:
    """Finds the mistakes that need no TensorFlow, before it takes seconds to load."""
    Options.of(**{option.name: given.get(option.name) for option in dataclasses.fields(Options)})
    for flag in ("report", "html"):
        if flag in given:
            given[flag] = os.path.expanduser(given[flag])
            _check_writable(flag, given)


def _check_writable(flag: str, given: Mapping[str, Any]) -> None:
    path = Path(given[flag])
    others = [given[name] for name in (*_READ, "output", "report", "html") if name in given and name != flag]
    for other in (*others, *given.get("samples", ())):
        if path.resolve().is_relative_to(Path(os.path.expanduser(other)).resolve()):
            raise InvalidOption(f"--{flag}={path} overlaps {other}. Choose another path.")
    if path.is_dir():
        raise InvalidOption(f"--{flag}={path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise InvalidOption(f"--{flag}={path} cannot be written: there is no folder {path.parent}.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidOption(f"--{flag}={path} cannot be written: permission denied.")
