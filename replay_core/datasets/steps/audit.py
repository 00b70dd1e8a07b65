"""Accounting for every row, reward and end. Where the signs are strong that some would be lost, it refuses."""

import collections
import math

import numpy as np

from replay_core.datasets.columns import list_paths, take
from replay_core.datasets.steps import interleaving, left_out
from replay_core.datasets.steps.chaining import find_jumps
from replay_core.datasets.steps.splitting import MarkedRows, StepBatch, are_blank
from replay_core.datasets.steps.step_plan import StepPlan
from replay_core.errors import InvalidInputError

_CHANCE = 1e-3  # a pattern that is less likely than this to be an accident is a strong sign
_NOTABLE_SHARE = 0.1  # of all reward
_LEAST_TIME_LIMIT = 50  # steps; ends that come so regularly are taken as time limits
_SAMPLED_ROWS = 1024  # of a chunk, to tell how common rows without an action are
_SIGNS = {
    "arrival": "each episode's first row has no action or reward, as when a row holds those that led to it",
    "mixed": "each episode's last row has a reward but no action, as when a row holds the reward that led to it",
    "rlds": "each episode's last row has no action or reward, as when it holds only the final observation",
}


class RowAudit:
    """Counts all rows as they go by. `conclude` then refuses them, and names the option that settles the doubt.

    Attributes:
        plan: That of the first part with rows.
        counts: Of rows, steps and episodes, and of the signs that the checks go by.
        is_over: It has concluded.
    """

    plan: StepPlan

    def __init__(self, gamma: float | None = None, is_strict: bool = True) -> None:
        """`gamma` is that of the items to be made, if they have one. Unless it `is_strict`, it only counts."""
        self.counts: collections.Counter[str] = collections.Counter()
        self.is_strict = is_strict
        self.is_over = False
        self._gamma = gamma
        self._flag_checks: dict[str, left_out.FlagColumnCheck] = {}  # by path
        self._discount_path: str | None = None
        self._discounts: set[float] = set()  # a few of those above 0
        self._mask_path: str | None = None
        self._lengths: set[int] = set()  # a few of those of the episodes that a flag ends
        self._last_start = 0
        self._period: int | None = None
        self._may_hold_resets = False
        self._kept = _RewardSums()
        self._lost = _RewardSums()

    def admit(self, plan: StepPlan) -> list[str]:
        """Check a part before it is read. Returns the paths of the columns that `watch` needs."""
        is_first = not hasattr(self, "plan")
        if is_first:
            self.plan = plan
        if not self.is_strict:
            return []
        unexplained = left_out.unexplained(plan)
        for path, column in unexplained.items():
            if check := left_out.check(plan, path, column):
                self._flag_checks.setdefault(path, check)
        if is_first:
            self._find_doubts(plan, list(unexplained))
        return [*self._flag_checks, *list_paths(self._discount_path)]

    def _find_doubts(self, plan: StepPlan, unexplained: list[str]) -> None:
        """Note what the columns leave open, and no option has settled."""
        options = plan.options
        path = plan.roles.get("not_done")
        if path is None:
            discounts = (each for each in unexplained if each.lower() in ("discount", "discounts"))
            self._discount_path = next(discounts, None)
        elif not options.names_role("not_done"):
            self._discount_path = None if path in list_paths(plan.roles.get("extras")) else path
            decides_terminals = "done" in plan.roles and "truncated" not in plan.roles
            if path.lower() == "masks" and decides_terminals and options.max_episode_steps is None:
                self._mask_path = path
        if plan.layout.alignment is None and plan.part.episode is not True:  # it may be anyone's log of a vector env
            self._may_hold_resets = options.alignment is None
            if not {"next_obs", "episode"} & plan.roles.keys() and not options.names_role("episode"):
                self._period = interleaving.find_period(plan.columns["obs"])

    def watch(self, marked: MarkedRows) -> MarkedRows:
        """Count these rows, and pass them on."""
        rows = marked.rows
        new = slice(marked.count)
        if not self.counts["rows"] and not rows["reward"][0]:  # the first row is a step, and looks like a reset too
            self._may_hold_resets = False
        self.counts["rows"] += marked.count
        is_open = ~marked.flagged[new]
        is_alone = marked.first[new] & marked.last[new] & (is_open | marked.closing[new])
        self._count(starts=marked.first[new], closing=marked.closing[new], jumps=marked.jumps[new])
        self._count(open=is_open, alone=is_alone)
        for check in self._flag_checks.values():
            check.watch(marked)
        if self._discount_path is not None and len(self._discounts) < 2:
            discounts = rows["watched"][self._discount_path].reshape(-1)[new][~marked.closing[new]]
            self._discounts.update(np.unique(discounts[discounts > 0])[:2].tolist())
        if self._mask_path is not None:
            self._watch_ends(marked)
        if self._may_hold_resets:
            self._watch_resets(marked)
        if "next_obs" not in rows and "reward" in self.plan.roles:
            self._watch_edges(marked)
        return marked

    def count_steps(self, steps: StepBatch) -> None:
        self.counts["steps"] += len(steps["first"])
        is_truncated = steps["truncated"] & ~steps["terminated"]
        self._count(episodes=steps["first"], terminated=steps["terminated"], truncated=is_truncated)

    def _count(self, **flags: np.ndarray) -> None:
        for name, flag in flags.items():
            self.counts[name] += int(np.count_nonzero(flag))

    def _watch_resets(self, marked: MarkedRows) -> None:
        """Note whether each row after an end is like Gymnasium's reset: at the final observation, with no reward."""
        rows = marked.rows
        ends = rows["last"][:-1].copy()
        ends[marked.count :] = False
        if self.plan.has_env_ids:
            ends &= rows["episode"][1:] == rows["episode"][:-1]
        self._count(resets=ends, unrewarded=rows["reward"][: marked.count] == 0)
        if rows["reward"][1:][ends].any() or ("next_obs" in rows and find_jumps(rows, ends).any()):
            self._may_hold_resets = False

    def _watch_ends(self, marked: MarkedRows) -> None:
        """Note whether a mask ever marks a terminal, and how long the episodes are."""
        new = slice(marked.count)
        self._count(masked=marked.terminated[new])
        row = np.arange(self.counts["rows"] - marked.count, self.counts["rows"])
        starts = np.maximum.accumulate(np.where(marked.first[new], row, self._last_start))
        self._last_start = int(starts[-1])
        if len(self._lengths) < 3:
            self._lengths.update(np.unique((row - starts + 1)[marked.rows["last"][new]])[-3:].tolist())

    def _watch_edges(self, marked: MarkedRows) -> None:
        """Count the rows with no action (idle), or no reward either (blank), which tell how rows are aligned."""
        rows = marked.rows
        new = slice(marked.count)
        first = rows["first"] if "first" in self.plan.roles else marked.first  # a file may start mid-episode
        inner = np.flatnonzero(~(first[new] | marked.last[new]))
        places = {
            "first": np.flatnonzero(first[new]),
            "last": np.flatnonzero(marked.last[new]),
            "inner": inner[:: len(inner) // _SAMPLED_ROWS + 1],
        }
        for name, index in places.items():
            is_idle = are_blank(take(rows["action"], index))
            is_rewarded = ~are_blank(rows["reward"][index])
            is_blank = is_idle & ~is_rewarded
            self.counts[name] += len(index)
            self._count(**{f"idle {name}": is_idle, f"rewarded {name}": is_rewarded, f"blank {name}": is_blank})
            if name == "last":
                self._count(terminals=marked.terminated[index], timeouts=rows["truncated"][index])
                self._lost.add(rows["reward"][index[marked.closing[index] & ~is_blank]])
        self._kept.add(rows["reward"][new][~marked.closing[new]])

    def conclude(self) -> None:
        if self.is_strict and self.counts["rows"]:
            self._check_discounts()
            self._check_mask()
            self.check_order()
            for check in self._flag_checks.values():
                check.conclude()
            self._check_vector_env()
            if self.plan.options.alignment is None:
                self._check_alignment()
            if self.plan.alignment == "departure" and not self.plan.options.names_role("next_obs"):
                self._check_last_rewards()
        self.is_over = True

    def _check_discounts(self) -> None:
        path = self._discount_path
        counts = self.counts
        is_unchained = 2 * counts["jumps"] >= counts["open"] and "next_obs" in self.plan.roles
        is_foreign = any(
            each < 1 and not math.isclose(each, self._gamma or each, rel_tol=1e-5) for each in self._discounts
        )
        if is_unchained and (len(self._discounts) > 1 or (is_foreign and counts["jumps"])):
            raise InvalidInputError(
                f"to judge by column {path!r} and by next_obs, its rows are finished n-step transitions, and not "
                f"steps. Load them as they are, without item=, or give fields={{'ignore': {path!r}}} if they are steps"
            )
        if len(self._discounts) > 1:
            role = "not_done" if "not_done" in self.plan.roles else "ignore"
            raise InvalidInputError(
                f"column {path!r} varies between 0 and 1, but only its zeros would be read, as terminals. To keep it, "
                f"give fields={{'extras': {path!r}}}; to do without its other values, fields={{{role!r}: {path!r}}}"
            )

    def _check_mask(self) -> None:
        """Refuse a mask beside `dones` that is never 0: it may only say that all rows are valid."""
        path = self._mask_path
        # The end of the data may cut one episode short.
        are_time_limits = len(self._lengths) <= 2 and max(self._lengths, default=math.inf) >= _LEAST_TIME_LIMIT
        if path is not None and not self.counts["masked"] and not are_time_limits:
            raise InvalidInputError(
                f"column {path!r} is never 0, so no episode would be terminal. If all ends are time limits, give "
                f"fields={{'not_done': {path!r}}}; if it only marks valid rows, fields={{'ignore': {path!r}}}"
            )

    def check_order(self) -> None:
        """Refuse rows that are not in the order of their episodes."""
        counts = self.counts
        if 4 * counts["alone"] <= counts["rows"] or counts["alone"] < 3 or self.plan.options.max_episode_steps == 1:
            return
        raise InvalidInputError(
            f"{counts['alone']:,} of {counts['rows']:,} rows neither continue the row before nor lead to the next, as "
            "when rows are shuffled or several envs take turns. Sort them by episode and time, or load them without "
            "item= and episodes=. With a next_obs column, max_episode_steps=1 makes each row an episode"
        )

    def _check_vector_env(self) -> None:
        """Refuse a vector env's log that would be read as one env's, or whose resets would be read as steps."""
        counts = self.counts
        if self._period is not None and 2 * self._period * counts["starts"] < counts["rows"]:  # not an episode's length
            raise InvalidInputError(
                f"each observation is continued {self._period} rows later, and not in the next row, as when several "
                "envs take turns. Add a column env_id, and give fields={'episode': 'env_id'}. If the rows are those "
                "of one env, give fields={'episode': None}"
            )
        chance = (counts["unrewarded"] - counts["resets"] + 1) / (counts["rows"] - counts["resets"] + 2)
        if self._may_hold_resets and chance ** counts["resets"] < _CHANCE:
            raise InvalidInputError(
                "the row after each episode's end has no reward, as the resets of Gymnasium's next-step autoreset "
                "have. If they are resets, give alignment='next_step'; if they are steps, alignment='departure'"
            )

    def _check_alignment(self) -> None:
        counts = self.counts
        alignment = self.plan.alignment
        if alignment == "rlds" and counts["rewarded last"]:
            fault = "a reward in its last row"
            others = "If its reward led to it, give alignment='mixed' or alignment='arrival'. "
        elif alignment in ("arrival", "mixed") and counts["rewarded first"]:
            fault, others = "a reward in its first row", ""
        elif alignment == "arrival" and counts["idle first"] < counts["first"]:
            fault, others = "an action in its first row", "If only its reward led to it, give alignment='mixed'. "
        else:
            likely = self._likely_alignment() if self.plan.layout.alignment in (None, "rlds") else None
            if likely not in (None, alignment):
                raise InvalidInputError(
                    f"{_SIGNS[likely]}. If so, give alignment={likely!r}; if not, alignment={alignment!r}"
                )
            return
        raise InvalidInputError(
            f"an episode has {fault}, which this layout leaves out. If that row is a step, give "
            f"alignment='departure'. {others}To leave it out, give alignment={alignment!r}"
        )

    def _likely_alignment(self) -> str | None:
        counts = self.counts
        if self._is_no_accident("blank", "last"):
            return "rlds" if counts["terminals"] else None  # the last row of a truncated episode is no step anyway
        if counts["rewarded first"]:
            return None
        if self._is_no_accident("idle", "last"):
            return "mixed"
        return "arrival" if self._is_no_accident("blank", "first") else None

    def _is_no_accident(self, trait: str, edge: str) -> bool:
        """Whether all first or last rows have a trait, which chance would not explain, to judge by the inner rows."""
        counts = self.counts
        if counts[edge] < 2 or counts[f"{trait} {edge}"] < counts[edge]:
            return False
        return ((counts[f"{trait} inner"] + 1) / (counts["inner"] + 2)) ** counts[edge] < _CHANCE

    def _check_last_rewards(self) -> None:
        """Refuse to lose truncated episodes' last rows, which have no successor, unless they are like any other."""
        if not self._lost.stand_out_from(self._kept):
            return
        ends = "'terminated': True"
        if self.counts["timeouts"] and "truncated" in self.plan.roles:
            ends += f", 'last': {self.plan.roles['truncated']!r}, 'truncated': None"
        raise InvalidInputError(
            f"the last rows of {self._lost.count:,} episodes hold rewards unlike the others, which would be lost: no "
            "column says that they are terminal, and none holds the observation that follows. If episodes end there "
            f"for good, give fields={{{ends}}}, or the column that says so. To leave those rows out, give "
            "fields={'next_obs': None}"
        )


class _RewardSums:
    """Sums over the rewards of some rows."""

    def __init__(self) -> None:
        self.count = 0
        self._sum = 0.0
        self._squares = 0.0
        self._sizes = 0.0

    def add(self, rewards: np.ndarray) -> None:
        values = rewards.astype(np.float64)
        self.count += len(values)
        self._sum += values.sum()
        self._squares += np.square(values).sum()
        self._sizes += np.abs(values).sum()

    def stand_out_from(self, others: "_RewardSums") -> bool:
        """Whether these are far more than their share of all reward, or lie far from the others, as a bonus does."""
        if not self.count:
            return False
        is_much = self._sizes > _NOTABLE_SHARE * (self._sizes + others._sizes)
        if is_much and self._sizes * others.count > 3 * others._sizes * self.count:
            return True
        if others.count < 10:
            return False
        mean = others._sum / others.count
        deviation = math.sqrt(max(others._squares / others.count - mean**2, 0)) + 1e-6 * abs(mean)
        return abs(self._sum / self.count - mean) > deviation * max(3, 10 / math.sqrt(self.count))
