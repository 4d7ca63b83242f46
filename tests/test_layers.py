"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import tftrt_py
from tests.models import python

PACKAGE = Path(tftrt_py.__file__).parent
# A layer may import only from those on earlier lines.
LAYERS = [
    {"segment", "errors", "_proto"},
    {"options", "precision"},
    {"graph", "runtime"},
    {"passes"},
    {"lowering"},
    {"rewrite"},
    {"tf"},
    {"conversion", "loading"},
    {"api"},
    {"compat", "tools", "in_memory"},
    {"optimizer", "trt_convert"},
    {"extend", "cli"},
    {"__main__", "__init__"},
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}


def test_no_layer_imports_a_higher_one():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tftrt_py"):
                for alias in node.names:
                    used = f"{node.module}.{alias.name}".split(".")[1]
                    assert used == layer or HEIGHTS.get(used, -1) < HEIGHTS[layer], f"{path} imports {used}"


@pytest.mark.parametrize(
    "module, absent",
    [
        ("tftrt_py.segment", "numpy google"),
        (
            "tftrt_py.runtime.engine, tftrt_py.runtime.build, tftrt_py.precision",
            "tensorflow tensorrt tensorrt_rtx",
        ),
        ("tftrt_py.loading", "tensorrt tensorrt_rtx tftrt_py.lowering tftrt_py.conversion"),
    ],
)
def test_a_layer_loads_no_more_than_it_needs(module, absent):
    assert not set(python(f"import sys, {module}; print(*sys.modules)").split()) & set(absent.split())
