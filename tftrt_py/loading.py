"""Loads a converted SavedModel, without importing the converter."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tftrt_py.errors import InvalidModel
from tftrt_py.options import name_list
from tftrt_py.tf.engine_op import register
from tftrt_py.tf.files import absolute, locate


def load(path: str | os.PathLike[str], tags: str | Iterable[str] | None = None) -> Any:
    """`register`, then `tf.saved_model.load`."""
    register()
    wanted = None if tags is None else list(name_list(tags))
    if "://" in os.fspath(path):
        return tf.saved_model.load(path, tags=wanted)
    folder = locate(absolute(path))
    if not folder.is_dir():
        raise InvalidModel(
            f"{folder} is not a SavedModel. For a GraphDef, call register() and then tf.import_graph_def."
        )
    return tf.saved_model.load(str(folder), tags=wanted)
