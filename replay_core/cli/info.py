"""`replay-core info`."""

import argparse
import dataclasses
import json
import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import replay_core as rc
from replay_core.cli import specs
from replay_core.cli.access import AddCommand, add_service, open_service, seconds
from replay_core.structure.arrays import dtype_name
from replay_core.structure.signature import Signature

Rates = Mapping[str, tuple[float, float]]  # items inserted and sampled a second, by table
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
            print(json.dumps(_as_json(infos, {}), indent=2) if arguments.json else _report(infos, None))
            return
        if client.address is None:
            raise rc.InvalidInputError("a checkpoint does not change: --watch needs a server's address")
        rates: Rates = {}
        try:
            while True:
                then, before = time.monotonic(), infos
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
    changes = {
        new.name: (new.num_inserted - old.num_inserted, new.num_sampled - old.num_sampled)
        for new in after
        if (old := known.get(new.name))
    }
    # Counts go back at a restart, and then say nothing of a rate.
    return {name: (a / elapsed, b / elapsed) for name, (a, b) in changes.items() if min(a, b) >= 0}


def _fields(info: rc.TableInfo) -> dict[str, rc.Field]:
    signature = None if info.signature is None else Signature.of_spec(info.signature)
    return dict(zip(signature.names, signature.fields)) if signature else {}


def _as_json(infos: Sequence[rc.TableInfo], rates: Rates) -> dict[str, Any]:
    tables = {}
    for info in infos:
        table = tables[info.name] = {field.name: getattr(info, field.name) for field in dataclasses.fields(info)}
        table.update({key: _policy(table[key]) for key in ("sampler", "remover", "limiter")})
        fields = {name: {"dtype": dtype_name(each.dtype), "shape": each.shape} for name, each in _fields(info).items()}
        table["signature"] = fields or None
        table.update(zip(("inserts_per_second", "samples_per_second"), rates.get(info.name, ())))
    return tables


def _policy(policy: Any) -> dict[str, Any]:
    """As the config file gives it."""
    name = next(name for name, kind in {**specs.SELECTORS, **specs.LIMITERS}.items() if type(policy) is kind)
    is_ratio = isinstance(policy, rc.SampleToInsertRatio)
    keys = ("samples_per_insert", "min_size", "error_buffer") if is_ratio else dataclasses.asdict(policy)
    values = {key: getattr(policy, key) for key in keys}
    return {"type": name, **{key: value if math.isfinite(value) else None for key, value in values.items()}}


def _size(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.{min(power, 1)}f} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def _report(infos: Sequence[rc.TableInfo], rates: Rates | None) -> str:
    """With `rates`, for a watch, which leaves out what does not change."""
    rows = [["TABLE", "SIZE", "MAX SIZE", "BYTES", "INSERTED", "SAMPLED"]]
    rows[0] += [] if rates is None else ["INSERTS/S", "SAMPLES/S"]
    notes = []
    for info in infos:
        counts = [f"{n:,}" for n in (info.size, info.max_size, info.num_inserted, info.num_sampled)]
        rows.append([info.name, *counts[:2], _size(info.bytes), *counts[2:]])
        if rates is None:
            notes += ["", f"{info.name}: sampler {info.sampler}, remover {info.remover}, limiter {info.limiter}"]
            notes += [f"  {name or '(item)'}: {dtype_name(f.dtype)} {f.shape}" for name, f in _fields(info).items()]
        else:
            rows[-1] += [f"{rate:,.0f}" for rate in rates[info.name]] if info.name in rates else ["-", "-"]
        notes += [f"{'  ' if rates is None else info.name + ': '}blocked: {call}" for call in info.waiting]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join(map(_inert, lines + notes))


def _inert(line: str) -> str:
    """Field names come from other clients, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
