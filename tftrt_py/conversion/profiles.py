"""Carries the ranges of a model's inputs to the inputs of its engines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tftrt_py._proto.engine_pb2 import InputRange, Profile
from tftrt_py.conversion.engines import Draft
from tftrt_py.conversion.ranges import BREADTHS, SAMPLES_ONLY, InputRanges, Ranges, corner, shape_range
from tftrt_py.graph.fingerprint import SMALL_ELEMENTS
from tftrt_py.graph.ir import Graph, Value
from tftrt_py.graph.types import element_count, shape_fits
from tftrt_py.passes.infer import Inference
from tftrt_py.rewrite.entry import Entry
from tftrt_py.rewrite.extract import boundary_of
from tftrt_py.rewrite.plan import Site, graph_at, nodes_named
from tftrt_py.rewrite.views import SeenShapes, at_shapes

_MAX_PROFILES = 8


class Profiles:
    def __init__(
        self,
        entries: Sequence[Entry],
        ranges: InputRanges,
        seen: SeenShapes,
        inference: Inference,
        strategy: str,
    ) -> None:
        self._entries, self._ranges, self._seen = entries, ranges, seen
        self._inference, self._strategy = inference, strategy
        self._views: dict[str, Graph] = {}

    def choices(self, draft: Draft) -> Iterator[list[Profile]]:
        """The profiles to build with, from the widest to the narrowest."""
        previous = None
        for breadth in BREADTHS if self._strategy == "generous" else [SAMPLES_ONLY]:
            points = self._ranges.exact()[:_MAX_PROFILES] if "optimal" in self._strategy else []
            spans = [] if self._strategy == "optimal" and points else [self._ranges.at(breadth)]
            profiles: list[Profile] = []
            for ranges in (*points, *spans):
                if (profile := self._profile(draft, ranges, breadth)) not in profiles:
                    profiles.append(profile)
            if profiles != previous:
                yield profiles
            previous = profiles

    def _profile(self, draft: Draft, ranges: Ranges, breadth: int) -> Profile:
        site = draft.segment.sites[0]
        entry, profile = self._entries[site.entry], Profile()
        fed = {
            entry.graph.inputs[position]: ranges[call.name][key]
            for call in entry.calls
            for key, position in call.feeds.items()
            if key in ranges.get(call.name, ())
            and shape_fits(ranges[call.name][key][1], entry.graph.inputs[position].shape)
        }
        corners: list[list[Value]] = []
        for index, (source, argument) in enumerate(
            zip(_inputs_at(entry.graph, site), draft.segment.graph.inputs, strict=True)
        ):
            may_set_shape = argument.dtype in ("int32", "int64") and (element_count(argument.shape) or 0) in range(
                1, SMALL_ELEMENTS + 1
            )
            is_settled = source in fed or (element_count(argument.shape) is not None and not may_set_shape)
            if not is_settled and not corners:
                corners = [_inputs_at(self._view(site.entry, ranges, which), site) for which in range(3)]
            derived = [] if is_settled else [inputs[index] for inputs in corners]
            calls = draft.seen_shapes
            seen = [shapes[index] for shapes in calls if len(shapes[index]) == len(argument.shape or ())]
            given = fed.get(source) if source in fed and shape_fits(fed[source][1], argument.shape) else None
            bounds = given or shape_range(argument.shape, argument.dtype, seen, breadth)
            assert bounds is not None and argument.shape is not None
            table = np.array(bounds, np.int64).reshape(3, -1)
            for axis, fixed in enumerate(argument.shape):
                sizes = [v.shape[axis] for v in derived if v.shape is not None and len(v.shape) == len(argument.shape)]
                if fixed is not None:
                    table[:, axis] = fixed
                elif len(sizes) == 3 and None not in sizes:
                    table[:, axis] = _ordered(np.array(sizes))
            entry_range = profile.inputs.add(shape=_range(table))
            if may_set_shape:
                _add_values(entry_range, argument, derived, draft.seen_values.get(index, []))
        return profile

    def _view(self, entry: int, ranges: Ranges, which: int) -> Graph:
        shapes = corner(ranges, which)
        key = repr((entry, shapes))
        if key not in self._views:
            self._views[key] = at_shapes(self._entries[entry], shapes, self._seen, self._inference)
        return self._views[key]


def _inputs_at(graph: Graph, site: Site) -> list[Value]:
    inner = graph_at(graph, site.path)
    return boundary_of(inner, nodes_named(inner, site.names)).inputs


def _ordered(rows: np.ndarray) -> np.ndarray:
    """Min, opt and max rows from three, of which the middle one is opt."""
    return np.stack([rows.min(0), rows[len(rows) // 2], rows.max(0)])


def _range(table: np.ndarray) -> dict[str, list[int]]:
    return dict(zip(("min", "opt", "max"), table.tolist(), strict=True))


def _add_values(target: InputRange, argument: Value, derived: Sequence[Value], seen: Sequence[np.ndarray]) -> None:
    rows = [value.constant for value in derived]
    if not rows or any(row is None or row.shape != argument.shape for row in rows):
        rows = list(seen)
    if rows:
        target.MergeFrom(InputRange(values=_range(_ordered(np.stack([np.ravel(row) for row in rows])))))  # type: ignore[arg-type]
