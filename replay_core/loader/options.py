"""A loader's options, declared once for `Client.loader` and every adapter."""

from collections.abc import Callable, Mapping
from typing import TypedDict

from replay_core.errors import InvalidInputError
from replay_core.limits import check_int
from replay_core.spec.options import unknown_option
from replay_core.spec.selectors import Selector
from replay_core.spec.views import View

Tables = str | Mapping[str, float | Callable[[int], float]] | Callable[[int], Mapping[str, float]]
"""What a loader draws from: a table's name, or a dict of names and their shares.

Each share, or the whole dict, may be a function of the batch count.
"""


class LoaderOptions(TypedDict, total=False):
    """The keywords of `Client.loader`. An adapter takes them as `**options: Unpack[LoaderOptions]` and passes them on.

    Attributes:
        beta: The exponent of the importance weights: a number, 0.4 by default, or a function of the batch count.
        normalize: As for `sample`: "batch", the default, or "table".
        prefetch: Whether to read one batch ahead. By default it does from 256 KiB a batch, or from 4 MiB if the service
            is embedded or on loopback. Past 4,096 rows these sizes grow in proportion. Smaller batches, and small rows,
            are quickest in one round trip.
        max_lag: A batch need not reflect this loader's last `max_lag` updates, so it need not wait for them.
        num_batches: How many batches to give. By default there is no end.
        start_step: Where the batch count starts. With `epochs`, that many batches are left out.
        timeout: Seconds for each batch, and for `ack`, `nack`, `renew`, `flush` and `close`. By default there is no
            limit.
        epochs: Instead of sampling, make this many shuffled passes over the table; `math.inf` for no end.
        drop_last: With `epochs`, leave out an epoch's short last batch.
        seed: With `epochs`, fixes the order.
        lease: As for `sample`. The loader has its own `ack`, `nack` and `renew`.
        view: For tables of `Steps`: a view, or a function of the batch count that gives one.
        sampler: As for `sample`, or a function of the batch count that gives one.
        pad: Items of different lengths are padded with zeros to the longest. False raises `SignatureError`.
        packed: Give each field whose length may vary as a `Ragged`, in place of padding it.
    """

    beta: float | Callable[[int], float]
    normalize: str
    prefetch: bool | int | None
    max_lag: int
    num_batches: int | None
    start_step: int
    timeout: float | None
    epochs: float | None
    drop_last: bool
    seed: int | None
    lease: float | None
    view: View | Callable[[int], View] | None
    sampler: Selector | Callable[[int], Selector] | None
    pad: bool
    packed: bool


DEFAULTS: LoaderOptions = {
    "beta": 0.4,
    "normalize": "batch",
    "prefetch": None,
    "max_lag": 0,
    "num_batches": None,
    "start_step": 0,
    "timeout": None,
    "epochs": None,
    "drop_last": False,
    "seed": None,
    "lease": None,
    "view": None,
    "sampler": None,
    "pad": True,
    "packed": False,
}
_HINTS = {
    "n_step": "write view=rc.Transitions(n_step=3, gamma=0.99)",
    "gamma": "write view=rc.Transitions(n_step=3, gamma=0.99)",
    "alpha": "write sampler=rc.Prioritized(exponent=0.6), here or in the table",
}


def check_options(given: LoaderOptions) -> LoaderOptions:
    """Every option, unless some exclude each other. An unknown name raises `TypeError`, as an unknown keyword does."""
    for name in given:
        if name not in DEFAULTS:
            raise unknown_option("a loader", name, DEFAULTS, _HINTS)
    options: LoaderOptions = {**DEFAULTS, **given}
    if options["epochs"] is None:
        if options["drop_last"] or options["seed"] is not None:
            raise InvalidInputError("drop_last and seed go with epochs=; sampling is seeded by the table")
    elif options["lease"] is not None:
        raise InvalidInputError("lease= goes with sampling; epochs= reads items without taking them")
    elif options["sampler"] is not None:
        raise InvalidInputError("sampler= goes with sampling; epochs= gives every item once")
    if options["prefetch"] is not None and not isinstance(options["prefetch"], bool):
        options["prefetch"] = check_int("prefetch", options["prefetch"], 0) > 0
    return options
