"""How one part is read as steps: the columns of each role, their alignment, and what says that an episode ends."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replay_core.datasets import columns
from replay_core.datasets.options import OpenOptions
from replay_core.datasets.source import DataPart
from replay_core.datasets.steps import interleaving, roles
from replay_core.datasets.steps.layouts import FileLayout
from replay_core.errors import InvalidInputError

RowChunk = dict[str, Any]  # arrays, or nests of them, by role
_ENV_NAME = re.compile(r"(?<![a-z])(env|worker)[\W_]?(id|idx|index)?$", re.IGNORECASE)
_SHOW_TIME_LIMITS = {"truncated", "episode", "next_obs", "first", "last"}


class StepPlan:
    """How one part is read as steps. Making one refuses a part whose columns cannot be steps.

    Attributes:
        roles: The paths of each role.
        columns: The columns of each role.
        tells_terminals: A column tells terminals from other ends.
        is_whole: The part is read as one episode.
        alignment: That of the rows, once any resets are dropped.
        ends_are_terminal: Unless a flag or the time limit says that they are truncations.
        keeps_last_action: The action in an episode's last row makes a step, although its result is unknown.
    """

    def __init__(self, part: DataPart, layout: FileLayout, options: OpenOptions, row: Any = None) -> None:
        """With `row`, a nest of columns, only the episodes of those rows are to be found, and no steps made."""
        self.layout = layout
        self.options = options
        if row is None:
            required = ("obs", "action", "reward") if layout.needs_reward else ("obs", "action")
            self.roles = roles.assign(part.data, options.roles, layout.roles, required)
        else:
            found = roles.assign(part.data, options.named(roles.END_ROLES), layout.roles, required=())
            chained = ("obs", "next_obs") if {"obs", "next_obs"} <= found.keys() and not part.episode else ()
            self.roles = {role: paths for role, paths in found.items() if role in (*chained, *roles.END_ROLES)}
        self.columns = {role: columns.select(part.data, paths) for role, paths in self.roles.items()}
        self.columns.pop("ignore", None)
        if row is not None:
            self.columns["row"] = row
        columns.check_readable(self.columns)
        self.rows = columns.count_rows(self.columns)
        self.tells_terminals = "terminated" in self.roles or "not_done" in self.roles
        self.part = self._with_known_ends(part)
        self.is_whole = self.part.episode is not False
        self.alignment = self._find_alignment()
        is_demonstration = "reward" not in self.roles and (options.names_role("reward") or layout.has_last_action)
        self.keeps_last_action = is_demonstration and options.alignment != "rlds"
        ends_with_an_action = is_demonstration and self.alignment == "departure" and "next_obs" not in self.roles
        are_ends_open = not self.tells_terminals and "done" not in self.roles
        is_terminal_by_default = are_ends_open and (layout.ends_are_terminal or ends_with_an_action)
        self.ends_are_terminal = options.ends_are_terminal or is_terminal_by_default

    def _with_known_ends(self, part: DataPart) -> DataPart:
        shows_limits = _SHOW_TIME_LIMITS & self.roles.keys() or ("done" in self.roles and self.tells_terminals)
        if part.episode is not False or self.options.max_episode_steps is not None or shows_limits:
            return part
        if not part.continues or (self.options.chosen is not None and part.label):
            return part._replace(episode=None)
        raise InvalidInputError(
            "the layout is ambiguous: with no timeouts or next_obs column, nothing shows where a time limit ended an "
            "episode. Give max_episode_steps= (inf if there was no limit), or episodes=True if each batch is one"
        )

    def _find_alignment(self) -> str:
        given = "departure" if self.options.alignment == "next_step" else self.options.alignment
        if "next_obs" not in self.roles:
            return given or self.layout.alignment or "departure"
        want = columns.row_shapes(self.columns["obs"])
        have = columns.row_shapes(self.columns["next_obs"])
        if self.rows and have != want:
            raise InvalidInputError(
                f"next_obs is shaped {have.get('', have)}, but obs is shaped {want.get('', want)}; "
                "fields= can choose both"
            )
        if given not in (None, "departure"):
            raise InvalidInputError(
                f"alignment={given!r} is for rows whose next observation is the next row's, but these "
                "steps have their own: each has a next_obs, or their episode has one observation more than actions"
            )
        return "departure"

    @property
    def stored(self) -> dict[str, Any]:
        """The columns that steps hold in their own shapes and dtypes."""
        return {role: self.columns.get(role) for role in roles.STORED_ROLES}

    @property
    def has_env_ids(self) -> bool:
        """Whether the column of ids, to judge by its name, tells envs apart and not episodes."""
        return _ENV_NAME.search(str(self.roles.get("episode"))) is not None

    def unchecked_roles(self, is_first: bool) -> tuple[str, ...]:
        """The roles whose columns the check before a load does not read.

        Of whole episodes it compares the observations of the first alone. The load compares the rest as it reads them.
        """
        if "next_obs" not in self.roles:
            return ("obs", "extras")
        if self.part.episode and not is_first:
            return ("obs", "next_obs", "action", "extras")
        return ("action", "extras")

    def read(self, skipped: Iterable[str], watched: Iterable[str]) -> Iterator[tuple[RowChunk, bool]]:
        """Chunks of rows, each with whether it is the part's last. They have a reward, and these in place of flags:

        - `terminated` and `truncated`: the file says that the episode ends here, and why.
        - `last`: it says that the episode ends here, for whatever reason.
        - `first`: it says that an episode starts here.
        - `watched`: the columns at those paths.

        The columns of the `skipped` roles are not read, and zeros stand in for them.
        """
        chosen = {**self.columns, "watched": {}}
        zeros = np.broadcast_to(False, self.rows)
        chosen.update({role: zeros for role in skipped if role in chosen})
        for path in watched:
            column = columns.look_up(self.part.data, path)
            is_usable = columns.has_one_value_a_row(column) and column.shape[0] == self.rows
            chosen["watched"][path] = column if is_usable and columns.is_readable(column) else zeros
        is_whole_log = not self.is_whole and not (self.part.label and self.part.continues)
        if "episode" in chosen and is_whole_log:
            ends = [chosen.get(role) for role in ("terminated", "truncated", "done", "last")]
            chosen = interleaving.id_by_id(chosen, chosen["episode"], ends, self.has_env_ids)
        span = range(0)
        for rows in columns.read_chunks(chosen):
            span = range(span.stop, span.stop + columns.count_rows(rows))
            yield self._with_flags(rows, span), span.stop == self.rows

    def _with_flags(self, rows: RowChunk, span: range) -> RowChunk:
        """The rows at `span`, with the flags that `read` describes."""
        terminated, truncated, done = (_pop_flag(rows, role, span) for role in ("terminated", "truncated", "done"))
        if "not_done" in rows:
            terminated = terminated | ((_discounts(rows.pop("not_done"), span) == 0) & ~truncated)
        if not self.tells_terminals:
            terminated = done & ~truncated  # `done` is also set by a time limit
        last = terminated | truncated | done | _pop_flag(rows, "last", span)
        first = _pop_flag(rows, "first", span)
        if self.is_whole:
            numbers = np.arange(span.start, span.stop)
            closes = numbers == self.rows - 1
            if self.part.episode is None and (early := last & ~closes).any():
                raise InvalidInputError(
                    f"the layout is ambiguous: it looks like one episode, but row {span[early.argmax()]} ends an "
                    "episode. Split it there, or give episodes=True if it is one. A file of several needs "
                    "max_episode_steps="
                )
            terminated, truncated, last, first = terminated & closes, truncated & closes, closes, numbers == 0
        rows.update(terminated=terminated, truncated=truncated, last=last, first=first)
        rows["reward"] = _scalars(rows["reward"], "reward") if "reward" in rows else np.zeros(len(span), np.float32)
        if "episode" in rows:
            rows["episode"] = _scalars(rows["episode"], "episode", "biufOUS")
        return rows


def _scalars(column: Any, role: str, kinds: str = "biufV") -> np.ndarray:
    if not isinstance(column, np.ndarray):
        raise InvalidInputError(f"{role} must be one column, but it is a group of {list(columns.leaves_of(column))}")
    if column.size != len(column) or column.dtype.kind not in kinds:
        raise InvalidInputError(
            f"{role} must be one number for each row, but its rows have shape {column.shape[1:]} and dtype "
            f"{column.dtype}; steps of several environments must come one environment after another"
        )
    return column.reshape(-1)


def _pop_flag(rows: RowChunk, role: str, span: range) -> np.ndarray:
    if role not in rows:
        return np.zeros(len(span), bool)
    column = _scalars(rows.pop(role), role)
    if column.dtype != bool and (bad := (column != 0) & (column != 1)).any():
        raise InvalidInputError(f"{role} must be 0 or 1, but row {span[bad.argmax()]} is {column[bad.argmax()]}")
    return column.astype(bool, copy=False)


def _discounts(column: Any, span: range) -> np.ndarray:
    column = _scalars(column, "not_done")
    if (bad := ~((column >= 0) & (column <= 1))).any():
        raise InvalidInputError(
            f"not_done must be from 0 to 1, but row {span[bad.argmax()]} is {column[bad.argmax()]}; "
            "if that column means something else, give fields={'not_done': None}"
        )
    return column
