"""The peers, each a process of its own on loopback. Run as a program, this is the Flight server."""

import contextlib
import socket
import struct
import subprocess
import sys
import tempfile

import numpy as np
import pyarrow as pa
from pyarrow import flight

from tdserve._codec._buffers import allocate
from tests.support.processes import free_port


@contextlib.contextmanager
def process(*command, ready="listening on "):
    """Yields the rest of the line that says that it is ready."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as running:
        try:
            yield next(line for line in running.stdout if ready in line).partition(ready)[2].strip()
        finally:
            running.terminate()


@contextlib.contextmanager
def redis_server():
    """Yields its port. It never saves to disk."""
    port = free_port()
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--appendonly", "no"]
    with (
        tempfile.TemporaryDirectory() as folder,
        process("redis-server", *flags, "--dir", folder, ready="Ready to accept"),
    ):
        yield port


class RawSocket:
    """A client of the server in raw_socket.cc."""

    def __init__(self, port):
        self._socket = socket.create_connection(("127.0.0.1", int(port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def put(self, array):
        self._socket.sendall(struct.pack("<q", array.nbytes))
        self._socket.sendall(array.data)
        self._socket.recv(8, socket.MSG_WAITALL)

    def get(self):
        self._socket.sendall(struct.pack("<q", 0))
        array = allocate(*struct.unpack("<q", self._socket.recv(8, socket.MSG_WAITALL)))
        rest = array.data
        while rest:
            rest = rest[self._socket.recv_into(rest, 0, socket.MSG_WAITALL) :]
        return array


class Flight:
    """One array of bytes, sent in record batches of `batch_bytes`."""

    def __init__(self, port, batch_bytes):
        self._client = flight.connect(f"grpc://127.0.0.1:{port}")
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
        super().__init__("grpc://127.0.0.1:0")
        self._tables = {}

    def do_put(self, _context, descriptor, reader, _writer):
        self._tables[descriptor.command] = reader.read_all()

    def do_get(self, _context, ticket):
        return flight.RecordBatchStream(self._tables[ticket.ticket])


def flight_server():
    return process(sys.executable, __file__)


if __name__ == "__main__":
    server = FlightServer()
    print("listening on", server.port, flush=True)
    server.serve()
