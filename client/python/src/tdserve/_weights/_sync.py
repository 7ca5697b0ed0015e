"""`publish` and `load`: torch's own planning, with every check made before a byte moves."""

import asyncio
import contextlib
import dataclasses
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from tensordict import is_tensor_collection
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_local_load_plan,
)
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from tdserve._codec._inputs import at_key
from tdserve._codec._targets import Fit
from tdserve._errors import Error
from tdserve._weights._checks import check_can_send, checked_target
from tdserve._weights._reader import Reader
from tdserve._weights._writer import Writer

_KEYS_TO_NAME = 5


def publish(state_dict: Any, writer: Writer, process_group: Any, no_dist: bool) -> int:
    state, refusal = _state_or_refusal(state_dict)
    planner = _SavePlanner(refusal)
    with writer, _raising_the_cause():
        if _is_alone(no_dist):
            planner.set_up_planner(state, is_coordinator=True)
            plan = writer.prepare_local_plan(planner.create_local_plan())
            plans, metadata = planner.create_global_plan([plan])
            (plan,) = writer.prepare_global_plan(plans)
            writer.finish(metadata, [writer.write_data(plan, planner).wait()])
        else:
            metadata = dcp_save(
                state, storage_writer=writer, planner=planner, process_group=process_group
            )
    assert metadata.storage_meta is not None
    assert metadata.storage_meta.save_id is not None
    return int(metadata.storage_meta.save_id)


def load(
    state_dict: Any,
    reader: Reader,
    fit: Fit,
    allow_missing: bool,
    process_group: Any,
    no_dist: bool,
) -> int:
    state, refusal = _state_or_refusal(state_dict)
    if refusal and _is_alone(no_dist):  # Without waiting for a version.
        raise refusal
    planner, before = _LoadPlanner(refusal, fit, allow_missing), dict(state)
    with reader, _raising_the_cause():
        if _is_alone(no_dist):
            planner.set_up_planner(state, reader.read_metadata(), is_coordinator=True)
            plan = reader.prepare_local_plan(planner.create_local_plan())
            (plan,) = reader.prepare_global_plan(planner.create_global_plan([plan]))
            reader.read_data(plan, planner)
        else:
            dcp_load(state, storage_reader=reader, planner=planner, process_group=process_group)
    _write_back(state_dict, state, before)
    assert reader.version is not None
    return reader.version


def _write_back(state_dict: Any, loaded: dict[str, Any], before: dict[str, Any]) -> None:
    """Tensors were filled in place, but other values were replaced in copies of the dicts."""
    if _is_stateful(state_dict):
        state_dict.load_state_dict(loaded)
        return
    for key, value in loaded.items():
        if _is_stateful(state_dict[key]):
            state_dict[key].load_state_dict(value)
        elif value is not before[key]:
            state_dict[key] = value


def _is_alone(no_dist: bool) -> bool:
    """One process takes the steps itself, since torch would warn of that on every call."""
    return no_dist or not dist.is_initialized()


def _is_stateful(value: Any) -> bool:
    return isinstance(value, Stateful) and not is_tensor_collection(value)


def _state_or_refusal(state_dict: Any) -> tuple[dict[str, Any], Exception | None]:
    """The planner raises a refusal, since torch then tells the ranks that wait for this one."""
    try:
        return _plain_state(state_dict), None
    except Exception as error:
        return {}, error


def _plain_state(state_dict: Any) -> dict[str, Any]:
    if _is_stateful(state_dict):
        own: dict[str, Any] = state_dict.state_dict()
        return own  # No copy, since a module's has versions that its load_state_dict reads.
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"expected a state dict, a module or an optimizer, got {type(state_dict).__qualname__}"
        )
    for key in state_dict.keys():  # noqa: SIM118 (a tensordict iterates over its rows)
        if not isinstance(key, str):
            raise TypeError(f"a state dict's keys are strings, got {key!r}")
    return {key: _plain_value(value) for key, value in state_dict.items()}


def _plain_value(value: Any) -> Any:
    if isinstance(value, Mapping) and is_tensor_collection(value):
        return dict(value.items())  # Torch would take it for Stateful.
    return value.state_dict() if _is_stateful(value) else value


@contextlib.contextmanager
def _raising_the_cause() -> Iterator[None]:
    """Torch wraps every rank's error in one that `except Exception` does not catch."""
    try:
        yield
    except CheckpointException as wrapped:
        cause: BaseException = wrapped
        while isinstance(cause, CheckpointException):
            cause = cause.failures[min(cause.failures)][0]
        if isinstance(cause, asyncio.CancelledError):  # The other ranks' tasks are not cancelled.
            cause = Error("; ".join(filter(None, ["a rank has cancelled its call", *cause.args])))
        raise cause from wrapped


def _local(key: str, value: Any) -> Any:
    """Returns this rank's shard of a DTensor, and any other value as it is."""
    if not isinstance(value, DTensor):
        return value
    if any(placement.is_partial() for placement in value.placements):
        raise TypeError(at_key((key,), "a DTensor that awaits a reduction has no values yet"))
    return value.to_local()


class _SavePlanner(DefaultSavePlanner):
    def __init__(self, refusal: Exception | None) -> None:
        # Replicas that are tied must come from one rank, which can then send them once.
        super().__init__(dedup_save_to_lowest_rank=True)
        self._refusal = refusal

    def create_local_plan(self) -> SavePlan:
        if self._refusal:
            raise self._refusal
        for key, value in self.state_dict.items():
            check_can_send(key, _local(key, value))
        return super().create_local_plan()

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Torch takes a key's first tensor for all ranks', whatever the others' are like."""
        forms: dict[str, str] = {}
        for item in (item for plan in all_plans for item in plan.items):
            data = item.tensor_data
            form = _form_of(data.properties.dtype, data.size) if data else "no tensor"
            if (first := forms.setdefault(item.index.fqn, form)) != form:
                problem = f"one rank has {first}, and another {form}; shards must be DTensors"
                raise RuntimeError(at_key((item.index.fqn,), problem))
        if not forms:  # Such a version would push out a real one, and load into anything.
            raise ValueError("the state dict has nothing to publish")
        return super().create_global_plan(all_plans)


class _LoadPlanner(DefaultLoadPlanner):
    def __init__(self, refusal: Exception | None, fit: Fit, allow_missing: bool) -> None:
        super().__init__()
        self._refusal, self._fit, self._allow_missing = refusal, fit, allow_missing

    def set_up_planner(
        self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        # Torch's own would change the caller's dicts before any check: it swaps meta tensors for
        # new ones, which the model never sees, and objects that it does not know for None.
        flattener = DefaultSavePlanner()
        flattener.set_up_planner(state_dict)
        self.original_state_dict = state_dict
        self.state_dict, self.mappings = flattener.state_dict, flattener.mappings
        self.metadata, self.is_coordinator = metadata, is_coordinator

    def create_local_plan(self) -> LoadPlan:
        if self._refusal:
            raise self._refusal
        assert self.metadata is not None
        stored = self.metadata.state_dict_metadata
        missing = [key for key in self.state_dict if key not in stored]
        if missing and not self._allow_missing:
            if len(missing) == len(self.state_dict):
                raise _no_key_matches(list(stored), missing)
            raise KeyError(
                f"the published weights lack {_some_of(missing)}; pass allow_missing=True to leave "
                "such entries as they are"
            )
        for key, value in self.state_dict.items():
            if key in stored:
                self._check_fits(key, value, stored[key])
        plan = create_default_local_load_plan(self.state_dict, self.metadata, strict=False)
        return dataclasses.replace(plan, planner_data=list(self.state_dict))

    def _check_fits(self, key: str, value: Any, stored: Any) -> None:
        is_tensor = isinstance(stored, TensorStorageMetadata)
        if is_tensor and isinstance(value, torch.Tensor) and not value.is_nested:
            if value.shape == stored.size:
                checked_target(key, _local(key, value), stored.properties.dtype, self._fit)
                return
        elif not is_tensor and not isinstance(value, torch.Tensor):
            return
        published = _form_of(stored.properties.dtype, stored.size) if is_tensor else "no tensor"
        is_dense = isinstance(value, torch.Tensor) and not value.is_nested
        here = _form_of(value.dtype, value.shape) if is_dense else type(value).__qualname__
        raise RuntimeError(at_key((key,), f"it was published as {published}, and is {here} here"))

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        """The stages of a pipeline have different keys, so one rank's having a key is enough."""
        assert self.metadata is not None
        held = {key: None for plan in global_plan for key in plan.planner_data}
        extra = [key for key in self.metadata.state_dict_metadata if key not in held]
        if held and len(extra) == len(self.metadata.state_dict_metadata):
            raise _no_key_matches(extra, list(held))
        if extra and not (held and self._fit.allow_extra):
            advice = "pass allow_extra=True to skip such entries" if held else "it is empty"
            if any(".state." in f".{key}" for key in extra):
                advice = "give a new optimizer its state first, with torch's get_state_dict"
            raise KeyError(f"the state dict lacks the published {_some_of(extra)}; {advice}")
        return [dataclasses.replace(plan, planner_data=None) for plan in global_plan]

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Torch would add a key "0" beside the key 0, as an optimizer's state has."""
        *path, last = self.mappings[read_item.dest_index.fqn]
        holder: Any = self.original_state_dict
        for step in path:
            holder = holder[_own_key(holder, step)]
        # The reader has just pickled it in this process.
        holder[_own_key(holder, last)] = torch.load(value, weights_only=False)


def _own_key(holder: Any, step: str | int) -> Any:
    if isinstance(step, int) or step in holder:
        return step
    return next(key for key in holder if str(key) == step)


def _no_key_matches(published: list[str], held: list[str]) -> KeyError:
    """Shows both sides, since the usual cause is a prefix, such as DDP's "module."."""
    return KeyError(
        f"no key matches: the published weights have {_some_of(published)}, and the state dict has "
        f"{_some_of(held)}"
    )


def _form_of(dtype: torch.dtype, shape: Iterable[int]) -> str:
    return f"{dtype} of shape {list(shape)}"


def _some_of(keys: list[str]) -> str:
    named = ", ".join(map(repr, keys[:_KEYS_TO_NAME]))
    more = f" and {len(keys) - _KEYS_TO_NAME} more" if len(keys) > _KEYS_TO_NAME else ""
    return f"{'key' if len(keys) == 1 else 'keys'} {named}{more}"
