"""Tokens and TLS files as both ends read them, and the authorities that a client trusts."""

import contextlib
import functools
import ipaddress
import os
import re
import ssl
from pathlib import Path
from typing import Any

from replay_core.errors import InvalidInputError
from replay_core.protocol.runtime import grpc

PathLike = str | os.PathLike[str]
TOKEN_VARIABLE = "REPLAY_CORE_TOKEN"
CERTIFICATE = re.compile(rb"-----BEGIN (?:\w+ )?CERTIFICATE-----([^-]+)-----END (?:\w+ )?CERTIFICATE-----")


def find_token(given: str | None) -> str | None:
    """The token that was given or, without one, that of the environment."""
    token = given
    source = "a token"
    if given is None and TOKEN_VARIABLE in os.environ:
        token = os.environ[TOKEN_VARIABLE].strip()
        source = f"the token in {TOKEN_VARIABLE}"
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,4096}", token)):
        raise InvalidInputError(f"{source} must be 1 to 4096 ASCII characters, without spaces or line breaks")
    return token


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
    return grpc.ssl_channel_credentials(_roots(tls) or None)


def client_context(tls: bool | PathLike) -> ssl.SSLContext:
    """The same trust, for direct TCP."""
    return _context_of(_roots(tls))


@functools.lru_cache(maxsize=4)
def _context_of(roots: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    for match in CERTIFICATE.finditer(roots):
        with contextlib.suppress(ssl.SSLError, ValueError):  # gRPC too passes over one that it cannot read
            context.load_verify_locations(cadata=match[0].decode())
    return context


def _roots(tls: bool | PathLike) -> bytes:
    if not isinstance(tls, bool):
        return read_pem("tls", tls)
    paths = ssl.get_default_verify_paths()
    return _system_roots(paths.cafile, paths.capath, os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"))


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
    unique = {b"".join(match[1].split()): match[0] for text in texts for match in CERTIFICATE.finditer(text)}
    return b"\n".join(unique.values())
