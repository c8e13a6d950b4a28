"""Where a .pte file keeps its bytes: segments, named data, and .ptd files beside it."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from xgraph.errors import Error
from xgraph.formats import flatbuffer as fb
from xgraph.formats.foreign import entry, present, require
from xgraph.formats.storage import read_file


class _Segmented:
    """A FlatBuffer followed by segments, some of which have names."""

    def __init__(self, data: memoryview, schema: str, magic: bytes, base_at: int) -> None:
        self.data, self.root = data, fb.read(fb.load_schema(schema), data)
        self._base: int | None = None
        if data[8:12] == magic:
            (self._base,) = struct.unpack("<Q", fb.span(data, base_at, 8, "the extended header"))
        self.names = {named.key: named for named in self.root.named_data}

    def named_segment(self, key: str, tensor: fb.Table | None) -> memoryview:
        """Where the file says what tensor these bytes are, that must be `tensor`."""
        layout = getattr(self.names[key], "tensor_layout", None)
        if layout and tensor:
            require(
                all(getattr(tensor, field) == setting for field, setting in vars(layout).items()),
                f"the stored constant {key!r:.80} has another type, shape or order than expected",
            )
        return self.segment(self.names[key].segment_index)

    def segment(self, index: int) -> memoryview:
        place = entry(self.root.segments, index, "segment")
        if not place.size:
            return self.data[:0]
        base = present(self._base, "the extended header, which locates segments,")
        return fb.span(self.data, base + place.offset, place.size, f"segment {index}")


def _data_file(path: Path) -> _Segmented:
    data = read_file(path)
    try:
        if fb.identifier(data) != b"FT01":
            raise Error(f"a .ptd file is marked FT01, not {fb.identifier(data)!r}")
        file = _Segmented(data, "executorch_data", b"FH01", base_at=32)
        require(not file.root.version, f"the schema version must be 0, not {file.root.version}")
        return file
    except Error as error:
        raise Error(f"{str(path)!r}: {error}") from None


class Container(_Segmented):
    def __init__(self, data: memoryview, path: Path | None, data_files: Sequence[Path]) -> None:
        super().__init__(data, "executorch_program", b"eh00", base_at=24)
        self._path, self._data_files = path, data_files

    def payload(self, reference: fb.Table) -> memoryview:
        require(reference.location in (0, 1), f"the location {reference.location} is unknown")
        if reference.location:
            return self.segment(reference.index)
        return entry(self.root.backend_delegate_data, reference.index, "inline payload").storage

    def constant(self, index: int) -> memoryview:
        """The bytes from a constant's start to the end of whatever holds it."""
        table = self.root.constant_segment
        if table is None or not table.offsets:
            return entry(self.root.constant_buffer, index, "constant").storage
        return self.segment(table.segment_index)[entry(table.offsets, index, "constant") :]

    def initial_value(self, table_index: int, index: int) -> memoryview:
        """As `constant`, for a mutable buffer."""
        table = entry(self.root.mutable_data_segments, table_index, "table of mutable data")
        return self.segment(table.segment_index)[entry(table.offsets, index, "mutable buffer") :]

    def named(self, key: str, tensor: fb.Table | None = None) -> memoryview:
        if key in self.names:
            return self.named_segment(key, tensor)
        found = {
            path.name: file.named_segment(key, tensor)
            for path, file in self._externals.items()
            if key in file.names
        }
        if not found:
            raise Error(
                "its constants are in a .ptd file that was not found; put that beside the .pte"
                " file and load by path, or pass data_files= to xgraph.formats.executorch.load"
            )
        first, *others = found.values()
        if any(other != first for other in others):
            raise Error(
                f"the files {sorted(found)} disagree on a constant; give the right one the name"
                " of the .pte file, or pass data_files= to xgraph.formats.executorch.load"
            )
        return first

    @cached_property
    def _externals(self) -> dict[Path, _Segmented]:
        """The files given, or else the program's namesake, or else all those beside it."""
        paths = self._data_files
        if not paths and self._path:
            namesake = self._path.with_suffix(".ptd")
            paths = [namesake] if namesake.exists() else sorted(self._path.parent.glob("*.ptd"))
        return {path: _data_file(path) for path in paths}
