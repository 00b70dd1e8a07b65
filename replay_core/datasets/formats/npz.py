"""`.npz` and `.npy` files, read and written piece by piece: NumPy's own calls hold a whole array in memory."""

import contextlib
import json
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from replay_core.datasets.columns import nest_by_slashes, unreadable
from replay_core.datasets.exports import archive, archive_versions
from replay_core.datasets.faults import decoding
from replay_core.datasets.formats import groups, zarr
from replay_core.datasets.source import DataPart, DataSource, of_one_part
from replay_core.errors import InvalidInputError
from replay_core.gate import gated, handle_signals
from replay_core.spec.arrays import as_bytes

_MANIFEST = f"{archive.MANIFEST}.json"
_PIECE_BYTES = 2**20


class NpyColumn:
    """An array in the `.npy` format. It is quick when read in order: a zip member starts again for a step back.

    It is open only from its first row to its last, since a file of episodes has very many arrays.
    """

    def __init__(self, open_file: Callable[[], IO[bytes]], size: int, name: str, stack: contextlib.ExitStack) -> None:
        self._open = open_file
        self._name = name
        self._size = size
        self._stack = stack
        self._file: IO[bytes] | None = None
        stack.callback(self._close)
        with decoding(name), open_file() as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, fortran, self.dtype = read_header(file)
            self._start = file.tell()
        self._is_checked = False
        self._width = math.prod(self.shape[1:])
        self._fortran = fortran and self._width > 1
        if not self.dtype.hasobject and size < (needed := self._start + math.prod(self.shape) * self.dtype.itemsize):
            raise InvalidInputError(f"{name} is truncated: it has {size} of {needed} bytes")

    def checked(self) -> Any:
        """This column, or one that is unreadable if it holds pickles."""
        if not self.dtype.hasobject:
            return self
        return unreadable(
            self.shape or (1,),  # a pickled dict may be all the data, so it is not skipped as a setting
            f"{self._name} holds pickled objects, which could run code when read: save plain arrays, "
            "with names such as 'obs/pixels' for nesting, or leave it out with fields=",
        )

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        count = stop - start
        with decoding(self._name):
            if self._fortran:
                pieces = (self._read(column * self.shape[0] + start, count) for column in range(self._width))
                data = bytearray().join(pieces)
            else:
                data = bytearray(self._read(start * self._width, count * self._width))  # a transform may write to it
                self._verify(stop)
        if stop == self.shape[0]:
            self._close()
        shape = (count, *self.shape[1:])
        return np.ascontiguousarray(np.ndarray(shape, self.dtype, data, order="F" if self._fortran else "C"))

    def _read(self, first: int, count: int) -> bytes:
        """The bytes of some values.

        It never seeks in a zip file: from Python 3.12 that drops the checksum, and some versions land elsewhere.
        """
        position = self._start + first * self.dtype.itemsize
        if isinstance(self._file, zipfile.ZipExtFile) and self._file.tell() > position:
            self._close()
        file = self._file = self._file or (self._unpacked() if self._fortran else self._open())
        if isinstance(file, zipfile.ZipExtFile):
            _skip(file, position - file.tell())
        else:
            file.seek(position)
        data = file.read(count * self.dtype.itemsize)
        if len(data) < count * self.dtype.itemsize:
            raise EOFError("the data ends early")
        return data

    def _verify(self, rows_read: int) -> None:
        """Verify the checksum early. zipfile does so at a member's end, when a table would hold the damaged rows."""
        if self._is_checked or not isinstance(self._file, zipfile.ZipExtFile):
            return
        if rows_read == self.shape[0]:
            _skip(self._file, self._size - self._file.tell())
        elif rows_read > 1:
            with self._open() as second:
                _skip(second, self._size)
        else:
            return  # opening a dataset looks at the first row, and must stay cheap
        self._is_checked = True

    def _unpacked(self) -> IO[bytes]:
        """The array in a file that can seek, since rows in Fortran order lie all over it."""
        file = self._open()
        if not isinstance(file, zipfile.ZipExtFile):
            return file
        copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with file:
            shutil.copyfileobj(file, copy, _PIECE_BYTES)
        return copy

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def _skip(file: IO[bytes], size: int) -> None:
    while size > 0:
        piece = file.read(min(size, _PIECE_BYTES))
        if not piece:
            raise EOFError("the data ends early")
        size -= len(piece)


def open_npy(path: Path, stack: contextlib.ExitStack) -> DataSource:
    column = NpyColumn(lambda: path.open("rb"), path.stat().st_size, "the array", stack)
    return of_one_part("npy", DataPart(column.checked()))


def open_npz(path: Path, split: str | None, stack: contextlib.ExitStack) -> DataSource:
    with decoding("the .npz file"):
        file = stack.enter_context(zipfile.ZipFile(path))
        names = file.namelist()
        manifest = file.read(_MANIFEST) if _MANIFEST in names else None
    if zarr.is_store(names):
        return zarr.open_zip(path, file, split, stack)

    def column_named(name: str) -> Any:
        with decoding(f"array {name}"):
            member = file.getinfo(f"{name}.npy")
            return NpyColumn(lambda: file.open(member), member.file_size, f"array {name}", stack).checked()

    if manifest is not None and split is None:
        return archive_versions.source_of(manifest, lambda stream: archive.take_from_arrays(stream, column_named))
    arrays = [name[:-4] for name in names if name.endswith(".npy") and not name.startswith("__MACOSX/")]
    if not arrays:
        is_torch = any(name.endswith("data.pkl") for name in names)
        raise InvalidInputError("the file is a torch.save pickle" if is_torch else "the archive holds no .npy arrays")
    return groups.source_of("npz", nest_by_slashes({name: column_named(name) for name in arrays}), split)


def write(path: Path, content: archive.ExportContent) -> None:
    """Write an export. A zip file takes one member at a time, so the arrays gather in a nameless file beside it."""
    arrays = [array for stream in content.streams for array in archive.plain_arrays(stream)]
    rows = dict.fromkeys(arrays, 0)
    places: dict[archive.ValueStream, list[tuple[int, int]]] = {array: [] for array in arrays}  # offsets and sizes

    @gated  # an interrupt within `zipfile` would come out as another error
    def pack(spool: IO[bytes]) -> None:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED if content.repeats_frames else zipfile.ZIP_STORED) as file:
            file.writestr(_MANIFEST, json.dumps(content.manifest))
            for array in arrays:
                shape = (rows[array], *array.shape)
                header = {"descr": npy.dtype_to_descr(array.dtype), "fortran_order": False, "shape": shape}
                with file.open(f"{array.name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, header)
                    for offset, size in places[array]:
                        handle_signals()
                        spool.seek(offset)
                        member.write(spool.read(size))

    with tempfile.TemporaryFile(dir=path.parent) as spool:
        for array, piece, _ in archive.plain_pieces(content):
            rows[array] += len(piece)
            places[array].append((spool.tell(), piece.nbytes))
            spool.write(as_bytes(piece).data)
        pack(spool)
