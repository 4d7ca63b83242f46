import dataclasses

import pytest

from tftrt_py.cli.commands import COMMANDS
from tftrt_py.cli.flags import parse_shapes
from tftrt_py.errors import InvalidOption
from tftrt_py.options import Options

PATHS = {"input": "a", "output": "b"}


def parse(line):
    return COMMANDS["convert"].parse(line.split())


@pytest.mark.parametrize(
    "line, more",
    [
        ("--input=a --output=b", {}),
        ("--output b --input a", {}),
        ("a b", {}),
        ("b --input=a", {}),
        ("a --overwrite b", {"overwrite": True}),
        ("a b --minimum-segment-size 2 --tolerance=1e-3", {"minimum_segment_size": 2, "tolerance": 1e-3}),
        ("a b --no-merge-segments --notf32", {"merge_segments": False, "tf32": False}),
        ("a b --tf32 False", {"tf32": False}),
        ("a b --exclude_nodes=my-node,x:0 --exclude_nodes y", {"exclude_nodes": ("my-node", "x:0", "y")}),
        ("a b --shapes=x:1 --shapes y:2", {"shapes": {"x": [[1]] * 3, "y": [[2]] * 3}}),
        (
            "--dir a --output_dir b --tag_set serve tensorrt --precision_mode FP16 --max_workspace_size_bytes 9",
            {"tags": ("serve",), "precision": "FP16", "workspace_bytes": 9},
        ),
        ("--dir a --output_dir b tensorrt --convert_tf1_model True", {"convert_tf1_model": True}),
    ],
)
def test_spellings(line, more):
    assert parse(line) == PATHS | more


def test_flags_may_come_from_a_file(tmp_path):
    (tmp_path / "flags").write_text("--input=a\n--max-engines=2\n")
    assert parse(f"--flagfile={tmp_path / 'flags'} b") == PATHS | {"max_engines": 2}


@pytest.mark.parametrize(
    "line, message",
    [
        ("a", "--output is required"),
        ("a b c", "Unexpected argument 'c'"),
        ("a b --precison=fp16", "Did you mean '--precision'"),
        ("a b --max_engines=many", "max_engines=many"),
        ("a b --report --json", "Missing value for flag --report"),
        ("a b --report", "Missing value for flag --report"),
    ],
)
def test_mistakes(line, message):
    with pytest.raises(InvalidOption, match=message):
        parse(line)


@pytest.mark.parametrize(
    "text, shapes",
    [
        ("images:1x3:8x3:32x3", {"images": [[1, 3], [8, 3], [32, 3]]}),
        ("a/x:0:1x3:8x3:32x3, ids:0:1:2:3", {"a/x:0": [[1, 3], [8, 3], [32, 3]], "ids:0": [[1], [2], [3]]}),
        ("x:0:4X3", {"x:0": [[4, 3]] * 3}),
        ('{"x": [[1, 3], [2, 3], [4, 3]]}', {"x": [[1, 3], [2, 3], [4, 3]]}),
    ],
)
def test_shapes(text, shapes):
    assert parse_shapes(text) == shapes


@pytest.mark.parametrize("text", ["x", "1x3", "x:1x3:8x3", "x:-1x3", "x:1,3", "{x}"])
def test_unreadable_shapes(text):
    with pytest.raises(InvalidOption, match="--shapes"):
        parse_shapes(text)


@pytest.mark.parametrize("command", ["convert", "plan", "optimize"])
def test_every_option_is_a_flag_that_help_names(command):
    words = COMMANDS[command].help().replace("=", " ").split()
    assert {f"--{option.name}" for option in dataclasses.fields(Options)} <= set(words)
