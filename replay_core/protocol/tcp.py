"""What both ends of a direct TCP connection do before its greeting.

Behind a port mapping, the port that a server names may be a stranger's. So the token never goes there. The greeting
over gRPC gives a secret, and each end proves that it has it, the server first.
"""

import contextlib
import hmac
import secrets
import socket

from replay_core.protocol.channel import Channel, Watch

SECRET_BYTES = 32
_NONCE_BYTES = 32
_MAX_MESSAGE_BYTES = 64
# A peer that vanishes is given up after 30 s, as over gRPC. Each system has some of these names.
_KEEP_ALIVE = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPALIVE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 4,
    "TCP_USER_TIMEOUT": 30_000,
}


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        with contextlib.suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def challenge_server(channel: Channel, secret: bytes, watch: Watch) -> str | None:
    """The client's proof, which takes the token's place in its greeting; None if the peer lacks the secret."""
    ours = secrets.token_bytes(_NONCE_BYTES)
    channel.send(ours, (), watch)
    reply, _ = channel.receive(_MAX_MESSAGE_BYTES, watch)
    nonces = ours + reply[:_NONCE_BYTES]
    if not hmac.compare_digest(reply[_NONCE_BYTES:], _proof(secret, b"server", nonces)):
        return None
    return _proof(secret, b"client", nonces).hex()


def answer_challenge(channel: Channel, secret: bytes, watch: Watch) -> str:
    """For the server. Returns the proof that the client must bring."""
    theirs, _ = channel.receive(_NONCE_BYTES, watch)
    ours = secrets.token_bytes(_NONCE_BYTES)
    channel.send(ours + _proof(secret, b"server", theirs + ours), (), watch)
    return _proof(secret, b"client", theirs + ours).hex()


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")
