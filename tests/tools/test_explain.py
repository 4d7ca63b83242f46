import html.parser
import re

import tensorflow as tf

import tftrt_py
from tests.models import graph_def_of, v1
from tests.tools.models import graph_def, interrupted, layer, pair


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.feed(text)
        self.blocks = [attrs for _, attrs in self.tags if "data-reads" in attrs]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))


def labels(picture):
    return [[[block.label for block in box] for box in row] for row in picture.rows]


def test_the_picture_has_tensorflow_nodes_between_engines():
    [picture] = tftrt_py.explain(pair(interrupted)[0], minimum_segment_size=1).pictures
    assert labels(picture) == [
        [["x"]],
        [["engine_0"]],
        [["AsString", "StringToNumber"]],
        [["engine_1"]],
        [["serving_default"]],
    ]
    blocks = [block for row in picture.rows for box in row for block in box]
    assert [list(block.reads) for block in blocks[1:]] == [[block] for block in blocks[:-1]]


def test_a_constant_that_waits_for_a_node_of_its_own_segment_is_no_cycle():
    def build():
        x = tf.abs(v1.placeholder(tf.float32, [2], "x"))
        with tf.control_dependencies([x]):
            tf.add(x, tf.constant(1.0), "y")

    [picture] = tftrt_py.explain(graph_def_of(build), minimum_segment_size=1).pictures
    assert labels(picture)[:2] == [[["x"]], [["engine_0"]]]


def test_a_body_that_stays_in_tensorflow_has_a_picture_of_its_own():
    def loop(x):
        return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, interrupted(x)), (0, x))[1]

    pictures = tftrt_py.explain(graph_def(loop), minimum_segment_size=3).pictures
    [body] = [picture for picture in pictures if picture.title == "The body of while"]
    assert "engine_1" in str(labels(body))


def test_following_the_advice_gives_what_it_promises():
    model = graph_def(interrupted)
    [advice] = [item for item in tftrt_py.explain(model).advice if "--minimum_segment_size" in item.text]
    size = int(re.search(r"size=(\d)", advice.text)[1])
    assert advice.nodes == tftrt_py.plan(model, minimum_segment_size=size).nodes_converted == 6
    assert "2 engines" in advice.text


def test_advice_names_exclusions_strings_and_missing_rules():
    model = graph_def(lambda x: tf.math.special.dawsn(interrupted(x)))
    text = str(tftrt_py.explain(model, minimum_segment_size=1, exclude_ops="Tanh"))
    assert "Narrow --exclude_nodes and --exclude_ops. (2 nodes" in text
    assert "No engine takes strings" in text
    assert "lowering rules for Dawsn," in text
    assert tftrt_py.explain(graph_def(layer), minimum_segment_size=1).advice == []


def test_the_comparison_has_each_segmenter_before_and_after_merging():
    def branches(x):
        return tf.strings.as_string(layer(x)) + tf.strings.as_string(tf.sin(tf.exp(x) * 2))

    data = tftrt_py.explain(graph_def(branches), compare=True, minimum_segment_size=3).to_dict()
    rows = [(r["segmenter"], r["engines_before_merging"], r["engines"]) for r in data["comparison"]]
    assert rows == [("contraction", 2, 1), ("forward", 2, 1), ("pairwise", 2, 1)]
    assert {row["nodes_converted"] for row in data["comparison"]} == {data["nodes_converted"]}


def test_the_page_stands_alone_and_keeps_names_as_text():
    name = '"><img src=x>&amp;</script>'
    model = graph_def(interrupted)
    for node in model.node:
        node.name = name if node.name == "AsString" else node.name
        node.input[:] = [name if tensor == "AsString" else tensor for tensor in node.input]
    explanation = tftrt_py.explain(model, minimum_segment_size=1)
    explanation.model = name
    page = Page(explanation.to_html())
    assert [tag for tag, attrs in page.tags if tag == "img" or {"src", "href"} & attrs.keys()] == []
    reasons = {node.node: node.reason for node in explanation.report.refused}
    assert [block["data-detail"] for block in page.blocks if block["data-name"] == name] == [reasons[name]]


def test_a_long_chain_is_one_box_with_every_node():
    model = graph_def(tf.sin)
    for index in range(2000):
        model.node.add(name=f"n{index}", op="Sin", input=[model.node[-1].name], attr=model.node[1].attr)
    explanation = tftrt_py.explain(model, exclude_ops="Sin")
    assert [len(box) for row in explanation.pictures[0].rows for box in row] == [1, 2001, 1]
    assert len(Page(explanation.to_html()).blocks) == 2003
