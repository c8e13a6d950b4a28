"""A file that holds no graph that xgraph reads is recognized, and the error says what to do."""

import io
import pickle
import warnings
import zipfile

import pytest

import xgraph as xg


def refusal(data):
    with pytest.raises(xg.Error) as raised:
        xg.load(data)
    return str(raised.value)


def saved(save, model, **options):
    file = io.BytesIO()
    save(model, file, **options)
    return file.getvalue()


def test_the_files_of_pytorch():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(2, 2)
    for model in layer, layer.state_dict():
        for is_zip in False, True:
            message = refusal(saved(torch.save, model, _use_new_zipfile_serialization=is_zip))
            assert "PyTorch checkpoint" in message and "torch.export.export" in message
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        script = saved(torch.jit.save, torch.jit.trace(layer, torch.ones(2)))
    assert "TorchScript" in refusal(script)


def test_zip_archives():
    for entry, advice in ("m/archive_format", "torch.export.load"), ("m.onnx", "unpack it"):
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("m/data/weights", bytes(1000))
            archive.writestr(entry, "pt2")
        assert advice in refusal(file.getvalue())


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_is_never_opened(protocol, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    assert "pickle" in refusal(pickle.dumps(Marker(), protocol))
    assert not (tmp_path / "opened").exists()


def test_a_compiled_program(tmp_path):
    b = xg.Builder()
    xg.compile(b.output("y", -b.input("x", (2,))).build(), tmp_path / "model.xgp")
    assert "Only the C library runs it" in refusal(tmp_path / "model.xgp")


def test_other_files_that_pass_for_models():
    assert "git lfs pull" in refusal(b"version https://git-lfs.github.com/spec/v1\noid sha256:0")
    assert ".onnx file" in refusal(b"\x14\0\0\0ORTM" + bytes(40))
