"""The methods of RemoteTensorDict that download data."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from tdserve._codec._inputs import NestedKey, key_message
from tdserve._codec._outputs import content_of
from tdserve._codec._targets import Fit
from tdserve._handles._handle import Device
from tdserve._handles._indexing import row_step
from tdserve._handles._metadata import Metadata
from tdserve._handles._padding import PaddingValue, optional_padding, padding_of
from tdserve._handles._prefetch import prefetched
from tdserve._proto import service as pb
from tdserve._scheduling import offload

NO_DEFAULT: Any = object()


class Downloads(Metadata):
    def get(
        self,
        key: NestedKey,
        default: Any = NO_DEFAULT,
        *,
        as_list: bool = False,
        as_padded_tensor: bool = False,
        as_nested_tensor: bool = False,
        layout: torch.layout | None = None,
        padding_side: str = "right",
        padding_value: PaddingValue = 0.0,
        device: Device = None,
    ) -> Any:
        """Downloads one entry. If the key is missing, it returns `default`, or else None.

        The three `as_` options say how the server joins the members of a lazy stack, or the rows of
        a jagged tensor. They exclude each other, and other entries ignore them. Without one,
        members are stacked and a jagged tensor comes as it is.

        Args:
            key: A string, or a tuple of strings for a nested entry.
            default: What to return for a missing key.
            as_list: Return a list of tensors.
            as_padded_tensor: Return one tensor, padded to the largest size in each dimension.
            as_nested_tensor: Return a nested tensor.
            layout: The nested tensor's layout: torch.jagged, the default, or torch.strided.
            padding_side: "right" or "left".
            padding_value: What to pad with, or a dict of that by key. Other keys get 0.
            device: Where to put the tensors. By default they are on the host.

        Raises:
            ValueError: Two options were given, or the key leads through a tensor and there is no
                `default`.
            RuntimeError: The members cannot be joined in that way, or an option's value is wrong.

        Example:
            >>> rows = [torch.tensor([1]), torch.tensor([2, 3])]
            >>> tokens = torch.nested.nested_tensor(rows, layout=torch.jagged)
            >>> remote = client.put("batch", {"tokens": tokens})
            >>> remote.get("tokens", as_padded_tensor=True).tolist()
            [[1, 0], [2, 3]]
            >>> remote.get("absent", "nothing")
            'nothing'
        """
        if sum(map(bool, (as_list, as_padded_tensor, as_nested_tensor))) > 1:
            raise ValueError("as_list, as_padded_tensor and as_nested_tensor exclude each other")
        request = pb.GetRequest(
            view=self._handle.view, key=key_message(key), has_default=default is not NO_DEFAULT
        )
        if as_list:
            request.form = pb.FORM_LIST
        elif as_padded_tensor:
            request.form = pb.FORM_PADDED_TENSOR
            request.padding.CopyFrom(padding_of(padding_side, padding_value))
        elif as_nested_tensor:
            if layout not in (None, torch.jagged, torch.strided):
                raise RuntimeError(f"layout must be torch.jagged or torch.strided, got {layout}")
            strided = layout == torch.strided
            request.form = pb.FORM_STRIDED_NESTED_TENSOR if strided else pb.FORM_JAGGED_TENSOR
        value = self._handle.download(request, pb.GetResponse, device)
        return default if value is None and default is not NO_DEFAULT else value

    def get_non_tensor(self, key: NestedKey, default: Any = NO_DEFAULT) -> Any:
        """Downloads one entry as `remote[key]` does, so non-tensor data comes as plain values.

        Raises:
            KeyError: There is no such key, and no `default`.

        Example:
            >>> client.put("config", {"optimizer": "adam"}).get_non_tensor("optimizer")
            'adam'
        """
        entry = self.get(key) if default is NO_DEFAULT else self.get(key, None)
        if entry is not None:
            return content_of(entry)
        if default is NO_DEFAULT:
            raise self._handle.missing_key_error(key)
        return default

    def fetch(
        self,
        *,
        device: Device = None,
        out: Any = None,
        as_padded_tensor: bool = False,
        padding_side: str = "right",
        padding_value: PaddingValue = 0.0,
        return_lengths: bool = False,
        cast: bool = False,
        allow_extra: bool = False,
    ) -> Any:
        """Downloads everything, from one version, as a TensorDict or a lazy stack.

        With `out`, the bytes are written into your tensors as they arrive, through a few buffers of
        4 MiB. Every key, shape and dtype is checked first, so an `out` that does not fit is left
        unchanged. If the download fails after writing began, `out` holds a mix of old and new
        bytes, and the error's message says "out is partly written".

        Args:
            device: Where to put the tensors. By default they are on the host.
            out: A tensordict, tensorclass or dict to fill and return. It needs a tensor of the same
                shape and dtype, on any device, for each fetched one.
            as_padded_tensor: Pad every jagged tensor and lazy stack, giving a dense TensorDict.
            padding_side: "right" or "left".
            padding_value: What to pad with, or a dict of that by key. Other keys get 0.
            return_lengths: Also return a TensorDict with the lengths of each padded leaf's rows.
            cast: Let the tensors of `out` have other dtypes, as far as `torch.can_cast` does.
            allow_extra: Skip the tensors that `out` lacks. To spare their download, `select`.

        Raises:
            KeyError: `out` lacks a key, or `padding_value` has one that is not stored.
            RuntimeError: An entry of `out` has another shape or dtype, or cannot be written.
            ValueError: Both `device` and `out` were given, `return_lengths` without padding, or
                one of the last two options without `out`.
            VersionConflictError: A retry found that a key which it had written to `out` is gone.

        Example:
            >>> remote = client.put("policy", {"bias": torch.ones(2)})
            >>> remote.fetch()["bias"]
            tensor([1., 1.])
            >>> remote.fetch(out={"bias": torch.zeros(2)})
            {'bias': tensor([1., 1.])}
        """
        if out is not None and device is not None:
            raise ValueError("device and out exclude each other")
        if out is None and (cast or allow_extra):
            raise ValueError("cast and allow_extra need out")
        padding = optional_padding(as_padded_tensor, padding_side, padding_value, return_lengths)
        if out is not None:
            fetched, lengths = out, self._handle.download_into(out, padding, Fit(cast, allow_extra))
        else:
            request = pb.FetchRequest(view=self._handle.view, padding=padding)
            value = self._handle.download(request, pb.FetchResponse, device)
            fetched, lengths = value if as_padded_tensor else (value, None)
        return (fetched, lengths) if return_lengths else fetched

    def _as_data(self) -> Any:
        """Returns the content for an upload. The conversion of inputs knows handles by it."""
        return self.fetch()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Downloads everything, and returns it as `TensorDict.to` would with these arguments.

        Example:
            >>> client.put("policy", {"bias": torch.ones(2)}).to("cpu", torch.float64)["bias"]
            tensor([1., 1.], dtype=torch.float64)
        """
        return offload(partial(self.fetch().to, *args, **kwargs))

    def cpu(self) -> Any:
        """Downloads everything to the host, as `to("cpu")` does.

        Example:
            >>> client.put("policy", {"bias": torch.ones(2)}).cpu().device
            device(type='cpu')
        """
        return self.fetch(device="cpu")

    def items(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: Callable[[type], bool] | None = None,
        *,
        sort: bool = False,
    ) -> Iterable[tuple[NestedKey, Any]]:
        """Downloads everything, from one version, and returns its keys with their entries.

        The arguments are those of `keys`. To download less, `select` first.

        Example:
            >>> dict(client.put("batch", {"obs": 0, "reward": 1}).items())
            {'obs': tensor(0), 'reward': tensor(1)}
        """
        return list(self.fetch().items(include_nested, leaves_only, is_leaf, sort=sort))

    def values(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: Callable[[type], bool] | None = None,
        *,
        sort: bool = False,
    ) -> Iterable[Any]:
        """Downloads everything, from one version, and returns its entries as `items` does.

        Example:
            >>> list(client.put("batch", {"obs": 0, "reward": 1}).values())
            [tensor(0), tensor(1)]
        """
        return list(self.fetch().values(include_nested, leaves_only, is_leaf, sort=sort))

    def sample(
        self,
        count: int,
        *,
        replacement: bool = True,
        seed: int | None = None,
        return_ids: bool = False,
        device: Device = None,
        as_padded_tensor: bool = False,
        padding_side: str = "right",
        padding_value: PaddingValue = 0.0,
        return_lengths: bool = False,
    ) -> Any:
        """Downloads `count` rows, drawn uniformly and gathered on the server's device.

        Args:
            count: How many rows to draw.
            replacement: Whether a row may be drawn more than once.
            seed: The same seed draws the same positions from the same number of rows.
            return_ids: Also return a tensor of the rows' ids, for `update_rows`.
            device: Where to put the tensors. By default they are on the host.
            as_padded_tensor: Pad to the longest of the drawn rows, as `fetch` does.
            padding_side: "right" or "left".
            padding_value: What to pad with, or a dict of that by key. Other keys get 0.
            return_lengths: Also return the lengths, as `fetch` does. They come before the ids.

        Raises:
            ValueError: There are no rows, or fewer than `count` without `replacement`.
            RuntimeError: There is no batch dimension.

        Example:
            >>> done = client.append("replay", {"step": torch.arange(100)})
            >>> batch, ids = client["replay"].sample(8, return_ids=True)
            >>> len(batch), torch.equal(batch["step"], ids)
            (8, True)
        """
        padding = optional_padding(as_padded_tensor, padding_side, padding_value, return_lengths)
        request = pb.SampleRequest(
            view=self._handle.view,
            count=operator.index(count),
            without_replacement=not replacement,
            seed=None if seed is None else operator.index(seed) % 2**64,
            with_ids=bool(return_ids),
            padding=padding,
        )
        value = self._handle.download(request, pb.SampleResponse, device)
        parts = list(value) if as_padded_tensor or return_ids else [value]
        if as_padded_tensor and not return_lengths:
            del parts[1]
        return tuple(parts) if len(parts) > 1 else parts[0]

    def batches(
        self,
        /,
        size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        part: tuple[int, int] = (0, 1),
        drop_last: bool = False,
        prefetch: int = 2,
        **options: Any,
    ) -> Iterator[Any]:
        """Goes once through the rows of the present version, downloading `size` at a time.

        Args:
            size: The rows in a batch. The last may have fewer.
            shuffle: Whether the rows come in a random order.
            seed: Decides that order. By default it is drawn from torch's generator.
            part: `(rank, ranks)`: only one rank's share of the rows. All need the same `seed`.
            drop_last: Leave out the last rows, so that all ranks have as many batches, all whole.
            prefetch: How many batches a thread downloads ahead.
            **options: For `fetch`, such as `device` or `as_padded_tensor`.

        Raises:
            ValueError: An argument is out of range, or ranks shuffle without a `seed`.
            RuntimeError: There is no batch dimension.

        Example:
            >>> remote = client.put("data", {"step": torch.arange(5)}, batch_size=[5])
            >>> [batch["step"].tolist() for batch in remote.batches(2)]
            [[0, 1], [2, 3], [4]]
        """
        size, (rank, ranks) = operator.index(size), map(operator.index, part)
        if size < 1 or not 0 <= rank < ranks:
            raise ValueError(f"expected a positive size and 0 <= rank < ranks, got {size}, {part}")
        if shuffle and ranks > 1 and seed is None:
            raise ValueError("ranks that shuffle need the same seed, or their shares would overlap")
        pinned = self._handle.pinned()
        count = next(iter(pinned.stat().batch_size), -1)
        if count < 0:
            raise RuntimeError("cannot make batches of a tensordict without a number of rows")
        order: Any = range(count)
        if shuffle:
            generator = None if seed is None else torch.Generator().manual_seed(int(seed))
            order = torch.randperm(count, generator=generator)
        order = order[: count - count % (ranks * size) if drop_last else count][rank::ranks]
        steps = (row_step(order[start : start + size]) for start in range(0, len(order), size))
        views = (self._plain_type(pinned.then(step)) for step in steps)
        return prefetched((view.fetch(**options) for view in views), prefetch)
