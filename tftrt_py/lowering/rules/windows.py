"""The sliding window that convolutions and pools share: its layout, strides and padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import dims
from tftrt_py.lowering.rules.shape import transposed


@dataclass(frozen=True)
class Layout:
    rank: int
    channel_axis: int

    @classmethod
    def of(cls, node: Node, rank: int) -> Layout:
        name = node.attr("data_format", "NHWC")
        if name == "NCHW_VECT_C":
            raise Unsupported("the NCHW_VECT_C layout is not supported")
        return cls(rank, 1 if name.startswith("NC") or name == "CHANNELS_FIRST" else rank - 1)

    @property
    def spatial_axes(self) -> list[int]:
        return [axis for axis in range(1, self.rank) if axis != self.channel_axis]

    def spatial(self, per_axis: Sequence[int], what: str) -> tuple[int, ...]:
        if len(per_axis) != self.rank or per_axis[0] != 1 or per_axis[self.channel_axis] != 1:
            raise Unsupported(f"{what} must be 1 along the batch and channel axes")
        if min(per_axis) < 1:
            raise Unsupported(f"{what} must be positive")
        return tuple(int(per_axis[axis]) for axis in self.spatial_axes)

    def to_onnx(self, b: Builder, x: OnnxValue) -> OnnxValue:
        return transposed(b, x, [0, self.channel_axis, *self.spatial_axes])

    def from_onnx(self, b: Builder, x: OnnxValue) -> OnnxValue:
        return x if self.channel_axis == 1 else transposed(b, x, [0, *range(2, self.rank), 1])


@dataclass(frozen=True)
class Slide:
    """The window along one axis. `pads` is None for SAME padding."""

    kernel: int
    stride: int
    dilation: int
    pads: tuple[int, int] | None

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def padding(self, size: int | None) -> tuple[int, int] | None:
        """None if it depends on a size that is not known."""
        if self.pads is not None:
            return self.pads
        if size is None and self.stride > 1 and self.reach > 1:
            return None
        total = max(self.reach - 1 - ((size or 1) - 1) % self.stride, 0)
        return total // 2, total - total // 2

    def same_padding(self, b: Builder, size: OnnxValue) -> tuple[OnnxValue, OnnxValue]:
        excess = b.op("Mod", b.op("Sub", size, b.int64s([1])), b.int64s([self.stride]))
        total = b.op("Max", b.op("Sub", b.int64s([self.reach - 1]), excess), b.int64s([0]))
        before = b.op("Div", total, b.int64s([2]))
        return before, b.op("Sub", total, before)

    def positions(self, b: Builder, size: OnnxValue) -> OnnxValue:
        """How many windows fit."""
        slack = self.stride - 1 if self.pads is None else sum(self.pads) - self.reach + self.stride
        return b.op("Div", b.op("Add", size, b.int64s([slack])), b.int64s([self.stride]))


@dataclass(frozen=True)
class Window:
    layout: Layout
    slides: tuple[Slide, ...]

    @classmethod
    def of(cls, node: Node, layout: Layout, kernel: Sequence[int], strides: Sequence[int] | None = None) -> Window:
        steps = layout.spatial(node.attr("strides") if strides is None else strides, "strides")
        dilations = layout.spatial(node.attr("dilations") or [1] * layout.rank, "dilations")
        explicit = node.attr("explicit_paddings") or [0] * 2 * layout.rank
        pairs = list(zip(explicit[::2], explicit[1::2], strict=True))
        if pairs[0] != (0, 0) or pairs[layout.channel_axis] != (0, 0):
            raise Unsupported("it pads the batch or channel axis")
        pads = [None if node.attr("padding") == "SAME" else pairs[axis] for axis in layout.spatial_axes]
        return cls(layout, tuple(map(Slide, kernel, steps, dilations, pads)))

    def sizes(self, x: Value) -> list[int | None]:
        return [dims(x)[axis] for axis in self.layout.spatial_axes]

    def attributes(self) -> dict[str, Any]:
        return {"kernel_shape": [s.kernel for s in self.slides], "strides": [s.stride for s in self.slides]}

    def padding_attributes(self, x: Value) -> dict[str, Any] | None:
        """None if no attribute says it: ONNX's SAME takes no dilation, and may crop for a short window."""
        pads = [slide.padding(size) for slide, size in zip(self.slides, self.sizes(x), strict=True)]
        if None not in pads:
            return {"pads": [pair[side] for side in (0, 1) for pair in pads if pair]}
        if all(slide.dilation == 1 and slide.kernel >= slide.stride for slide in self.slides):
            return {"auto_pad": "SAME_UPPER"}
        return None


def refuse_empty(node: Node) -> None:
    if any(0 in (value.shape or ()) for value in (*node.inputs[:2], node.outputs[0])):
        raise Unsupported("one of its tensors is empty")
