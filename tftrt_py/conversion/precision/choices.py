"""What has been decided about the precision of one engine."""

from __future__ import annotations

import functools
from collections.abc import Collection

import ml_dtypes
import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import PrecisionRecipe, TensorRange
from tftrt_py.conversion.engines import Draft
from tftrt_py.conversion.precision.calibration import ChannelPeaks, Extremes, Histograms, magnitude
from tftrt_py.conversion.precision.payoff import unprofitable
from tftrt_py.conversion.precision.trained import trained_ranges
from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import source_of
from tftrt_py.precision import Backend, prepare_for_int8
from tftrt_py.precision.edit import operand, walk
from tftrt_py.precision.grids import int8_layers, origins
from tftrt_py.precision.half_choice import HALF_TYPES, choose_half
from tftrt_py.precision.int8_cpu import cpu_sites
from tftrt_py.precision.int8_tensorrt import tensorrt_sites
from tftrt_py.precision.smoothing import choose_shifts, smoothable, smoothed_name
from tftrt_py.runtime.fold import fold_weights
from tftrt_py.runtime.graphs import load_graph
from tftrt_py.runtime.pack import Blobs

# Other inputs may give values this much larger than the samples did.
_HEADROOM = 4
# With fewer, the peak of a channel is mostly chance.
_FEWEST_ROWS = 64


class Choices:
    def __init__(self, draft: Draft, blobs: Blobs, precision: str) -> None:
        self.draft, self._blobs, self._precision = draft, blobs, precision
        self.has_flag = draft.record.has_validity_flag
        self.kept: dict[str, str] = {}  # The ONNX nodes that stay in fp32, and why.
        self.kept_on: dict[Backend, dict[str, str]] = {"cpu": {}, "simulation": {}}  # More, on one backend only.
        self.scales_rows = False
        self.ranges: dict[str | None, TensorRange] = {}
        if precision == "int8":
            self.ranges = trained_ranges(draft.segment.graph, self.model.graph)

    @functools.cached_property
    def model(self) -> ir.Model:
        """In fp32, with its weights folded. Edit only clones of it."""
        model = load_graph(self.draft.record, self._blobs)
        fold_weights(model)
        return model

    def recipe(self, also_kept: Collection[str] = ()) -> PrecisionRecipe:
        return PrecisionRecipe(
            precision=self._precision,
            fp32_nodes=sorted({*self.kept, *also_kept}),
            cpu_fp32_nodes=sorted(self.kept_on["cpu"]),
            tensorrt_fp32_nodes=sorted(self.kept_on["simulation"]),
            cpu_scales_rows=self.scales_rows,
            ranges=sorted(self.ranges.values(), key=lambda bounds: bounds.name),
        )

    def candidates(self) -> list[ir.Node]:
        """The layers that could run in the low type, and are not kept."""
        if self._precision == "int8":
            return int8_layers(self.model.graph, self.kept)
        return choose_half(self.model.graph, HALF_TYPES[self._precision], self.kept).layers

    def layers(self) -> list[str]:
        """Those that do."""

        def is_ready(x: ir.Value) -> bool:
            return self._precision != "int8" or x.name in self.ranges or smoothed_name(x) in self.ranges

        return [str(n.name) for n in self.candidates() if is_ready(operand(n))]

    def multiplies_sequences(self) -> bool:
        """Whether a product's input has a dynamic length, and so positions that no sample may have had."""
        inputs = (operand(layer) for layer in self.candidates() if layer.op_type == "MatMul")
        return any(not isinstance(size, int) for x in inputs for size in list(x.shape or ())[1:])

    def slower_on_cpu(self, raised: Collection[str]) -> list[str]:
        """The layers that would lose time in int8 there, once these others are in fp32."""
        if any(bounds.step for bounds in self.ranges.values()):
            return []  # In fp32 they would run their fake-quant ops too.
        graph = self.model.graph
        sites = cpu_sites(graph, {*self.kept, *raised}, lambda value: value.name in self.ranges)
        return [str(layer.name) for layer in unprofitable(int8_layers(graph), sites)]

    def keep_layers(self, reason: str, but: Collection[str] = ()) -> None:
        self.kept.update((str(layer.name), reason) for layer in self.candidates() if layer.name not in but)

    def keep(self, nodes: Collection[Node], reason: str) -> None:
        """Takes nodes of the segment. One that was folded into the node before it keeps that one."""
        lowered = [str(node.name) for node in walk(self.model.graph)]
        present, sources = set(map(source_of, lowered)), set()
        for node in nodes:
            while node.name not in present and (fed := [x for x in node.inputs if not x.is_constant]):
                node = fed[0].producer
            sources.add(node.name)
        self.kept.update((name, reason) for name in lowered if source_of(name) in sources)

    def watch_channels(self) -> ChannelPeaks:
        names = {str(x.name) for x in smoothable(self.model.graph, self.kept) if x.name not in self.ranges}
        return ChannelPeaks(self.model.clone(), self.has_flag, names)

    def learn_channels(self, seen: ChannelPeaks) -> None:
        for x, layers in smoothable(self.model.graph, self.kept).items():
            if seen.rows[str(x.name)] >= _FEWEST_ROWS and (peaks := seen.peaks[str(x.name)]).any():
                name = smoothed_name(x)
                self.ranges[name] = TensorRange(name=name, shifts=choose_shifts(peaks, layers))

    def prepared(self) -> ir.Model:
        """A model of the caller's own, whose tensors are those that the recipe names."""
        model = self.model.clone()
        if self._precision == "int8":
            prepare_for_int8(model, self.kept, self.ranges)
        return model

    def watch_extremes(self) -> Extremes:
        model = self.prepared()
        if self._precision == "int8":
            sites = cpu_sites(model.graph, self.kept, lambda value: True).values()
            values = [x for site in sites for x in (*site.inputs, site.result) if x]
            values += [operand(*site) for site in tensorrt_sites(int8_layers(model.graph, self.kept))]
        else:
            values = [x for tensors in self._half_tensors().values() for x in tensors]
        trained = {name for name, bounds in self.ranges.items() if magnitude(bounds)}
        return Extremes(model, self.has_flag, {str(x.name) for x in values if x.name not in trained})

    def watch_histograms(self, seen: dict[str, TensorRange], method: str) -> Histograms:
        model = self.prepared()
        # A transformer's outliers carry meaning, which their small share of the squared error does not show.
        products = [n for n in int8_layers(model.graph) if method == "mse" and n.op_type == "MatMul"]
        whole = {x.name for layer in products for x in origins(operand(layer))}
        return Histograms(model, self.has_flag, {name: seen[name] for name in seen if name not in whole})

    def learn(self, seen: dict[str, TensorRange]) -> None:
        """Takes the ranges that the samples gave to the tensors that were not all zeros."""
        if self._precision == "int8":
            for name, bounds in seen.items():
                self.ranges.setdefault(name, TensorRange()).MergeFrom(bounds)
            return
        limits = ml_dtypes.finfo(HALF_TYPES[self._precision].numpy())
        least, most = float(limits.smallest_normal) * _HEADROOM, float(limits.max) / _HEADROOM
        for node, tensors in self._half_tensors().items():
            for size in (magnitude(seen[x.name]) for x in tensors if x.name in seen):
                if not least <= size <= most:
                    verb = "reach" if size > most else "stay below"
                    self.kept[str(node.name)] = f"on the samples its values {verb} {size:.2g}"

    def _half_tensors(self) -> dict[ir.Node, list[ir.Value]]:
        slots = choose_half(self.model.graph, HALF_TYPES[self._precision], self.kept).slots
        return {node: [*(operand(node, slot) for slot in slots[node]), *node.outputs] for node in slots}
