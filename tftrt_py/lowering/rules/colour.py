"""Colour adjustments, worked out in float32."""

from __future__ import annotations

import numpy as np

from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.symbolic import Expr, Operand


def _channels(b: Builder, node: Node) -> list[Expr]:
    image = node.inputs[0]
    sym.require(b, sym.equal(sym.size_of(b, image, -1), 3), "the image does not have 3 channels")
    parts = b.ops("Split", sym.floats(b, image).value, b.int64s([1, 1, 1]), outputs=3, axis=-1)
    return [Expr(b, part, "float32") for part in parts]


def _setting(b: Builder, node: Node) -> Expr:
    image, setting = node.inputs
    sym.require(b, rank(image) >= 3 and rank(setting) == 0, "it needs an image and a scalar")
    return sym.floats(b, setting)


def _hue_chroma_value(b: Builder, node: Node) -> tuple[Operand, Operand, Operand]:
    red, green, blue = _channels(b, node)
    value = sym.maximum(sym.maximum(red, green), blue)
    chroma = value - sym.minimum(sym.minimum(red, green), blue)
    unit = 1 / chroma * (1 / 6)
    not_red = sym.where(sym.equal(green, value), unit * (blue - red) + 2 / 6, unit * (red - green) + 4 / 6)
    hue = sym.where(chroma > 0, sym.where(sym.equal(red, value), unit * (green - blue), not_red), 0.0)
    return sym.where(hue < 0, hue + 1, hue), chroma, value


def _saturation(chroma: Operand, value: Operand) -> Operand:
    return sym.where(value > 0, chroma / value, 0.0)


def _rgb(b: Builder, node: Node, hue: Operand, chroma: Operand, value: Operand) -> OnnxValue:
    peaks, slopes, offsets = np.array([[3, 2, 4], [1, -1, -1], [-1, 2, 2]], np.float32)
    pure = sym.clamp(sym.unary("Abs", hue * 6 - peaks) * slopes + offsets, 0, 1)
    return b.cast((value - chroma + chroma * pure).value, node.outputs[0].dtype)


@lowers("AdjustContrastv2", dtypes=FLOATS)
def adjust_contrast(b: Builder, node: Node) -> OnnxValue:
    image, factor = sym.floats(b, node.inputs[0]), _setting(b, node)
    mean = image.apply("ReduceMean", b.int64s([-3, -2]))
    return b.cast(((image - mean) * factor + mean).value, node.outputs[0].dtype)


@lowers("RGBToHSV", dtypes=("float32",))
def rgb_to_hsv(b: Builder, node: Node) -> OnnxValue:
    hue, chroma, value = _hue_chroma_value(b, node)
    return b.op("Concat", hue.value, _saturation(chroma, value).value, value.value, axis=-1)


@lowers("HSVToRGB", dtypes=("float32",))
def hsv_to_rgb(b: Builder, node: Node) -> OnnxValue:
    hue, saturation, value = _channels(b, node)
    return _rgb(b, node, hue, saturation * value, value)


@lowers("AdjustHue", dtypes=FLOATS)
def adjust_hue(b: Builder, node: Node) -> OnnxValue:
    hue, chroma, value = _hue_chroma_value(b, node)
    turned = hue + _setting(b, node)
    return _rgb(b, node, turned - sym.unary("Floor", turned), chroma, value)


@lowers("AdjustSaturation", dtypes=FLOATS)
def adjust_saturation(b: Builder, node: Node) -> OnnxValue:
    hue, chroma, value = _hue_chroma_value(b, node)
    return _rgb(b, node, hue, sym.clamp(_saturation(chroma, value) * _setting(b, node), 0, 1) * value, value)
