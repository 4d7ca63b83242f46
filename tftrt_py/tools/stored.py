"""A model's files as they are, with any engines in them. Nothing is rewritten, and no blob is read."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from tftrt_py.api import PathLike
from tftrt_py.errors import InvalidModel
from tftrt_py.graph import ops
from tftrt_py.runtime.pack import BlobSet, Pack
from tftrt_py.tf.engine_op import ENGINE_SUFFIX, WEIGHTS_SUFFIX, register
from tftrt_py.tf.files import absolute, locate, read_graph_def, read_saved_model
from tftrt_py.tf.graphdef_model import embedded_packs
from tftrt_py.tf.known_ops import all_nodes
from tftrt_py.tf.meta_graph import choose_meta_graph
from tftrt_py.tf.saved_model import asset_packs


class StoredModel:
    def __init__(self, path: PathLike, tags: Sequence[str] = ()) -> None:
        register()
        self.path = locate(absolute(path))
        self.meta: MetaGraphDef | None = None  # A GraphDef has none.
        if self.path.is_dir():
            self.meta = choose_meta_graph(read_saved_model(self.path), tags)
        self.graph_def = read_graph_def(self.path) if self.meta is None else self.meta.graph_def
        self._engine_packs = self._packs(ENGINE_SUFFIX, "engine_pack")
        # By key.
        self.records = {key: record for pack in self._engine_packs for key, record in pack.engines.items()}

    def _packs(self, suffix: str, attr: str) -> list[Pack]:
        if self.meta is None:
            return embedded_packs(self.graph_def, attr)
        return asset_packs(self.path, self.meta, suffix)

    @functools.cached_property
    def packs(self) -> list[Pack]:
        return [*self._engine_packs, *self._packs(WEIGHTS_SUFFIX, "weights_pack")]

    @property
    def blobs(self) -> BlobSet:
        return BlobSet(*self.packs)

    @property
    def has_legacy_engines(self) -> bool:
        return any(node.op == ops.LEGACY_ENGINE for node in all_nodes(self.graph_def))

    def why_no_engines(self) -> str:
        if self.has_legacy_engines:
            return (
                f"{self.path} was converted by the old TF-TRT, and TensorFlow no longer loads it. "
                "`tftrt convert` converts it afresh, and `tftrt restore` makes it a plain model."
            )
        return f"{self.path} has no engines. `tftrt plan` shows what `tftrt convert` can put in them."

    def require_engines(self) -> None:
        if not self.records:
            raise InvalidModel(self.why_no_engines())
