"""Who may talk to a server: tokens, TLS files, and the rule for listening beyond loopback."""

import base64
import contextlib
import functools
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
_CERTIFICATE = re.compile(rb"-----BEGIN (?:\w+ )?CERTIFICATE-----([^-]+)-----END (?:\w+ )?CERTIFICATE-----")
# How a certificate names the kinds of key for which gRPC's clients take a handshake's signature, in DER.
_USABLE_KEYS = (
    bytes.fromhex("06092a864886f70d010101"),  # RSA
    bytes.fromhex("06072a8648ce3d020106082a8648ce3d030107"),  # ECDSA on P-256
    bytes.fromhex("06072a8648ce3d020106052b81040022"),  # ECDSA on P-384
)


def check_token(token: str | None) -> None:
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,4096}", token)):
        raise InvalidInputError("a token must be 1 to 4096 ASCII characters, without spaces or line breaks")


class Gate:
    """Checks tokens. It keeps only a digest, so comparing takes the same time whatever the token's length."""

    def __init__(self, token: str | None) -> None:
        check_token(token)
        self._digest = None if token is None else _digest(token)
        self.refusals = 0
        self._noticed = -math.inf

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
    if tls is False:
        return None
    if tls is True:
        paths = ssl.get_default_verify_paths()
        roots = _system_roots(paths.cafile, paths.capath, os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"))
        return grpc.ssl_channel_credentials(roots or None)
    return grpc.ssl_channel_credentials(read_pem("tls", tls))


@functools.lru_cache(maxsize=1)
def _system_roots(file: str | None, folder: str | None, grpc_file: str | None) -> bytes:
    """The authorities that Python's `ssl` trusts, and any named for gRPC. Given none, gRPC uses a list of its own.

    A context lists neither its folder nor a server's self-signed certificate, so the files are read too.
    """
    stored = ssl.create_default_context().get_ca_certs(binary_form=True)  # on Windows, from the system's stores
    texts = [ssl.DER_cert_to_PEM_cert(each).encode() for each in stored]
    paths = [Path(name) for name in (file, grpc_file) if name]
    if folder is not None:
        paths += sorted(Path(folder).glob("????????.[0-9]*"))  # OpenSSL finds them by a hash
    for path in paths:
        with contextlib.suppress(OSError):
            texts.append(path.read_bytes())
    unique = {b"".join(match[1].split()): match[0] for text in texts for match in _CERTIFICATE.finditer(text)}
    return b"\n".join(unique.values())


class Identity:
    """A server's certificate and key, checked here because gRPC gives no reason, or lets every handshake fail."""

    def __init__(self, cert: PathLike | None, key: PathLike | None) -> None:
        if cert is None or key is None:
            raise InvalidInputError("TLS needs both tls_cert and tls_key")
        self._cert = read_pem("tls_cert", cert)
        self._key = read_pem("tls_key", key)
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            self.context.load_cert_chain(cert, key, password="")
        except ssl.SSLError as error:
            raise InvalidInputError(
                f"tls_cert and tls_key must be a certificate and its private key, without a password: {error}"
            ) from None
        own = _CERTIFICATE.search(self._cert)
        if own is None or not any(kind in base64.b64decode(own[1]) for kind in _USABLE_KEYS):
            raise InvalidInputError(
                f"no client could connect with the kind of key in {cert}: gRPC takes RSA, and ECDSA on P-256 or P-384, "
                "but not Ed25519, P-521 or others"
            )

    def credentials(self) -> Any:
        return grpc.ssl_server_credentials([(self._key, self._cert)])
