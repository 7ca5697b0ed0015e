"""The peers, each a process of its own. Run as a program, this is the Flight server."""

import contextlib
import socket
import struct
import sys
import tempfile

import numpy as np
import pyarrow as pa
from pyarrow import flight

from tdserve._codec._buffers import allocate
from tests.benchmarks.programs import HOST, server
from tests.support.processes import free_port

_HEAD = struct.Struct("<q56x")


@contextlib.contextmanager
def redis_server(sync_policy=None):
    """Yields its port. It saves to disk only with a policy for its append-only file."""
    port = free_port()
    flags = ["--bind", HOST, "--port", str(port), "--save", ""]
    flags += ["--appendonly", "yes", "--appendfsync", sync_policy] if sync_policy else []
    flags += ["--protected-mode", "no"]  # Which refuses the other namespace. `--bind` is the guard.
    with (
        tempfile.TemporaryDirectory() as folder,
        server("redis-server", *flags, "--dir", folder, ready="Ready to accept"),
    ):
        yield port


class RawSocket:
    """A client of the server in raw_socket.cc."""

    def __init__(self, port, piece_bytes):
        self._piece_bytes = piece_bytes
        self._socket = socket.create_connection((HOST, int(port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(_HEAD.pack(piece_bytes))

    def put(self, array):
        self._socket.sendall(_HEAD.pack(array.nbytes))
        for start in range(0, array.nbytes, self._piece_bytes):
            self._socket.sendall(array.data[start : start + self._piece_bytes])
        self._socket.recv(_HEAD.size, socket.MSG_WAITALL)

    def get(self):
        self._socket.sendall(_HEAD.pack(0))
        array = allocate(*_HEAD.unpack(self._socket.recv(_HEAD.size, socket.MSG_WAITALL)))
        rest = array.data
        while rest:
            rest = rest[self._socket.recv_into(rest[: self._piece_bytes], 0, socket.MSG_WAITALL) :]
        return array


class Flight:
    """One array of bytes, sent in record batches of `batch_bytes`."""

    def __init__(self, port, batch_bytes):
        self._client = flight.connect(f"grpc://{HOST}:{port}")
        self._batch_bytes = batch_bytes
        self._name = str(batch_bytes).encode()

    def put(self, array):
        table = pa.table({"x": array})
        writer, _ = self._client.do_put(
            flight.FlightDescriptor.for_command(self._name), table.schema
        )
        with writer:
            writer.write_table(table, max_chunksize=self._batch_bytes)
        self._size = array.size

    def get(self):
        """Returns one writable array, as a tensor needs, from Arrow's own memory pool."""
        array, position = np.frombuffer(pa.allocate_buffer(self._size), np.uint8), 0
        for chunk in self._client.do_get(flight.Ticket(self._name)):
            part = chunk.data.column(0).to_numpy()
            array[position : position + part.size] = part
            position += part.size
        return array


class FlightServer(flight.FlightServerBase):
    def __init__(self):
        super().__init__(f"grpc://{HOST}:0")
        self._tables = {}

    def do_put(self, _context, descriptor, reader, _writer):
        self._tables[descriptor.command] = reader.read_all()

    def do_get(self, _context, ticket):
        return flight.RecordBatchStream(self._tables[ticket.ticket])


def flight_server():
    return server(sys.executable, "-m", __name__)


if __name__ == "__main__":
    own = FlightServer()
    print("listening on", own.port, flush=True)
    own.serve()
