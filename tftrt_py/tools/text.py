"""What the tools' reports share."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tftrt_py.conversion.report import finite, printable


class Findings:
    """The base of a dataclass that is a report."""

    @property
    def failure(self) -> str | None:
        """Why the command that printed the report fails, if it does."""
        return None

    def to_dict(self: Any) -> dict[str, Any]:
        return finite(dataclasses.asdict(self)) | {"failure": self.failure}


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Indented lines, with the first column to the left and the others to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  " + "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in cells]
