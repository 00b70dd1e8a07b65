"""Shards as Ray actors. Ray starts, places and restarts them; their data never passes through it."""

import atexit
import contextlib
import os
import secrets
import warnings
from collections.abc import Iterable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import replay_core as rc
from replay_core import exiting
from replay_ray._locating import NAMESPACE, ShardAddress
from replay_ray._shard import ShardActor, free_port
from replay_ray._splitting import part_of

MAX_SHARDS = 128
# One byte of memory, because Ray ignores the soft affinity of an actor that asks for nothing and places it at random.
_ACTOR_DEFAULTS = {"num_cpus": 0, "memory": 1, "max_restarts": -1}
_running: "set[Service]" = set()  # Ray ends an actor with its last handle, though clients may still need it


class Service:
    """The shards that `serve` started. They run until `stop`, or until the process that started them ends.

    Attributes:
        actors: The shards' Ray actors, in order.
    """

    def __init__(self, actors: list[Any], addresses: list[ShardAddress], token: str | None, saves: bool) -> None:
        self.actors = actors
        self._client = rc.connect(addresses, token=token)  # it keeps the token out of a pickle in a file
        self._saves = saves
        _running.add(self)
        if saves:
            exiting.at_exit(self.stop, exiting.Stage.SAVE)

    @property
    def token(self) -> str | None:
        """What the shards ask of clients; None on loopback, unless one was given."""
        return self._client.token

    @property
    def addresses(self) -> list[str]:
        """Where the shards listen now."""
        return [address() for address in self._client.address]

    def connect(self, **options: Any) -> rc.Client:
        """A client that carries the token and follows restarted shards. It can be passed to tasks and actors."""
        return rc.connect(self._client.address, token=self.token, **options)

    def stop(self, *, timeout: float | None = 600.0) -> None:
        """Stop the shards. Those with a checkpoint folder first save what has changed.

        If a save fails, its error is raised, and that shard keeps its tables. If the wait times out or is interrupted,
        the shards go on saving. In both cases `stop` can be called again.
        """
        if self.actors and ray.is_initialized():
            self._stop_shards(timeout)
        elif self.actors and self._saves:
            message = "ray.shutdown() came before service.stop(), so the shards ended without a last checkpoint"
            warnings.warn(message, rc.ReplayWarning, stacklevel=2)
        self.actors = []
        _running.discard(self)
        exiting.cancel(self.stop)

    def _stop_shards(self, timeout: float | None) -> None:
        stops = [actor.stop.remote() for actor in self.actors]
        unfinished = ray.wait(stops, num_returns=len(stops), timeout=timeout)[1]
        if unfinished:
            raise rc.WaitTimeoutError(
                f"stop() timed out after {timeout:g} s: {len(unfinished)} of {len(stops)} shards are still saving, "
                "or restarting"
            )
        for stop in stops:
            with contextlib.suppress(ray.exceptions.RayActorError):  # it was down already
                ray.get(stop)
        for actor in self.actors:
            ray.kill(actor)

    def __enter__(self) -> "Service":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<replay_ray.Service at {self._client.address}>"


@atexit.register
def _end_before_ray() -> None:
    """Deliver and save while the shards still run.

    Ray's exit hook ends the shards. It was registered when Ray was imported, and so runs after this one.
    """
    if any(service._saves for service in _running):
        exiting.run()


def serve(
    tables: Iterable[rc.Table],
    *,
    num_shards: int = 1,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_interval: float | None = None,
    disk_dir: str | os.PathLike[str] | None = None,
    token: str | None = None,
    loopback: bool | None = None,
    tcp: bool = True,
    tcp_port: int = 0,
    actor_options: dict[str, Any] | None = None,
    timeout: float | None = 300.0,
) -> Service:
    """Run the tables as one service of `num_shards` actors, spread over the nodes of the cluster that Ray has joined.

    It blocks until all shards serve. It raises `UnavailableError` after `timeout`, and `ReplayError` if a shard cannot
    start.

    Args:
        tables: Their `max_size`, `max_bytes` and limiters are totals, and are split among the shards.
        num_shards: They go to the live nodes in turn.
        checkpoint_dir: Shard i saves to, and restarts from, `shard-i-of-n` in it. Use a folder that all nodes share.
        checkpoint_interval: Seconds between checkpoints.
        disk_dir: Each shard keeps its data in files there, on its own node. Use a local disk.
        token: By default that in REPLAY_CORE_TOKEN. Without one, it is generated unless the shards listen on loopback.
        loopback: Whether shards run on this node and listen on loopback only. By default, if it is the only node.
        tcp: As for `rc.Server`.
        tcp_port: Unless it is 0, shard i takes `tcp_port + i` for direct TCP.
        actor_options: For Ray's `options`, such as `num_cpus` (0 by default), `resources` or `scheduling_strategy`.
        timeout: For all shards to start.
    """
    configs = [tables] if isinstance(tables, rc.Table) else list(tables)
    if not configs or not all(isinstance(table, rc.Table) for table in configs):
        raise rc.InvalidInputError(f"tables must be a list of one or more Table objects, got {tables!r}")
    _check_range("num_shards", num_shards, 1, MAX_SHARDS)
    _check_range("tcp_port", tcp_port, 0, 2**16 - num_shards)
    parts = [[part_of(table, index, num_shards) for table in configs] for index in range(num_shards)]
    token = rc.connect(lambda: "", token=token).token  # checked, or that of the environment; no call is made
    folders = _folders(checkpoint_dir, num_shards)
    if not ray.is_initialized():
        ray.init()
    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    if loopback is None:
        loopback = len(nodes) == 1
    if loopback:
        nodes = [ray.get_runtime_context().get_node_id()]
    elif token is None:
        token = secrets.token_urlsafe(32)
    names = [f"shard-{index}-{secrets.token_hex(8)}" for index in range(num_shards)]
    shared = {"token": token, "tcp": tcp, "checkpoint_interval": checkpoint_interval, "disk_dir": disk_dir}
    actor_class = ray.remote(ShardActor)
    actors = []
    try:
        for index, name in enumerate(names):
            placement = NodeAffinitySchedulingStrategy(nodes[index % len(nodes)], soft=not loopback)
            options = {**_ACTOR_DEFAULTS, "scheduling_strategy": placement, **(actor_options or {})}
            server = {**shared, "checkpoint_dir": folders[index], "tcp_port": tcp_port + index if tcp_port else 0}
            placed = actor_class.options(**{**options, "name": name, "namespace": NAMESPACE})
            actors.append(placed.remote(parts[index], loopback, free_port("127.0.0.1"), server))
        addresses = _await_start(actors, timeout)
    except BaseException:
        for actor in actors:
            ray.kill(actor)
        raise
    return Service(actors, [ShardAddress(*each) for each in zip(names, addresses)], token, checkpoint_dir is not None)


def _check_range(name: str, value: Any, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise rc.InvalidInputError(f"{name} must be a whole number from {low} to {high}, got {value!r}")


def _await_start(actors: list[Any], timeout: float | None) -> list[str]:
    """Wait until all shards serve, and return their addresses."""
    calls = [actor.address.remote() for actor in actors]
    try:
        return list(ray.get(calls, timeout=timeout))
    except ray.exceptions.GetTimeoutError:
        started = len(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
        raise rc.UnavailableError(
            f"only {started} of {len(calls)} shards started in {timeout:g} s: Ray may lack the resources for the "
            "others, or they are still reading their checkpoints"
        ) from None
    except ray.exceptions.RayError as error:
        raise rc.ReplayError(f"a shard could not start: {error}") from None


def _folders(root: str | os.PathLike[str] | None, count: int) -> list[str | None]:
    """The checkpoint folder of each shard."""
    if root is None:
        return [None] * count
    root = os.path.abspath(root)
    names = [f"shard-{index}-of-{count}" for index in range(count)]
    existing = os.listdir(root) if os.path.isdir(root) else []
    for found in existing:
        if found.startswith("shard-") and "-of-" in found and found not in names:
            raise rc.CheckpointError(
                f"{root} holds {found}, so its checkpoints cannot be restored with num_shards={count}"
            )
    return [os.path.join(root, name) for name in names]
