"""Recognizes files that xgraph cannot read, in order to say what to do. None is ever unpickled."""

from __future__ import annotations

import re

from xgraph import _native

_EXPORT = "load(torch.export.export(model, example_inputs))"
_CHECKPOINT = (
    "this is a PyTorch checkpoint, which holds weights or pickled code, but no graph. Build the"
    f" model in PyTorch, load this file into it, and use {_EXPORT}, or export it to ONNX"
)
#: The entry that tells each kind of PyTorch's zip archives, in the order to look for them.
_ARCHIVES = {
    b"/archive_format": "this is PyTorch's .pt2 archive, which can run code as it is opened. If you"
    " trust it, use load(torch.export.load(path))",
    b"/constants.pkl": "this is a PyTorch archive of TorchScript. If you trust it, open it with"
    " torch.jit.load, and convert it with torch.onnx.export(..., dynamo=False). From the model's"
    f" source, use {_EXPORT}",
    b"/data.pkl": _CHECKPOINT,
}
#: A zip archive lists its entries at its end, within this many bytes for any model.
_DIRECTORY = 1 << 22
#: Before it used zip archives, torch.save began with a pickle of this number.
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
#: A pickle starts with its protocol, and then with a frame, a class, a dict or a list.
_PICKLE = re.compile(rb"\x80(?:[\x02\x03][c}\]]|[\x04\x05]\x95)")


def advice_for(data: memoryview) -> str | None:
    """What kind of file this is, and how to get a graph from it."""
    start = bytes(data[:256])
    if start.startswith(b"PK\3\4"):
        names = start + bytes(data[-_DIRECTORY:])
        found = (advice for entry, advice in _ARCHIVES.items() if entry in names)
        return next(found, "this is a zip archive; unpack it, and load the model in it")
    if start.startswith(b"\x80") and _TORCH_MAGIC in start[:32]:
        return _CHECKPOINT
    if _PICKLE.match(start):
        return (
            "this is a Python pickle, which can run code as it is opened. If it holds a PyTorch"
            f" model that you trust, open it there and use {_EXPORT}"
        )
    if start.startswith(_native.FILE_MAGIC):
        return (
            "this is a compiled program, which holds no graph. Only the C library runs it; load the"
            " model that it was compiled from"
        )
    if start[4:8] == b"ORTM":
        return "this is ONNX Runtime's .ort format; load the .onnx file that it was made from"
    if start[4:8] == b"FT01":
        return "this is a .ptd file, which holds only weights; load the .pte beside it"
    if start.startswith(b"version https://git-lfs"):
        return "this is a pointer to a file in Git LFS; fetch that with 'git lfs pull'"
    return None
