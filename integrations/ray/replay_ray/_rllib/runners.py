"""Remote env runners that write straight to the service. Stored configs name this module."""

from typing import Any

from replay_ray._rllib.building import make_buffer, spaces_of


def write_from_runner(*, env_runner: Any, samples: list[Any], **others: Any) -> None:
    """The callback that stores a remote runner's episodes, and takes them out of `samples`.

    It leaves those of the algorithm's own runner to the algorithm, since that runner may be sampling for an evaluation.
    """
    config = env_runner.config
    if not env_runner.worker_index or config.in_evaluation:
        return
    if getattr(env_runner, "replay_core_buffer", None) is None:
        spaces = spaces_of(env_runner.module) if config.is_multi_agent else env_runner.get_spaces()
        env_runner.replay_core_buffer = make_buffer(config, spaces)
    env_runner.replay_core_buffer.add(samples)
    samples.clear()
