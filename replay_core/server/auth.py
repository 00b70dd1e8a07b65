"""How a server checks its clients' tokens, and proves who it is."""

import base64
import hashlib
import hmac
import math
import ssl
import time

from replay_core.errors import InvalidInputError, log
from replay_core.protocol.credentials import CERTIFICATE, PathLike, find_token, is_loopback, read_pem
from replay_core.protocol.greeting import client_proof

KeyPair = tuple[bytes, bytes]  # a private key and its certificate chain, in PEM
REFUSED_MONITOR = (
    "send 'Authorization: Bearer' and the monitoring token, which is the SHA-256 of 'monitor:TOKEN' in hex. "
    "The token itself is accepted only over TLS or loopback"
)
_SECONDS_BETWEEN_NOTICES = 10.0
# How a certificate names the kinds of key for which gRPC's clients take a handshake's signature, in DER.
_USABLE_KEYS = (
    bytes.fromhex("06092a864886f70d010101"),  # RSA
    bytes.fromhex("06072a8648ce3d020106082a8648ce3d030107"),  # ECDSA on P-256
    bytes.fromhex("06072a8648ce3d020106052b81040022"),  # ECDSA on P-384
)


class TokenChecker:
    """Checks that a peer has the server's token, in constant time, and counts those that do not."""

    def __init__(self, token: str | None) -> None:
        self._token = find_token(token)
        self.has_token = self._token is not None
        self.refusals = 0
        self._noticed = -math.inf

    def accepts_proof(self, proof: bytes, secret: bytes, nonces: bytes, peer: str) -> bool:
        if hmac.compare_digest(proof, client_proof(secret, self._token, nonces)):
            return True
        self._note_refusal(peer)
        return False

    def accepts_monitor(self, authorization: str, host: str, has_tls: bool) -> bool:
        """Whether to answer a health probe or a scraper, which can send a header but cannot answer a challenge.

        They bring the monitoring token, which opens nothing else. The token itself passes only where it is safe.
        """
        if self._token is None:
            return True
        accepted = [_digest(f"monitor:{self._token}").hex()]
        if has_tls or is_loopback(host):
            accepted.append(self._token)
        scheme, _, given = authorization.partition(" ")
        if scheme.lower() == "bearer" and any(hmac.compare_digest(_digest(given), _digest(each)) for each in accepted):
            return True
        self._note_refusal(host)
        return False

    def _note_refusal(self, peer: str) -> None:
        self.refusals += 1
        if time.monotonic() - self._noticed >= _SECONDS_BETWEEN_NOTICES:
            self._noticed = time.monotonic()
            log.warning("refused %s for a wrong or missing token (%d refusals so far)", peer, self.refusals)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="backslashreplace")).digest()


def load_tls(cert: PathLike | None, key: PathLike | None) -> tuple[ssl.SSLContext, KeyPair]:
    """A server's certificate and key, as a context for its own sockets and as gRPC takes them.

    They are checked here, because gRPC gives no reason, or lets every handshake fail.
    """
    if cert is None or key is None:
        raise InvalidInputError("TLS needs both tls_cert and tls_key")
    chain = read_pem("tls_cert", cert)
    private_key = read_pem("tls_key", key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise InvalidInputError(
            f"tls_cert and tls_key must be a certificate and its private key, without a password: {error}"
        ) from None
    own = CERTIFICATE.search(chain)
    if own is None or not any(kind in base64.b64decode(own[1]) for kind in _USABLE_KEYS):
        raise InvalidInputError(
            f"no client could connect with the kind of key in {cert}: gRPC takes RSA, and ECDSA on P-256 or P-384, "
            "but not Ed25519, P-521 or others"
        )
    return context, (private_key, chain)
