"""`replay-core serve`."""

import argparse
import signal
import sys
from pathlib import Path
from typing import Any

import replay_core as rc
from replay_core.cli import specs
from replay_core.cli.access import TOKEN_HELP, AddCommand, number, read_token
from replay_core.cli.config import SERVER_KEYS, TABLE_KEYS, make_table, read_config
from replay_core.errors import printable

_EXAMPLES = """\
  replay-core serve --max-size 1e6 --sampler 'prioritized(0.6)' --limiter 'min_size(1000)'
  replay-core serve replay.toml --port 7171 --checkpoint-dir checkpoints --checkpoint-interval 600"""


def add_commands(add: AddCommand) -> None:
    parser = add("serve", "serve tables until SIGTERM or Ctrl-C, and print the address", _EXAMPLES)
    parser.add_argument("config", nargs="?", type=Path, metavar="CONFIG", help="a TOML file of tables and settings")
    parser.add_argument("--check", action="store_true", help="print the tables and settings, and serve nothing")
    parser.add_argument(
        "--log-level", choices=["debug", "info", "warning", "error"], default="info", help="default: %(default)s"
    )
    flag = parser.add_argument_group("one table, instead of CONFIG").add_argument
    flag("--table", dest="name", help="its name (default: replay)")
    flag("--max-size", type=number, metavar="N", help="the items that it holds")
    flag("--kind", choices=["table", "queue", "stack"], help="a queue or a stack gives each item once")
    flag(
        "--sampler",
        metavar="SELECTOR",
        help=f"{', '.join(specs.SELECTORS)}; as in 'prioritized(0.6)' (default: uniform)",
    )
    flag("--remover", metavar="SELECTOR", help="what to evict (default: fifo)")
    flag("--limiter", help="'min_size(N)' or 'sample_to_insert_ratio(SAMPLES_PER_INSERT, MIN_SIZE, ERROR_BUFFER)'")
    flag("--max-times-sampled", type=number, metavar="N", help="remove an item once it was drawn this often")
    flag("--max-bytes", metavar="SIZE", help="evict beyond this much data, such as 4GB")
    flag("--seed", type=int, metavar="N", help="make the draws repeat from run to run")
    flag = parser.add_argument_group("the server; these overrule CONFIG").add_argument
    flag("--host", help="where to listen (default: 127.0.0.1); beyond loopback it needs a token")
    flag("--port", type=int, help="default: a free one")
    flag("--tcp-port", type=int, metavar="PORT", help="for clients' faster direct connections (default: a free one)")
    flag("--no-tcp", dest="tcp", action="store_false", default=None, help="offer no direct connections")
    flag("--metrics-port", type=int, metavar="PORT", help="serve Prometheus metrics on this port")
    flag("--token-file", type=Path, metavar="FILE", help=TOKEN_HELP)
    flag("--allow-unauthenticated", action="store_true", default=None, help="listen beyond loopback with no token")
    flag("--tls-cert", type=Path, metavar="FILE", help="speak only TLS, with this PEM certificate chain")
    flag("--tls-key", type=Path, metavar="FILE", help="the certificate's PEM key")
    flag(
        "--checkpoint-dir", type=Path, metavar="FOLDER", help="restore from here at the start, and save here at the end"
    )
    flag("--checkpoint-interval", type=float, metavar="SECONDS", help="also save this often")
    flag("--keep-checkpoints", type=int, metavar="N", help="default: 3")
    flag("--restore", metavar="CHECKPOINT", help="start from this checkpoint instead of the newest")
    flag("--disk-dir", type=Path, metavar="FOLDER", help="keep the data in files here, and only the indexes in memory")
    parser.set_defaults(run=_serve)


def _given(arguments: argparse.Namespace, keys: Any) -> dict[str, Any]:
    return {key: value for key in keys if (value := getattr(arguments, key, None)) is not None}


def _settings(arguments: argparse.Namespace) -> tuple[list[rc.Table], dict[str, Any]]:
    table = _given(arguments, TABLE_KEYS)
    server = _given(arguments, SERVER_KEYS)
    if arguments.config is None:
        if "max_size" not in table:
            raise rc.InvalidInputError("give a TOML file of tables, or --max-size for one table")
        return [make_table({"name": "replay", **table})], server
    if table:
        flag = next(iter(table)).replace("name", "table").replace("_", "-")
        raise rc.InvalidInputError(f"--{flag} is for one table without a file: set it in {arguments.config}")
    tables, from_file = read_config(arguments.config)
    return tables, {**from_file, **server}


def _serve(arguments: argparse.Namespace) -> None:
    tables, settings = _settings(arguments)
    if arguments.check:
        lines = [*map(str, tables), *(f"{key} = {value}" for key, value in sorted(settings.items()))]
        print(*map(printable, lines), sep="\n")
        return
    token = read_token(settings.pop("token_file", None))
    server = rc.Server(tables, token=token, **settings)
    stops: list[int] = []  # a handler that took a lock, as Event.set does, could deadlock the thread that it interrupts
    before = {each: signal.signal(each, lambda n, _: stops.append(n)) for each in (signal.SIGTERM, signal.SIGINT)}
    try:
        print(server.address, flush=True)
        if server.metrics_port is not None:
            scheme = "https" if "tls_cert" in settings else "http"
            host = server.address.rpartition(":")[0]
            print(f"metrics at {scheme}://{host}:{server.metrics_port}/metrics", file=sys.stderr)
        while not stops and not server.wait(0.1):
            pass
        signal.signal(signal.SIGINT, signal.default_int_handler)  # one more Ctrl-C gives the save up; SIGTERM does not
        server.stop()
    finally:
        server.stop(checkpoint=False)
        for each, handler in before.items():
            signal.signal(each, handler)
