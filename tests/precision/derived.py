"""Derives and runs the reduced forms of a traced function."""

import numpy as np

from tests.harness import build
from tftrt_py._proto.engine_pb2 import PrecisionRecipe
from tftrt_py.runtime.build import installed_flavour
from tftrt_py.runtime.cpu import CpuEngine
from tftrt_py.runtime.graphs import backend_graph


def l2_error(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want.astype(np.float64))


def op_types(model):
    return [node.op_type for node in model.graph.all_nodes()]


class Derived:
    def __init__(self, record, blobs, precision=None, **recipe):
        self.record, self.blobs = record, blobs
        if precision:
            record.precision.CopyFrom(PrecisionRecipe(precision=precision, **recipe))

    def model(self, backend):
        return backend_graph(self.record, self.blobs, backend)

    def run(self, backend, feeds):
        outputs = CpuEngine(self.model(backend), optimize=backend == "cpu").run(feeds)
        assert not self.record.has_validity_flag or outputs.pop()
        return outputs

    def build(self):
        if installed_flavour():
            build(self.record, self.blobs)
