"""Sends a TorchRL collector's weights through a server."""

import contextlib
import threading
import uuid
import weakref
from typing import Any, NoReturn

import torch
from torchrl import weight_update

from tdserve._client import Client
from tdserve._errors import DeadlineExceededError, Error

_PATIENCE_SECONDS = 1.0  # A receiver looks this often whether it has been shut down.
_RECEIPT_SECONDS = 3600


class WeightSyncScheme(weight_update.WeightSyncScheme):  # type: ignore[misc]
    """Publishes weights under a name, from where each of a collector's workers downloads them.

    A worker loads new weights just before its policy's next call, so no action comes from a mix of
    two versions. Every update goes to all workers.

    Args:
        client: Of the server.
        name: Where the weights are put. Receipts go under names that start with it.
        sync: Whether `update_policy_weights_` returns only once every worker has the weights.
        timeout: The most seconds that it waits for one.
        strategy: As in TorchRL: "tensordict" or "state_dict".

    Example:
        >>> scheme = tdserve.torchrl.WeightSyncScheme(client, "policy")
        >>> options = {"weight_sync_schemes": {"policy": scheme}}  # For a MultiSyncCollector.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        *,
        sync: bool = True,
        timeout: float = 120.0,
        strategy: str = "tensordict",
    ) -> None:
        super().__init__(strategy)
        self._server = client.server_of(name)  # The receipts lie beside the weights.
        self._name = name
        self._sync = sync
        self._timeout = timeout
        self._run = uuid.uuid4().hex[:8]  # Tells its receipts from those of an earlier run.
        self._worker_count: Any = 0
        self._stale_version = 0  # What the name held before this run.
        self._has_first_weights = False
        self._model_id = "policy"
        self._receiver: _Receiver | None = None

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__(), _receiver=None)

    def create_transport(self, **kwargs: Any) -> NoReturn:
        """The server takes the place of TorchRL's transports."""
        raise NotImplementedError("this scheme has no transport for each worker")

    def send(self, weights: Any = None, worker_ids: Any = None) -> None:
        """Publishes `weights`, or by default those of the collector's own model."""
        version = self._publish(weights)
        if version is None:
            raise ValueError(
                "there are no weights to send: the collector has no policy, so pass them"
            )
        for worker in range(self._worker_count if self._sync else 0):
            try:
                self._wait_for_receipt(worker, version)
            except DeadlineExceededError:
                raise DeadlineExceededError(
                    f"worker {worker} has not confirmed the weights {self._name!r} "
                    f"after {self._timeout} s"
                ) from None

    def receive(self, timeout: float | None = None) -> None:
        """Does nothing, since a thread receives the weights as soon as they are published."""

    def shutdown(self) -> None:
        """Stops receiving. The weights stay on the server, and the receipts expire."""
        if receiver := getattr(self, "_receiver", None):
            receiver.stop.set()
        super().shutdown()

    def _publish(self, weights: Any) -> int | None:
        prepared = self.prepare_weights(weights, self._model_id, self._strategy, self.context)
        return None if prepared is None else self._server.put(self._name, prepared).written_version

    def _wait_for_receipt(self, worker: int, version: int) -> None:
        name, seen, received = self._receipt_of(worker), 0, 0
        while received < version:
            with self._server.wait(name, newer_than=seen, timeout=self._timeout) as receipt:
                seen, received = receipt.version, int(receipt["version"])

    def _receipt_of(self, worker: int) -> str:
        return f"{self._name}/received/{self._run}/{worker}"

    def _init_on_sender_impl(
        self, *, model_id: str = "policy", context: Any = None, **kwargs: Any
    ) -> None:
        self._model_id, self.context = model_id, context
        self._worker_count = kwargs.get("num_workers") or getattr(context, "num_workers", 0)
        self._stale_version = self._server[self._name].version if self._name in self._server else 0
        # Now, because the workers get their copies of this scheme before `connect` is called.
        self._has_first_weights = (
            self._publish(kwargs.get("model", kwargs.get("weights"))) is not None
        )

    def _setup_connection_and_weights_on_sender_impl(
        self, *, weights: Any = None, **_: Any
    ) -> None:
        if weights is not None:
            self._publish(weights)

    def _init_on_receiver_impl(self, model_id: str, context: Any = None, **kwargs: Any) -> None:
        self._model_id, self.context, self.model = model_id, context, kwargs.get("model")
        self._worker_idx = kwargs.get("worker_idx", getattr(context, "worker_idx", None))

    def _setup_connection_and_weights_on_receiver_impl(
        self, *, worker_idx: int | None = None
    ) -> None:
        worker = self._worker_idx if worker_idx is None else worker_idx
        receipt = self._receipt_of(worker) if self._sync and worker is not None else None
        self._receiver = _Receiver(
            self._server, self._name, receipt, self._stale_version, self._strategy
        )
        if self._has_first_weights:
            self._receiver.download(self._timeout)
        model: Any = self.model
        self._receiver.load_into(model)
        # A collector may copy its policy for another device. The copy has the hook too.
        model.register_forward_pre_hook(self._receiver.hook())
        threading.Thread(target=self._receiver.run, name="tdserve weights", daemon=True).start()


class _Receiver:
    """Downloads each new version on a thread, for the policy's own thread to load."""

    def __init__(
        self, server: Client, name: str, receipt: str | None, seen: int, strategy: Any
    ) -> None:
        self.stop = threading.Event()
        self._server = server
        self._name = name
        self._receipt = receipt
        self._strategy = strategy
        self._newest: tuple[int, Any] = (seen, None)
        self._failure: Exception | None = None
        self._loaded: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()

    def download(self, timeout: float) -> None:
        with self._server.wait(self._name, newer_than=self._newest[0], timeout=timeout) as weights:
            self._newest = weights.version, weights.fetch().unflatten_keys()  # For a state dict.
        if self._receipt is not None:
            self._server.put(self._receipt, {"version": self._newest[0]}, ttl=_RECEIPT_SECONDS)

    def run(self) -> None:
        try:
            while not self.stop.is_set():
                with contextlib.suppress(DeadlineExceededError):
                    self.download(_PATIENCE_SECONDS)
        except Error as error:
            self._failure = error

    def load_into(self, model: torch.nn.Module) -> None:
        if self._failure is not None and not self.stop.is_set():
            raise Error(f"cannot receive the weights {self._name!r}") from self._failure
        version, weights = self._newest
        if weights is not None and self._loaded.get(model) != version:
            # A collector sends its workers a policy without memory behind its tensors.
            is_hollow = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
            self._strategy.apply_weights(model, weights, inplace=not is_hollow)
            self._loaded[model] = version

    def hook(self) -> Any:
        """A function, because `deepcopy` would copy a method's object."""
        return lambda model, _: self.load_into(model)
