"""How a server checks its clients' tokens, and proves who it is."""

import base64
import hashlib
import hmac
import math
import ssl
import time
from typing import Any

from replay_core.errors import InvalidInputError, log
from replay_core.protocol.credentials import CERTIFICATE, PathLike, check_token, read_pem
from replay_core.protocol.runtime import grpc

_SECONDS_BETWEEN_NOTICES = 10.0
# How a certificate names the kinds of key for which gRPC's clients take a handshake's signature, in DER.
_USABLE_KEYS = (
    bytes.fromhex("06092a864886f70d010101"),  # RSA
    bytes.fromhex("06072a8648ce3d020106082a8648ce3d030107"),  # ECDSA on P-256
    bytes.fromhex("06072a8648ce3d020106052b81040022"),  # ECDSA on P-384
)


class TokenChecker:
    """Checks tokens. It keeps only a digest, so comparing takes the same time whatever the token's length."""

    def __init__(self, token: str | None) -> None:
        check_token(token)
        self._digest = None if token is None else _digest(token)
        self.refusals = 0
        self._noticed = -math.inf

    def accepts(self, token: str, peer: str) -> bool:
        if self._digest is None or hmac.compare_digest(_digest(token), self._digest):
            return True
        self._note_refusal(peer)
        return False

    def accepts_proof(self, given: str, expected: str, peer: str) -> bool:
        """For direct TCP, where a proof stands for the token."""
        if hmac.compare_digest(_digest(given), _digest(expected)):
            return True
        self._note_refusal(peer)
        return False

    def _note_refusal(self, peer: str) -> None:
        self.refusals += 1
        if time.monotonic() - self._noticed >= _SECONDS_BETWEEN_NOTICES:
            self._noticed = time.monotonic()
            log.warning("refused %s for a wrong or missing token (%d refusals so far)", peer, self.refusals)

    def accepts_header(self, authorization: str, peer: str) -> bool:
        scheme, _, token = authorization.partition(" ")
        return self.accepts(token if scheme.lower() == "bearer" else "", peer)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="backslashreplace")).digest()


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
        own = CERTIFICATE.search(self._cert)
        if own is None or not any(kind in base64.b64decode(own[1]) for kind in _USABLE_KEYS):
            raise InvalidInputError(
                f"no client could connect with the kind of key in {cert}: gRPC takes RSA, and ECDSA on P-256 or P-384, "
                "but not Ed25519, P-521 or others"
            )

    def credentials(self) -> Any:
        return grpc.ssl_server_credentials([(self._key, self._cert)])
