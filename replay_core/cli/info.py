"""`replay-core info`."""

import argparse
import dataclasses
import inspect
import json
import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import replay_core as rc
from replay_core.cli import specs
from replay_core.cli.access import AddCommand, add_service, open_service, seconds
from replay_core.errors import printable
from replay_core.spec.arrays import dtype_name
from replay_core.spec.kinds import describe_steps
from replay_core.spec.signature import Signature

Rates = Mapping[str, tuple[float, float]]  # items inserted and sampled a second, by table
_HEADINGS = ["TABLE", "SIZE", "MAX SIZE", "BYTES", "INSERTED", "SAMPLED"]
_EXAMPLES = """\
  replay-core info localhost:7171
  replay-core info localhost:7171 localhost:7172 --watch
  replay-core info checkpoints --json"""


def add_commands(add: AddCommand) -> None:
    parser = add("info", "show the tables: sizes, counts, fields, and what is blocked", _EXAMPLES)
    add_service(parser, checkpoints=True)
    parser.add_argument("--table", metavar="NAME", help="only this table")
    parser.add_argument("--json", action="store_true", help="a JSON object by table name; with --watch, one a line")
    parser.add_argument("--watch", action="store_true", help="repeat with rates, until Ctrl-C")
    parser.add_argument("--interval", type=seconds, default=2.0, metavar="SECONDS", help="for --watch (default: 2)")
    parser.set_defaults(run=_info)


def _info(arguments: argparse.Namespace) -> None:
    with open_service(arguments) as client:

        def look() -> list[rc.TableInfo]:
            if arguments.table is not None:
                return [client.info(arguments.table, timeout=arguments.timeout)]
            return list(client.info(timeout=arguments.timeout).values())

        infos = look()
        if not arguments.watch:
            print(json.dumps(_as_json(infos, {}), indent=2) if arguments.json else _report(infos))
            return
        if client.address is None:
            raise rc.InvalidInputError("a checkpoint does not change: --watch needs a server's address")
        rates: Rates = {}
        try:
            while True:
                then = time.monotonic()
                before = infos
                _show_frame(infos, rates, arguments.json)
                time.sleep(min(arguments.interval, 86400))
                infos = look()
                rates = _rates(before, infos, time.monotonic() - then)
        except KeyboardInterrupt:
            return  # the usual way to end a watch


def _show_frame(infos: Sequence[rc.TableInfo], rates: Rates, as_json: bool) -> None:
    if as_json:
        print(json.dumps(_as_json(infos, rates)), flush=True)
    else:
        clear = "\x1b[H\x1b[J" if sys.stdout.isatty() else ""
        print(f"{clear}{time.strftime('%X')}\n{_report(infos, rates)}\n", flush=True)


def _rates(before: Sequence[rc.TableInfo], after: Sequence[rc.TableInfo], elapsed: float) -> Rates:
    known = {info.name: info for info in before}
    rates = {}
    for new in after:
        if new.name not in known:
            continue
        inserted = new.num_inserted - known[new.name].num_inserted
        sampled = new.num_sampled - known[new.name].num_sampled
        if inserted >= 0 and sampled >= 0:  # counts go back at a restart, and then say nothing of a rate
            rates[new.name] = (inserted / elapsed, sampled / elapsed)
    return rates


def _fields(info: rc.TableInfo) -> dict[str, rc.Field]:
    if info.signature is None:
        return {}
    signature = Signature.of_spec(info.signature)
    return dict(zip(signature.names, signature.fields))


def _as_json(infos: Sequence[rc.TableInfo], rates: Rates) -> dict[str, Any]:
    tables = {}
    for info in infos:
        table = {field.name: getattr(info, field.name) for field in dataclasses.fields(info)}
        table.update({key: _rule_as_json(table[key]) for key in ("sampler", "remover", "limiter")})
        fields = {name: {"dtype": dtype_name(each.dtype), "shape": each.shape} for name, each in _fields(info).items()}
        table["signature"] = fields or None
        table["steps"] = info.steps and describe_steps(info.steps)
        table["transitions"] = info.transitions and {"n_step": info.transitions.n_step, "gamma": info.transitions.gamma}
        if info.name in rates:
            table["inserts_per_second"], table["samples_per_second"] = rates[info.name]
        tables[info.name] = table
    return tables


def _rule_as_json(rule: Any) -> dict[str, Any]:
    """A selector or a limiter as the config file gives it."""
    for name, cls in {**specs.SELECTORS, **specs.LIMITERS}.items():
        if type(rule) is cls:
            settings = {key: _json_number(getattr(rule, key)) for key in inspect.signature(cls).parameters}
            return {"type": name, **settings}
    return {"type": rule.name, "settings": list(map(_json_number, rule.settings))}  # only the server has its class


def _json_number(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _size(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    if power == 0:
        return f"{count:.0f} B"
    return f"{count / 1000**power:.1f} {'kMGT'[power - 1]}B"


def _counts(info: rc.TableInfo) -> list[str]:
    """A cell for each of `_HEADINGS`."""
    return [
        info.name,
        f"{info.size:,}",
        f"{info.max_size:,}",
        _size(info.bytes),
        f"{info.num_inserted:,}",
        f"{info.num_sampled:,}",
    ]


def _events(info: rc.TableInfo) -> list[str]:
    """What only some tables have to tell."""
    lines = [f"blocked: {call}" for call in info.waiting]
    if info.steps is not None:
        lines.append(f"steps: horizon {info.steps.horizon}, {info.pending_steps:,} are waiting for it")
    if info.leased or info.num_expired:
        lines.append(f"leases: {info.leased:,} items are out, {info.num_expired:,} have expired")
    return lines


def _report(infos: Sequence[rc.TableInfo], rates: Rates | None = None) -> str:
    """With `rates` it is a frame of a watch, which leaves out what does not change."""
    rows = [_HEADINGS if rates is None else [*_HEADINGS, "INSERTS/S", "SAMPLES/S"]]
    notes = []
    for info in infos:
        rows.append(_counts(info))
        if rates is None:
            notes += ["", f"{info.name}: sampler {info.sampler}, remover {info.remover}, limiter {info.limiter}"]
            notes += [f"  {name or '(item)'}: {dtype_name(f.dtype)} {f.shape}" for name, f in _fields(info).items()]
            notes += [f"  {line}" for line in _events(info)]
        else:
            rows[-1] += [f"{rate:,.0f}" for rate in rates.get(info.name, ())] or ["-", "-"]
            notes += [f"{info.name}: {line}" for line in _events(info)]
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join([*lines, *map(printable, notes)])
