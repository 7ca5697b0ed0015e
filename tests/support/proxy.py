"""A loopback TCP proxy that can lose a reply."""

import contextlib
import select
import socket
import threading


class LossyProxy:
    """Once `lose_when()` is true, the server's next bytes are dropped with their connection."""

    def __init__(self, server_address):
        host, port = server_address.split(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.lose_when = None
        self.after_loss = lambda: None
        self.losses = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._relay, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _relay(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(1 << 20)
                if source is server and self.lose_when is not None and self.lose_when():
                    self.lose_when = None
                    self.losses += 1
                    self.after_loss()
                    return
                if not data:
                    return
                (server if source is client else client).sendall(data)
