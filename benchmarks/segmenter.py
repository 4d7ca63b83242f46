"""Times tftrt_py.segment_graph on generated GraphDefs, and optionally TF-TRT's own pass on one of them.

    python benchmarks/segmenter.py [--tf_trt_python=PYTHON_WITH_TENSORFLOW_2_17_1]

All times are CPU seconds, and leave out building the GraphDef.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import tensorflow as tf

# By their number of inputs. TF-TRT converts the first and has no converter for the second.
SUPPORTED_OPS = {1: "Tanh", 2: "AddV2"}
UNSUPPORTED_OPS = {1: "Lgamma", 2: "Atan2"}
CANDIDATE_OPS = {*SUPPORTED_OPS.values(), "AddN"}
UNSUPPORTED_SHARE = 0.05
BLOCK = 4


def residual_chain(node: int, size: int, rng: random.Random) -> Sequence[int]:
    return [node - 1] if node % BLOCK else [node - 1, node - BLOCK]


def wide_fan_out(node: int, size: int, rng: random.Random) -> Sequence[int]:
    """Node 1 feeds branches of two nodes each, and the last node adds them all up."""
    if node == size - 1:
        return range(3, node, 2)
    return [node - 1] if node % 2 else [1]


def random_long_edges(node: int, size: int, rng: random.Random) -> Sequence[int]:
    """One input is among the last 50 nodes, and the other is any earlier node."""
    return [rng.randrange(max(0, node - 50), node), rng.randrange(node)]


SHAPES: dict[str, Callable[[int, int, random.Random], Sequence[int]]] = {
    "chain": residual_chain,
    "fan-out": wide_fan_out,
    "random": random_long_edges,
}


def build_graph(shape: str, size: int) -> tf.compat.v1.GraphDef:
    rng = random.Random(0)
    graph = tf.compat.v1.GraphDef()
    source = graph.node.add(name="n0", op="Placeholder")
    source.attr["dtype"].type = tf.float32.as_datatype_enum
    source.attr["shape"].shape.CopyFrom(tf.TensorShape([1, 8]).as_proto())
    for index in range(1, size):
        inputs = [f"n{producer}" for producer in SHAPES[shape](index, size, rng)]
        op = SUPPORTED_OPS.get(len(inputs), "AddN")
        if op != "AddN" and rng.random() < UNSUPPORTED_SHARE:
            op = UNSUPPORTED_OPS[len(inputs)]
        node = graph.node.add(name=f"n{index}", op=op, input=inputs)
        node.attr["T"].type = tf.float32.as_datatype_enum
        if op == "AddN":
            node.attr["N"].i = len(inputs)
    return graph


def time_segment_graph(graph: tf.compat.v1.GraphDef, strategy: str) -> tuple[float, int]:
    from tftrt_py import segment_graph  # The Python that runs TF-TRT need not have this package.

    start = time.process_time()
    segments = segment_graph(graph, lambda node: node.op in CANDIDATE_OPS, strategy=strategy)
    return time.process_time() - start, len(segments)


def time_tf_trt(graph: tf.compat.v1.GraphDef) -> tuple[float, int]:
    """Runs the Grappler pass alone. With is_dynamic_op it builds no engines and needs no GPU."""
    from tensorflow.python.grappler import tf_optimizer

    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph)
    meta_graph.collection_def["train_op"].node_list.value.append(graph.node[-1].name)
    config = tf.compat.v1.ConfigProto()
    rewriter = config.graph_options.rewrite_options
    rewriter.optimizers.append("TensorRTOptimizer")
    rewriter.meta_optimizer_iterations = rewriter.ONE
    parameters = rewriter.custom_optimizers.add(name="TensorRTOptimizer").parameter_map
    parameters["is_dynamic_op"].b = True
    parameters["minimum_segment_size"].i = 2
    start = time.process_time()
    result = tf_optimizer.OptimizeGraph(config, meta_graph, graph_id=b"tf_graph")
    seconds = time.process_time() - start
    engines = sum(node.op == "TRTEngineOp" for node in result.node)
    if not engines:
        sys.exit(f"TensorFlow {tf.__version__} made no TRTEngineOp. Use tensorflow==2.17.1.")
    return seconds, engines


def print_scaling(small: int, large: int) -> None:
    from tftrt_py.segment import STRATEGIES

    print(f"| Graph | Strategy | {small:,} nodes | {large:,} nodes | Growth | Segments at {small:,} |")
    print("|---|---|---|---|---|---|")
    for shape in SHAPES:
        small_graph, large_graph = build_graph(shape, small), build_graph(shape, large)
        for strategy in STRATEGIES:
            # The best small run: it leaves out imports, and makes the growth no better than it is.
            short, count = min(time_segment_graph(small_graph, strategy) for _ in range(3))
            long, _ = time_segment_graph(large_graph, strategy)
            print(
                f"| {shape} | {strategy} | {short:.2f} s | {long:.1f} s | {long / short:.0f}x | {count:,} |",
                flush=True,
            )


def print_comparison(tf_trt_python: str, size: int) -> None:
    command = [tf_trt_python, __file__, "--only_tf_trt", f"--nodes={size}"]
    theirs, engines = json.loads(subprocess.check_output(command))
    ours, segments = time_segment_graph(build_graph("chain", size), "contraction")
    print(f"\nOn the chain of {size:,} nodes, segment_graph is {theirs / ours:.0f}x faster.")
    print(f"TF-TRT: {theirs:.1f} s, {engines} engines. segment_graph: {ours:.2f} s, {segments:,} segments.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nodes", type=int, default=64_000, help="size of the small graphs; the large have 10x")
    parser.add_argument("--tf_trt_python", help="a Python with tensorflow==2.17.1, to run TF-TRT's pass too")
    parser.add_argument("--only_tf_trt", action="store_true", help="run TF-TRT here; print [seconds, engines]")
    arguments = parser.parse_args()
    if arguments.only_tf_trt:
        print(json.dumps(time_tf_trt(build_graph("chain", arguments.nodes))))
        return
    print_scaling(arguments.nodes, 10 * arguments.nodes)
    if arguments.tf_trt_python:
        print_comparison(arguments.tf_trt_python, arguments.nodes)


if __name__ == "__main__":
    main()
