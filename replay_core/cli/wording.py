"""The library's messages name its keyword arguments. On the command line they name flags."""

import re

_FLAGS = {
    "evict=True": "--evict",
    "episodes=True": "--episodes",
    "allow_unauthenticated=True": "--allow-unauthenticated",
    "max_episode_steps=": "--max-episode-steps",
    "checkpoint_dir=": "--checkpoint-dir",
    "fields=": "--field",
    "alignment=": "--alignment",
    "item=": "--item",
    "token=": "--token-file",
}


def in_flags(message: str) -> str:
    message = re.sub(r"fields=\{'(\w+)': None\}", r"--field \1=", message)
    message = re.sub(r"fields=\{'(\w+)': '?([^'}]*)'?\}", r"--field \1=\2", message)
    message = re.sub(r"(?<= )(alignment|split)='([\w:]+)'", r"--\1 \2", message)
    for keyword, flag in _FLAGS.items():
        message = re.sub(rf"(?<= ){re.escape(keyword)}(?![\w'])", flag, message)
    return message
