"""Writes results between the markers of a Markdown page, and draws its chart."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.process import Row

RUNTIMES = {
    "tensorflow": "TensorFlow",
    "xla": "XLA",
    "tf2onnx": "tf2onnx + ORT",
    "openvino": "OpenVINO",
    "fp32": "tftrt fp32",
    "int8": "tftrt int8",
}
PEERS = ("tensorflow", "xla", "tf2onnx", "openvino")
RATIOS = ("fp32 vs ORT + call", "fp32 vs best", "int8 vs best")
COLOURS = {
    "xla": "#c4c4c4",
    "tf2onnx": "#858585",
    "openvino": "#e69f00",
    "fp32": "#0072b2",
    "int8": "#56b4e9",
}
SCALING_ROWS = {
    "nodes_4": ("4 nodes", None),
    "nodes_6400": ("6,400 nodes", None),
    "nodes_64000": ("64,000 nodes", "nodes_6400"),
    "weights_40": ("40 MB of weights", None),
    "weights_400": ("400 MB of weights", "weights_40"),
    "segments_20": ("20 segments", None),
    "segments_200": ("200 segments", "segments_20"),
}
CHART = "performance.svg"
BLANK = "-"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A short row is padded. With no rows there is no table."""
    body = [[*row, *[BLANK] * (len(header) - len(row))] for row in rows]
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *body] if body else []
    return "\n".join(f"| {' | '.join(escaped(str(text)) for text in line)} |" for line in lines)


def escaped(text: str) -> str:
    return re.sub(r"([|<\[\\*])", r"\\\1", text)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def cell(row: Row | None, scale: float = 1, key: str = "seconds") -> str:
    return BLANK if row is None else row.get("failed") or number(row[key] * scale)


def ratio(above: Row | None, below: Row | None, key: str = "seconds") -> float | None:
    return above[key] / below[key] if above and below and key in above and key in below else None


def times(value: float | None) -> str:
    return BLANK if value is None else f"{value:.2f}x"


def cost(row: Row | None) -> list[str]:
    return [cell(row), cell(row, 1e-9, "bytes")]


def speedups(rows: Row) -> dict[str, dict[str, float]]:
    """Over TensorFlow on the sample's own shape, by runtime and model."""
    samples = {name: next(iter(row["shapes"].values())) for name, row in rows.items() if "shapes" in row}
    return {
        runtime: {
            name: gain for name, cells in samples.items() if (gain := ratio(cells["tensorflow"], cells.get(runtime)))
        }
        for runtime in COLOURS
    }


def inference_line(name: str, shape: str, cells: Row, row: Row) -> list[object]:
    fastest = min((cells[p] for p in PEERS if "seconds" in cells.get(p, ())), key=lambda peer: peer["seconds"])
    error = cells.get("int8", {}).get("error")
    direct = cells.get("tf2onnx", {}).get("seconds")
    called = direct and {"seconds": direct + row["empty"]["seconds"]}
    return [
        name,
        shape,
        *(cell(cells.get(runtime), 1e3) for runtime in RUNTIMES),
        times(ratio(called, cells.get("fp32"))),
        *(times(ratio(fastest, cells.get(ours))) for ours in ("fp32", "int8")),
        BLANK if error is None else f"{error:.1%}" if "int8" in (row["int8_precisions"] or ()) else "kept fp32",
        cells["rounds"],
    ]


def inference(rows: Row) -> list[str]:
    lines: list[Sequence[object]] = []
    for name, row in rows.items():
        label = f"{name} †" if row.get("own") else name
        if "failed" in row:
            lines.append([label, row["failed"]])
        lines += [inference_line(label, shape, cells, row) for shape, cells in row.get("shapes", {}).items()]
    means = []
    for label, own in (("Given models", False), ("Models marked †", True)):
        gains = speedups({name: row for name, row in rows.items() if row.get("own") == own}).values()
        if any(gains):
            texts = [f"{times(statistics.geometric_mean(g.values()))} ({len(g)})" if g else BLANK for g in gains]
            means.append([label, *texts])
    empty = [row["empty"]["seconds"] for row in rows.values() if "empty" in row]
    return [
        f"![Speed of each runtime over stock TensorFlow]({CHART})",
        table(["Geometric mean over TensorFlow (models)", *(RUNTIMES[name] for name in COLOURS)], means),
        table(
            ["Model", "Shape", *RUNTIMES.values(), *RATIOS, "int8 error", "Rounds"],
            lines,
        ),
        f"An empty signature took {statistics.median(empty) * 1e3:.2f} ms in these runs." if empty else "",
    ]


def conversion(rows: Row) -> list[str]:
    lines = []
    for name, row in rows.items():
        ours, theirs = row.get("fp32", row), row.get("tf2onnx")
        gains = [times(ratio(theirs, ours, key)) for key in ("seconds", "bytes")]
        plans = f"{ours['plans']} of {ours['engines']}" if "plans" in ours else BLANK
        lines.append([name, *cost(ours), plans, *cost(theirs), *gains])
    with_tools = sorted((row["size"], name) for name, row in rows.items() if "tools" in row)
    tools = [[f"`{tool}` on {n}", *cost(row)] for _, n in with_tools[-1:] for tool, row in rows[n]["tools"].items()]
    return [
        table(
            ["Model", "tftrt s", "tftrt GB", "Plans built", "tf2onnx s", "tf2onnx GB", "Faster", "Smaller"],
            lines,
        ),
        table(["Command", "s", "GB"], tools),
    ]


def scaling(rows: Row) -> list[str]:
    def net(name: str | None) -> Row:
        row, floor = rows.get(name or "", {}), rows.get("nodes_4", {})
        return {key: row[key] - floor[key] for key in ("seconds", "bytes") if key in row and key in floor}

    lines = [
        [
            label,
            *cost(rows[name]),
            *(rows[name].get(key, BLANK) for key in ("engines", "plans", "processes")),
            *(times(ratio(net(name), net(tenth), key)) for key in ("seconds", "bytes")),
        ]
        for name, (label, tenth) in SCALING_ROWS.items()
        if name in rows
    ]
    return [table(["Model", "s", "GB", "Engines", "Plans", "Processes", "Time grew", "Memory grew"], lines)]


def serving(rows: Row) -> list[str]:
    costs, cold, loads, callers = {}, [], [], []
    for name, row in rows.items():
        if "failed" in row:
            loads.append([name, row["failed"]])
        if "kernel" in row:
            costs = {
                "A call of an empty signature": row["empty"],
                "One plain TensorFlow op": row["plain_op"],
                "One engine node that does the same": row["engine_node"],
                "Of that, inside the kernel": row["kernel"],
                "The kernel less a bare ONNX Runtime call": row["kernel"] - row["onnx_runtime"],
            } | {f"A call less its kernel, with {n} weights": s for n, s in row["outside_kernel"].items()}
        if row.get("cold"):
            cold.append([name, *(number(seconds * 1e6) for seconds in row["cold"].values())])
        if load := row.get("load"):
            loads.append([name, *map(cell, load.values()), times(ratio(load["fp32"], load["tensorflow"]))])
        for runtime, rates in row.get("callers", {}).items():
            callers.append([f"{name}, {RUNTIMES[runtime]}", *map(number, rates.values())])
    return [
        table(["Cost", "µs"], [[label, number(seconds * 1e6)] for label, seconds in costs.items()]),
        table(["µs", "A call less its kernel", "An empty signature after the model", "One after another"], cold),
        table(["Load and first call", "Original s", "Converted s", "Converted / original"], loads),
        table(["Calls a second", "1 caller", "4 callers"], callers),
    ]


def real(rows: Row) -> list[str]:
    lines = []
    for name, row in rows.items():
        original, ours = row.get("tensorflow"), row.get("fp32", row)
        gain = times(ratio(original, ours))
        lines.append([name, row.get("engines", BLANK), cell(original, 1e3), cell(ours, 1e3), gain])
    return [table(["Model", "Engines", "Original ms", "Converted ms", "Speed-up"], lines)]


def draw_chart(path: Path, rows: Row) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    gains = {runtime: by_model for runtime, by_model in speedups(rows).items() if by_model}
    models = [name for name, row in rows.items() if "shapes" in row]
    style = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "text.parse_math": False}
    with matplotlib.rc_context(style):
        figure = Figure((8.5, 3.4), layout="constrained")
        axes = figure.subplots()
        for index, (runtime, by_model) in enumerate(gains.items()):
            width = 0.8 / len(gains)
            places = [models.index(name) - 0.4 + (index + 0.5) * width for name in by_model]
            axes.bar(places, list(by_model.values()), width, color=COLOURS[runtime], label=RUNTIMES[runtime])
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="TensorFlow")
        axes.set_xticks(range(len(models)), models, rotation=25, ha="right", rotation_mode="anchor")
        axes.set_ylabel("Speed-up on one sample")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=len(RUNTIMES), frameon=False)
        figure.savefig(path, metadata={"Date": None})


SECTIONS: dict[str, Callable[[Row], list[str]]] = {
    section.__name__: section for section in (inference, conversion, scaling, serving, real)
}


def write_page(page: Path, results: Row) -> None:
    """A suite with no results keeps what the page has."""
    results = {
        suite: dict(sorted(rows.items(), key=lambda item: (item[1].get("own", False), item[0])))
        for suite, rows in results.items()
    }
    blocks = {suite: SECTIONS[suite](rows) for suite, rows in results.items()}
    if machines := sorted({row["machine"] for rows in results.values() for row in rows.values()}):
        blocks["machine"] = [f"Measured on {machine}." for machine in machines]

    def fill(marked: re.Match[str]) -> str:
        if (name := marked[1]) not in blocks:
            return marked[0]
        return "\n\n".join([f"<!-- {name} -->", *filter(None, blocks[name]), f"<!-- /{name} -->"])

    page.write_text(re.sub(r"(?s)<!-- (\w+) -->.*?<!-- /\1 -->", fill, page.read_text("utf-8")), "utf-8")
    if "inference" in results:
        draw_chart(page.with_name(CHART), results["inference"])
