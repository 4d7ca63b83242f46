"""Turns a command's words into the keyword arguments of a Python function, through absl flags."""

from __future__ import annotations

import dataclasses
import json
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from absl import flags

from tftrt_py.errors import InvalidOption
from tftrt_py.options import Options, name_list, suggest

_WIDTH = 100
_DIMS = r"\d+(?:[xX]\d+)*"
_SHAPES = re.compile(rf"(.+?):({_DIMS})(?::({_DIMS}):({_DIMS}))?")
_KINDS: dict[str, Callable[..., Any]] = {
    "str": flags.DEFINE_string,
    "int": flags.DEFINE_integer,
    "float": flags.DEFINE_float,
    "bool": flags.DEFINE_bool,
    "tuple": flags.DEFINE_multi_string,
    "Mapping": flags.DEFINE_multi_string,
}


@dataclass(frozen=True)
class Flag:
    name: str
    kind: str = "str"  # One of _KINDS.
    example: str = ""
    help: str = ""  # A flag with no help is only named in --help.


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    run: Callable[..., Any]  # Takes the flags that were given, and returns a report.
    flags: Sequence[Flag]
    paths: Sequence[str] = ()  # The flags that are required, and may be given by position.
    aliases: Mapping[str, str] = field(default_factory=dict)
    footer: str = ""

    def help(self) -> str:
        usage = " ".join(["tftrt", self.name, *map(str.upper, self.paths), "[flags]"])
        rows = {f"--{f.name}{'=' if f.example else ''}{f.example}": f.help for f in self.flags if f.help}
        lines = [f"usage: {usage}", "", self.summary, "", *two_columns(rows)]
        if others := [f"--{flag.name}" for flag in self.flags if not flag.help]:
            lines += ["", textwrap.fill(f"Also, as in docs/reference.md: {' '.join(others)}", _WIDTH)]
        return "\n".join([*lines, "", self.footer]).strip()

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """The flags that were given. The others keep the defaults of the Python function."""
        values = flags.FlagValues()
        for flag in self.flags:
            _KINDS[flag.kind](flag.name, None, flag.help, flag_values=values, module_name=__name__)
        for alias, name in self.aliases.items():
            flags.DEFINE_alias(alias, name, flag_values=values, module_name=__name__)
        try:
            positional = values([self.name, *_respelled(values.read_flags_from_files(words), values)])[1:]
        except flags.UnrecognizedFlagError as error:
            name = f"--{error.flagname}"
            near = suggest(name, (f"--{known}" for known in values))
            raise self._misuse(f"There is no flag {name}.{near}") from None
        except flags.Error as error:
            raise self._misuse(f"{str(error).rstrip('.')}.") from None
        given = {f.name: _value(f, values[f.name].value) for f in self.flags if values[f.name].value is not None}
        # saved_model_cli has this word between its two groups of flags.
        if "dir" in self.aliases and positional == ["tensorrt"] and given.keys() >= set(self.paths):
            positional = []
        for name in self.paths:
            if name not in given and positional:
                given[name] = positional.pop(0)
            if not given.get(name):
                raise self._misuse(f"--{name} is required.")
        if positional:
            raise self._misuse(f"Unexpected argument {positional[0]!r}. Join the items of a list with commas.")
        return given

    def _misuse(self, message: str) -> InvalidOption:
        return InvalidOption(f"{message} See: tftrt {self.name} --help")


def two_columns(rows: Mapping[str, str]) -> list[str]:
    width = max(map(len, rows))
    return [
        textwrap.fill(f"  {left:{width}}  {right}", _WIDTH, subsequent_indent=" " * (width + 4))
        for left, right in rows.items()
    ]


def option_flags(described: Mapping[str, tuple[str, str]], *, others: bool) -> list[Flag]:
    """Flags for the fields of Options: those described by (example, help), and with `others` all the rest."""
    kinds = {option.name: re.split(r"\W", str(option.type))[0] for option in dataclasses.fields(Options)}
    names = dict.fromkeys([*described, *(kinds if others else ())])
    return [Flag(name, kinds[name], *described.get(name, ())) for name in names]


def _respelled(words: Sequence[str], values: flags.FlagValues) -> Iterator[str]:
    """absl's spelling of --some-flag, --no-switch and `--switch false`."""
    pending = list(reversed(words))
    while pending:
        word = pending.pop()
        if word == "--":
            yield from (word, *reversed(pending))
            return
        if not word.startswith("--"):
            yield word
            continue
        name, equals, value = word[2:].partition("=")
        name = re.sub("^no_", "no", name.replace("-", "_"))
        if not equals and name in values and pending:
            if not values[name].boolean and pending[-1].startswith("--"):
                raise flags.Error(f"Missing value for flag --{name}")
            if not values[name].boolean or pending[-1].lower() in ("true", "false"):
                equals, value = "=", pending.pop()
        yield f"--{name}{equals}{value}"


def _value(flag: Flag, given: Any) -> Any:
    if flag.kind == "Mapping":
        return {name: bounds for text in given for name, bounds in parse_shapes(text).items()}
    return name_list(",".join(given)) if flag.kind == "tuple" else given


def parse_shapes(text: str) -> dict[str, Any]:
    """NAME:MIN:OPT:MAX or NAME:SHAPE, joined by commas; or else a JSON object."""
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise InvalidOption(f"--shapes is not valid JSON: {error}.") from None
    shapes = {}
    for item in name_list(text):
        match = _SHAPES.fullmatch(item)
        if not match or re.search(r":\d+[xX]\d+", match[1]):
            raise InvalidOption(
                f"--shapes cannot read {item!r}. Write NAME:MIN:OPT:MAX, as in "
                "images:1x224x224x3:8x224x224x3:32x224x224x3, or NAME:SHAPE for one shape."
            )
        name, *bounds = match.groups(match[2])
        shapes[name] = [list(map(int, dims.lower().split("x"))) for dims in bounds]
    return shapes
