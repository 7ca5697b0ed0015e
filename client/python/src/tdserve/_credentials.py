"""Tokens and TLS. No error shows a token."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import grpc

File: TypeAlias = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Credentials:
    """Pickled without its token: another process reads the files, or the variable, for itself."""

    tls: bool = False
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    token_file: str | None = None
    token: str | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Credentials, (self.tls, self.ca_file, self.cert_file, self.key_file, self.token_file)

    def headers(self) -> tuple[tuple[str, str], ...]:
        if self.token is not None and self.token_file is not None:
            raise ValueError("token and token_file exclude each other")
        if self.token_file is not None:
            source, text = self.token_file, Path(self.token_file).read_text("utf-8-sig", "replace")
        elif self.token is not None:
            source, text = "the token", self.token
        elif not (text := os.environ.get(source := "TDSERVE_TOKEN", "")):
            return ()
        token = text.strip()
        if not token or not all("!" <= character <= "~" for character in token):
            raise ValueError(f"{source}: expected one word of visible ASCII, and nothing else")
        return (("authorization", f"Bearer {token}"),)

    def for_channel(self) -> grpc.ChannelCredentials | None:
        """Returns None without TLS."""
        files = [self.ca_file, self.key_file, self.cert_file]
        return grpc.ssl_channel_credentials(*map(_pem, files)) if self.tls or any(files) else None

    def check(self) -> None:
        """Raises what a first call would, without starting gRPC."""
        self.headers()
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("cert_file and key_file must be given together")
        for file in (self.ca_file, self.key_file, self.cert_file):
            _pem(file)


def absolute(file: File) -> str | None:
    """A worker process may have another working directory."""
    return None if file is None else os.path.abspath(file)


def _pem(file: str | None) -> bytes | None:
    content = None if file is None else Path(file).read_bytes()
    if content is not None and b"-----BEGIN " not in content:
        raise ValueError(f"{file}: not a PEM file")
    return content
