"""Clients for addresses."""

import functools
from collections.abc import Sequence
from typing import Any

import replay_core as rc

Service = rc.Client | str | Sequence[str]


def as_client(service: Service) -> rc.Client:
    """The client itself, or that of an address.

    Ops and datasets have no `close`, so those that name one address share a client, and with it their leases.
    """
    if isinstance(service, rc.Client):
        return service
    address = tuple(service) if isinstance(service, list) else service
    try:
        hash(address)
    except TypeError:
        return rc.connect(service)  # which says what is wrong with it
    return _connect(address)


@functools.lru_cache(maxsize=32)
def _connect(address: Any) -> rc.Client:
    return rc.connect(address)
