"""How a client's token gets to another process, and stays out of files.

A pickle cannot know where it is going. So it gets the token only from the picklers listed here, which send to other
processes. Any other pickle holds a random reference, which means something only in this process and its forks.
"""

import inspect
import secrets

from replay_core.protocol.credentials import find_token

_SENDERS = {  # module and function
    ("multiprocessing.reduction", "dump"),  # a new process's arguments
    ("multiprocessing.reduction", "dumps"),  # queues, pipes and pools
    ("joblib.externals.loky.backend.reduction", "dump"),
    ("torch.distributed.distributed_c10d", "_object_to_tensor"),
    ("ray._private.serialization", "serialize"),  # arguments, results and `ray.put`
    ("ray.remote_function", "_remote"),  # what a task's function refers to
    ("ray._private.function_manager", "export_actor_class"),
    ("ray.tune.registry", "register"),
    ("ray.util.client.client_pickler", "dumps_from_client"),
}
_references: dict[str, str] = {}  # by token


def for_pickle(token: str | None) -> tuple[str | None, str | None]:
    """The token or the reference to it, whichever the pickle that is being written may hold."""
    if token is None or _is_being_sent():
        return token, None
    return None, _references.setdefault(token, secrets.token_hex(8))


def from_pickle(token: str | None, reference: str | None) -> str | None:
    """The pickle's own token; or else that of the environment; or else the one that this process left out of it."""
    return find_token(token) or next((left for left, each in _references.copy().items() if each == reference), None)


def _is_being_sent() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _SENDERS:
            return True
        frame = frame.f_back
    return False
