"""What both ends compute in a greeting. `replay.proto` has its messages.

The token never crosses the wire. The client proves that it has it, over a random number from each end, so a recorded
proof is of no use on another connection.

The port or socket that a server names may lead to another program. So the first greeting, over gRPC, gives a secret,
and on those connections the server must prove that it has it before the client proves anything.
"""

import hmac

from replay_core.errors import InvalidInputError

PROTOCOL = 2
NONCE_BYTES = 32
SECRET_BYTES = 32


def server_proof(secret: bytes, nonces: bytes) -> bytes:
    """It leaves the token out: anyone can ask for this proof, and could then try guesses against it."""
    return hmac.digest(secret, b"server" + nonces, "sha256")


def client_proof(secret: bytes, token: str | None, nonces: bytes) -> bytes:
    """`secret` is empty over gRPC."""
    return hmac.digest(secret + (token or "").encode(), b"client" + nonces, "sha256")


def protocol_mismatch(of_server: int, of_client: int) -> InvalidInputError:
    return InvalidInputError(
        f"the server speaks protocol {of_server} and the client protocol {of_client}: "
        "install the same release of replay-core on both"
    )
