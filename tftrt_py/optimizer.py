"""Offline optimization in Grappler's manner: a named, ordered list of passes, of which TensorRT is one."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.grappler import tf_optimizer

from tftrt_py import api
from tftrt_py.compat.parameters import to_options
from tftrt_py.conversion.report import Report, printable
from tftrt_py.errors import InvalidOption, TftrtError
from tftrt_py.graph.attrs import decode
from tftrt_py.graph.graphdef import find_node, keep_fetchable, read_graph
from tftrt_py.graph.ir import Graph
from tftrt_py.graph.library import Library
from tftrt_py.options import Options, name_list, suggest
from tftrt_py.passes.infer import Inference
from tftrt_py.passes.inline import inline_calls
from tftrt_py.passes.pipeline import run_pass, simplify
from tftrt_py.passes.simplify import prune, remove_identities
from tftrt_py.tf.engine_op import register
from tftrt_py.tf.files import absolute, locate, read_graph_def, write_graph_def
from tftrt_py.tf.graphdef_model import graph_signature
from tftrt_py.tf.known_ops import check_ops, load_op_libraries
from tftrt_py.tf.meta_graph import node_list, read_signatures
from tftrt_py.tf.output import check_destination, staged

# It takes a GraphDef, which it may change, and the names to keep, and returns a GraphDef.
GraphDefPass = Callable[[GraphDef, Sequence[str]], GraphDef]

DEFAULT_OPTIMIZERS = ("inline", "prune", "fold", "tensorrt")
TENSORRT_NAMES = ("tensorrt", "TensorRTOptimizer")
GRAPPLER_NAMES = (
    *("pruning", "function", "constfold", "shape", "remap", "layout", "arithmetic", "loop", "dependency"),
    *("debug_stripper", "common_subgraph_elimination", "memory", "scoped_allocator", "pin_to_host"),
    *("auto_mixed_precision", "auto_mixed_precision_cpu", "auto_mixed_precision_onednn_bfloat16"),
)


def _fold(graph: Graph, library: Library) -> None:
    inline_calls(graph, library)
    simplify(graph, Inference())


_OWN_PASSES: dict[str, Callable[[Graph, Library], object]] = {
    "inline": inline_calls,
    "prune": lambda graph, _: run_pass(prune, graph),
    "identities": lambda graph, _: run_pass(remove_identities, graph),
    "fold": _fold,
}
_user_passes: dict[str, GraphDefPass] = {}


def register_pass(name: str) -> Callable[[GraphDefPass], GraphDefPass]:
    """A decorator that lets a function of (graph_def, fetches) be named in `optimizers`."""
    if name in (*_OWN_PASSES, *TENSORRT_NAMES, *GRAPPLER_NAMES):
        raise InvalidOption(f"There is already a pass named {name!r}.")

    def add(function: GraphDefPass) -> GraphDefPass:
        _user_passes[name] = function
        return function

    return add


@dataclass
class PassReport:
    name: str
    nodes_before: int
    nodes_after: int
    seconds: float


@dataclass
class OptimizationReport:
    passes: list[PassReport] = field(default_factory=list)
    conversion: Report | None = None

    def to_dict(self) -> dict[str, Any]:
        conversion = None if self.conversion is None else self.conversion.to_dict()
        return {"passes": list(map(dataclasses.asdict, self.passes)), "conversion": conversion}

    def __str__(self) -> str:
        width = max((len(step.name) for step in self.passes), default=0)
        lines = [
            printable(
                f"{step.name:{width}}  {step.nodes_before:7} -> {step.nodes_after:7} nodes  {step.seconds:7.2f} s"
            )
            for step in self.passes
        ]
        return "\n".join([*lines, *([] if self.conversion is None else [str(self.conversion)])])


class _Run:
    def __init__(self, fetches: Sequence[str], samples: Any, options: dict[str, Any]) -> None:
        self._samples, self._options = samples, options | {"outputs": fetches}
        self.report = OptimizationReport()

    def own(self, name: str, graph_def: GraphDef, fetches: Sequence[str]) -> GraphDef:
        library, graph = Library(graph_def), read_graph(graph_def)
        _, graph.inputs, kept = graph_signature(graph, Options.of(**self._options))
        for fetch in kept:
            keep_fetchable(graph, fetch)
        _OWN_PASSES[name](graph, library)
        return library.write_graph(graph, keep=())

    def tensorrt(self, parameters: dict[str, Any], graph_def: GraphDef, fetches: Sequence[str]) -> GraphDef:
        options = to_options(parameters) | {k: v for k, v in self._options.items() if v is not None}
        graph_def, self.report.conversion = api.convert_graph_def(graph_def, self._samples, **options)
        return graph_def

    def grappler(self, config: RewriterConfig, graph_def: GraphDef, fetches: Sequence[str]) -> GraphDef:
        meta = MetaGraphDef(graph_def=graph_def)
        meta.collection_def["train_op"].node_list.value.extend(fetches)
        for name in name_list(self._options.get("inputs") or ()):
            # Grappler leaves alone what a signature feeds.
            meta.signature_def["feeds"].inputs[name].name = name if ":" in name else f"{name}:0"
        session = ConfigProto(graph_options={"rewrite_options": config})
        session.graph_options.rewrite_options.min_graph_nodes = -1
        try:
            return tf_optimizer.OptimizeGraph(session, meta)
        except (tf.errors.OpError, ValueError) as error:
            raise TftrtError(f"Grappler failed: {getattr(error, 'message', error)}") from None

    def step(self, entry: str | GraphDefPass, config: RewriterConfig) -> tuple[str, GraphDefPass]:
        if callable(entry):
            return getattr(entry, "__name__", "pass"), entry
        if entry in _OWN_PASSES:
            return entry, functools.partial(self.own, entry)
        if entry in TENSORRT_NAMES:
            given: Any = next((c.parameter_map for c in config.custom_optimizers if c.name in TENSORRT_NAMES), {})
            return entry, functools.partial(self.tensorrt, {key: decode(given[key]) for key in given})
        if entry in GRAPPLER_NAMES:
            return entry, functools.partial(self.grappler, _only(config, [entry]))
        if entry in _user_passes:
            return entry, _user_passes[entry]
        known = [*_OWN_PASSES, TENSORRT_NAMES[0], *_user_passes, *GRAPPLER_NAMES]
        raise InvalidOption(
            f"There is no pass named {entry!r}.{suggest(entry, known)} The passes are: {', '.join(known)}."
        )

    def steps(self, optimizers: Any, config: RewriterConfig | None) -> list[tuple[str, GraphDefPass]]:
        if config is None or optimizers:
            entries = name_list(optimizers) if isinstance(optimizers, str) else optimizers or DEFAULT_OPTIMIZERS
            return [self.step(entry, config or RewriterConfig()) for entry in entries]
        # As in Grappler: the listed passes or else its defaults, and then the custom ones that are not listed.
        names = [
            *config.optimizers,
            *(c.name for c in config.custom_optimizers if c.name not in config.optimizers),
        ]
        steps = [self.step(name, config) for name in names]
        if not config.optimizers:
            defaults = _only(config, [])
            if any(name in TENSORRT_NAMES for name in names):
                # Their fused ops and layouts serve TensorFlow's kernels, and would keep nodes out of engines.
                defaults.remapping = defaults.layout_optimizer = RewriterConfig.OFF
            steps.insert(0, ("grappler", functools.partial(self.grappler, defaults)))
        return steps


def _only(config: RewriterConfig, names: Sequence[str]) -> RewriterConfig:
    copy = RewriterConfig.FromString(config.SerializeToString())
    copy.ClearField("custom_optimizers")
    copy.optimizers[:] = names
    return copy


def _optimize(
    graph: GraphDef | MetaGraphDef,
    fetches: Any,
    optimizers: Any,
    rewriter_config: Any,
    samples: Any,
    options: dict[str, Any],
) -> tuple[GraphDef, OptimizationReport]:
    if isinstance(optimizers, RewriterConfig | ConfigProto):
        optimizers, rewriter_config = None, optimizers
    if isinstance(rewriter_config, ConfigProto):
        rewriter_config = rewriter_config.graph_options.rewrite_options
    register()
    load_op_libraries(Options.of(**options).op_library)
    graph_def = GraphDef.FromString(getattr(graph, "graph_def", graph).SerializeToString())
    check_ops(graph_def)
    parsed = read_graph(graph_def)
    parsed.order()
    names = name_list(fetches if isinstance(fetches, str) else [getattr(f, "name", f) for f in fetches or ()])
    if isinstance(graph, MetaGraphDef):
        signatures = read_signatures(graph, parsed)
        names = names or (*node_list(graph, "train_op"), *(t for s in signatures for t in s.outputs.values()))
        # Only a tensor in mid-graph needs naming. Any Placeholder is an input.
        fed = (spec.tensor for signature in signatures for spec in signature.inputs.values())
        options = {"inputs": [t for t in fed if not find_node(parsed, t).op.startswith("Placeholder")]} | options
    signature, _, kept = graph_signature(parsed, Options.of(outputs=names))

    run = _Run(list(signature.outputs), samples, options)
    for name, step in run.steps(optimizers, rewriter_config):
        before, started = len(graph_def.node), time.perf_counter()
        graph_def = step(graph_def, kept)
        if not isinstance(graph_def, GraphDef):
            raise TftrtError(f"The pass {name!r} must return a GraphDef, not {type(graph_def).__name__}.")
        run.report.passes.append(PassReport(name, before, len(graph_def.node), time.perf_counter() - started))
    return graph_def, run.report


def optimize(
    graph: GraphDef | MetaGraphDef,
    fetches: Iterable[Any] | str | None = None,
    optimizers: Iterable[str | GraphDefPass] | RewriterConfig | ConfigProto | None = None,
    *,
    rewriter_config: RewriterConfig | ConfigProto | None = None,
    samples: Any = None,
    verbose: bool = True,
    **options: Any,
) -> GraphDef:
    """Returns the optimized graph, and prints what each pass did. `options` are those of `convert`."""
    graph_def, report = _optimize(graph, fetches, optimizers, rewriter_config, samples, options)
    if verbose:
        print(report)
    return graph_def


def optimize_file(
    input: api.PathLike,
    output: api.PathLike,
    fetches: Iterable[str] | None = None,
    optimizers: Iterable[str | GraphDefPass] | None = None,
    rewriter_config: RewriterConfig | None = None,
    overwrite: bool = False,
    samples: Any = None,
    **options: Any,
) -> OptimizationReport:
    """`optimize` from one GraphDef file to another."""
    source, target = locate(absolute(input)), absolute(output)
    if source.is_dir():
        raise InvalidOption(f"{source} is a SavedModel, and optimize takes a GraphDef. Use `tftrt convert`.")
    check_destination(target, source, overwrite)
    graph_def, report = _optimize(read_graph_def(source), fetches, optimizers, rewriter_config, samples, options)
    with staged(target, source, overwrite) as draft:
        write_graph_def(draft, graph_def)
    return report
