"""What both ends compute in a greeting, and how a server refuses. `replay.proto` has its messages.

The token never crosses the wire. The client proves that it has it, over a random number from each end, so a recorded
proof is of no use on another connection.

The port or socket that a server names may lead to another program. So the first greeting, over gRPC, gives a secret,
and on those connections the server must prove that it has it before the client proves anything.
"""

import hmac
from typing import Any

from google.protobuf.message import DecodeError

from replay_core import errors
from replay_core.errors import InvalidInputError, OutOfMemoryError, ReplayError
from replay_core.protocol.channel import Payload
from replay_core.protocol.schema import Reply

PROTOCOL = 3
NONCE_BYTES = 32
SECRET_BYTES = 32


def server_proof(secret: bytes, nonces: bytes) -> bytes:
    """Proof that a server has the secret.

    It leaves the token out: anyone can ask for this proof, and could then try guesses against it.
    """
    return hmac.digest(secret, b"server" + nonces, "sha256")


def client_proof(secret: bytes, token: str | None, nonces: bytes) -> bytes:
    """Proof that a client has the secret and the token. Over gRPC, `secret` is empty."""
    return hmac.digest(secret + (token or "").encode(), b"client" + nonces, "sha256")


def protocol_mismatch(of_server: int, of_client: int) -> InvalidInputError:
    return InvalidInputError(
        f"the server speaks protocol {of_server} and the client protocol {of_client}: "
        "install the same release of replay-core on both"
    )


def parse(cls: Any, message: bytes) -> Any:
    """A message of one of the classes in `schema.py`."""
    try:
        return cls.FromString(message)
    except (DecodeError, UnicodeError) as error:
        raise InvalidInputError(f"malformed {cls.__name__.lower()}: {error}") from None


def refusal(error: ReplayError | MemoryError) -> tuple[bytes, Payload]:
    """The reply that tells a client of an error, in a greeting or later."""
    if not isinstance(error, ReplayError):
        error = OutOfMemoryError(f"the server is out of memory: {error}")
    public = next(cls for cls in type(error).__mro__ if getattr(errors, cls.__name__, None) is cls)
    described = {"kind": public.__name__, "message": str(error)[: 2**20].encode(errors="replace").decode()}
    return Reply(protocol=PROTOCOL, error=described).SerializeToString(), ()


def error_of(reply: Any) -> ReplayError:
    cls = getattr(errors, reply.error.kind, None)
    return (cls if isinstance(cls, type) and issubclass(cls, ReplayError) else ReplayError)(reply.error.message)
