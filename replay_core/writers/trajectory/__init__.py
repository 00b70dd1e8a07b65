"""The trajectory writer, whose items may take any steps of any columns."""

import functools

from replay_core.moved import find

__getattr__ = functools.partial(find, __name__)
