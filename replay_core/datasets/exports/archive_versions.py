"""Opening an export of any version."""

import json
from collections.abc import Callable, Sequence

from replay_core.datasets.exports.archive import Take, ValueStream, plain_source
from replay_core.datasets.exports.packed_archive import PackedReader
from replay_core.datasets.exports.stored_steps import as_steps
from replay_core.datasets.faults import decoding
from replay_core.datasets.source import DataSource
from replay_core.errors import InvalidInputError
from replay_core.spec.kinds import Transitions

# Every export has it. The earlier ones are this with less in it: 1 is plain, 2 and 4 are packed, and 3 holds steps.
VERSION = 5


def source_of(manifest: str | bytes, open_stream: Callable[[ValueStream], Take]) -> DataSource:
    """The export that has this manifest."""
    with decoding("the export's manifest"):
        described = json.loads(manifest)
        if described["version"] not in range(1, VERSION + 1):
            raise InvalidInputError(
                f"the export has format version {described['version']!r}, and this replay-core reads 1 to {VERSION}"
            )
        if "chunks" in described:
            source = PackedReader(described, open_stream).source()
        elif "steps" in described:
            source = as_steps(plain_source(described, open_stream), described["steps"])
        else:
            source = plain_source(described, open_stream)
        source.returns = Transitions(*described["returns"]) if "returns" in described else None
        return source


def join_exports(joined: DataSource, sources: Sequence[DataSource]) -> DataSource:
    """The source of several files, of which the first is an export, with what their manifests say in common."""
    first = sources[0]
    kinds = [source.steps and source.steps._replace(streams=1) for source in sources]
    if any(kind != kinds[0] for kind in kinds):
        raise InvalidInputError("only some of the files are exports of one kind of steps: load each kind by itself")
    if all(source.returns == first.returns for source in sources):
        joined.returns = first.returns
    if first.steps is not None or not joined.partition_keys:
        joined.fields = first.fields
    if first.steps is not None:
        joined.steps = first.steps._replace(streams=sum(source.steps.streams for source in sources))
        joined.rows = sum(source.rows or 0 for source in sources)
    return joined
