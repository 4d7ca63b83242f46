"""Gives an engine its shape ranges and its TensorRT plan."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tftrt_py._proto.engine_pb2 import EngineRecord, Profile
from tftrt_py.conversion.engines import BlobStore
from tftrt_py.errors import BuildError
from tftrt_py.runtime.build import build_plan


def add_plan(record: EngineRecord, choices: Iterator[list[Profile]], store: BlobStore) -> BuildError | None:
    """Builds for the first of the profiles that TensorRT takes. Returns its last complaint if it takes none."""
    widest, failure = next(choices), None
    for profiles in itertools.chain([widest], choices):
        _replace_profiles(record, profiles)
        try:
            plan, data = build_plan(record, store.blobs)
        except BuildError as error:
            failure = error
            continue
        store.add({plan.digest: data})
        record.plans.append(plan)
        _replace_profiles(record, plan.profiles)
        return None
    set_profiles_without_plan(record, widest)
    return failure


def set_profiles_without_plan(record: EngineRecord, profiles: Sequence[Profile]) -> None:
    """With no builder to say which inputs set shapes, no values are kept: they could be sample data."""
    _replace_profiles(record, profiles)
    for profile in record.profiles:
        for bounds in profile.inputs:
            bounds.ClearField("values")


def _replace_profiles(record: EngineRecord, profiles: Sequence[Profile]) -> None:
    del record.profiles[:]
    record.profiles.extend(profiles)
