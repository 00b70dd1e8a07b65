"""Who may talk to a server: tokens, TLS files, and the rule for listening beyond loopback."""

import hashlib
import hmac
import ipaddress
import math
import os
import re
import ssl
import time
from pathlib import Path
from typing import Any

from replay_core.errors import InvalidInputError, log
from replay_core.transport.runtime import grpc

PathLike = str | os.PathLike[str]
_SECONDS_BETWEEN_NOTICES = 10.0


def check_token(token: str | None) -> None:
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,4096}", token)):
        raise InvalidInputError("a token must be 1 to 4096 ASCII characters, without spaces or line breaks")


class Gate:
    """Checks tokens. It keeps only a digest, so comparing takes the same time whatever the token's length."""

    def __init__(self, token: str | None) -> None:
        check_token(token)
        self._digest = None if token is None else _digest(token)
        self.refusals, self._noticed = 0, -math.inf

    def accepts(self, token: str, peer: str) -> bool:
        if self._digest is None or hmac.compare_digest(_digest(token), self._digest):
            return True
        self.refusals += 1
        if time.monotonic() - self._noticed >= _SECONDS_BETWEEN_NOTICES:
            self._noticed = time.monotonic()
            log.warning("refused %s for a wrong or missing token (%d refusals so far)", peer, self.refusals)
        return False

    def accepts_header(self, authorization: str, peer: str) -> bool:
        scheme, _, token = authorization.partition(" ")
        return self.accepts(token if scheme.lower() == "bearer" else "", peer)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="backslashreplace")).digest()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_pem(name: str, path: PathLike) -> bytes:
    if not isinstance(path, (str, os.PathLike)) or "-----BEGIN" in str(path):  # never repeat what may be a key
        raise InvalidInputError(f"{name} must be the path of a PEM file")
    try:
        data = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot read {name}: {error}") from None
    if b"-----BEGIN" not in data:
        raise InvalidInputError(f"{name} must be a PEM file, and {path} is none")
    return data


def channel_credentials(tls: bool | PathLike) -> Any:
    """What a client trusts, for the `tls` option of `connect`. None means no TLS."""
    if isinstance(tls, bool):
        return grpc.ssl_channel_credentials() if tls else None
    return grpc.ssl_channel_credentials(read_pem("tls", tls))


class Identity:
    """A server's certificate and key, checked here because gRPC would only report that it cannot listen."""

    def __init__(self, cert: PathLike | None, key: PathLike | None) -> None:
        if cert is None or key is None:
            raise InvalidInputError("TLS needs both tls_cert and tls_key")
        self.cert, self.key = read_pem("tls_cert", cert), read_pem("tls_key", key)
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            self.context.load_cert_chain(cert, key, password="")
        except ssl.SSLError as error:
            raise InvalidInputError(
                f"tls_cert and tls_key must be a certificate and its private key, without a password: {error}"
            ) from None
