"""A loopback proxy that can lose a reply."""

import contextlib
import os
import select
import socket
import threading

_HOST = "127.0.0.2"  # On another loopback address it can have the server's own ports.


class LossyProxy:
    """Once `lose_when()` is true, the server's next bytes are dropped with their connection.

    It stands before gRPC and the direct lanes, and before the shared ones if theirs is a file.
    """

    def __init__(self, server, with_lanes=True):
        self.address = server.address.replace("127.0.0.1", _HOST)
        self.lose_when = None
        self.after_loss = lambda: None
        self.losses = 0
        self._deciding = threading.Lock()
        self._listeners = []
        self._forward(server.address)
        if not with_lanes:
            return
        self._forward(server.side_address("direct lanes"))
        path = server.side_address("shared lanes").removeprefix("unix:")
        if not path.startswith("@"):
            os.rename(path, f"{path}-behind")
            self._listen(socket.AF_UNIX, path, f"{path}-behind")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _forward(self, address):
        port = int(address.rpartition(":")[2])
        self._listen(socket.AF_INET, (_HOST, port), ("127.0.0.1", port))

    def _listen(self, family, address, target):
        listener = socket.create_server(address, family=family)
        self._listeners.append(listener)
        threading.Thread(target=self._accept, args=(listener, target), daemon=True).start()

    def _accept(self, listener, target):
        with contextlib.suppress(OSError):
            while True:
                client = listener.accept()[0]
                threading.Thread(target=self._relay, args=(client, target), daemon=True).start()

    def _should_lose(self):
        with self._deciding:  # Or two connections could both take the one loss.
            if self.lose_when is None or not self.lose_when():
                return False
            self.lose_when = None
            self.losses += 1
            return True

    def _relay(self, client, target):
        with contextlib.suppress(OSError), client, socket.socket(client.family) as server:
            server.connect(target)
            while True:
                source = select.select([client, server], [], [])[0][0]
                data, files, *_ = socket.recv_fds(source, 1 << 20, 1)
                if source is server and self._should_lose():
                    self.after_loss()
                    return
                if not data:
                    return
                sink = server if source is client else client
                if files:  # A shared lane's memory, which comes with its greeting.
                    socket.send_fds(sink, [data], files)
                    os.close(files[0])
                else:
                    sink.sendall(data)
