"""Writes a file or folder so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tftrt_py.errors import InvalidOption, TftrtError


def check_destination(output: Path, source: Path | None, overwrite: bool) -> None:
    """Called before any long work, and again just before the output appears."""
    if source is not None:
        a, b = output.resolve(), source.resolve()
        if a.is_relative_to(b) or b.is_relative_to(a):
            raise InvalidOption(f"The output {output} overlaps the input {source}. Choose another path.")
    if source is not None and source.is_dir() and "[" in str(output):
        raise InvalidOption(
            f"TensorFlow cannot load a SavedModel whose path has a '[' in it. Choose another than {output}."
        )
    if Path.cwd().is_relative_to(output.resolve()):
        raise InvalidOption(f"The output {output} would replace the current folder. Choose another path.")
    if os.path.lexists(output) and not overwrite:
        raise InvalidOption(f"{output} already exists. Pass --overwrite (overwrite=True) to replace it.")


@contextlib.contextmanager
def staged(output: Path, source: Path | None = None, overwrite: bool = False) -> Iterator[Path]:
    """Yields a path beside `output` to write to, and moves it into place when the block ends well."""
    check_destination(output, source, overwrite)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tftrt-", dir=output.parent) as scratch:
            draft, replaced = Path(scratch, "new", output.name), Path(scratch, "old")
            draft.parent.mkdir()
            yield draft
            check_destination(output, source, overwrite)
            if os.path.lexists(output) and (output.is_dir() or draft.is_dir()):
                output.rename(replaced)
            try:
                draft.replace(output)
            except BaseException:
                if os.path.lexists(replaced):
                    replaced.rename(output)
                raise
    except OSError as error:
        raise TftrtError(f"Cannot write {output}: {error.strerror or error}. Nothing was written.") from error
