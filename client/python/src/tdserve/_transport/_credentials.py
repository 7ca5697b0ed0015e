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

    @classmethod
    def of(
        cls,
        tls: bool,
        ca_file: File,
        cert_file: File,
        key_file: File,
        token_file: File,
        token: str | None,
    ) -> "Credentials":
        """Fills what is not given from the variables."""
        return cls(
            tls or os.environ.get("TDSERVE_TLS", "").lower() not in ("", "0", "false"),
            _absolute(ca_file or os.environ.get("TDSERVE_CA_FILE")),
            _absolute(cert_file or os.environ.get("TDSERVE_CERT_FILE")),
            _absolute(key_file or os.environ.get("TDSERVE_KEY_FILE")),
            _absolute(token_file),
            token,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Credentials, (self.tls, self.ca_file, self.cert_file, self.key_file, self.token_file)

    def headers(self) -> tuple[tuple[str, str], ...]:
        text, file = self.token, self.token_file
        if not text and not file:
            text, file = os.environ.get("TDSERVE_TOKEN"), os.environ.get("TDSERVE_TOKEN_FILE")
        if text and file:
            raise ValueError("give a token or a token file, not both")
        if file:
            text = Path(file).read_text("utf-8-sig", "replace")
        elif not text:
            return ()
        token, source = text.strip(), file or "the token"
        if not token or not all("!" <= character <= "~" for character in token):
            raise ValueError(f"{source}: expected one word of visible ASCII, and nothing else")
        return (("authorization", f"Bearer {token}"),)

    @property
    def uses_tls(self) -> bool:
        return self.tls or any([self.ca_file, self.key_file, self.cert_file])

    def for_channel(self) -> grpc.ChannelCredentials | None:
        """Returns None without TLS."""
        files = [self.ca_file, self.key_file, self.cert_file]
        return grpc.ssl_channel_credentials(*map(_pem, files)) if self.uses_tls else None

    def check(self) -> None:
        """Raises what a first call would, without starting gRPC."""
        self.headers()
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("cert_file and key_file must be given together")
        for file in (self.ca_file, self.key_file, self.cert_file):
            _pem(file)


def _absolute(file: File) -> str | None:
    """A worker process may have another working directory."""
    return os.path.abspath(file) if file else None


def _pem(file: str | None) -> bytes | None:
    content = None if file is None else Path(file).read_bytes()
    if content is not None and b"-----BEGIN " not in content:
        raise ValueError(f"{file}: not a PEM file")
    return content
