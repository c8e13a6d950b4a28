"""Fourier transforms, resizing with filters and `conv3d`, against other libraries."""

import numpy as np
import pytest
from onnx_models import check, load, model, normal

import xgraph as xg


def session_of(function, shape, device=xg.Session, dtype="float32"):
    b = xg.Builder()
    return device(b.output("y", function(b.input("x", shape, dtype))).build())


def assert_close(actual, wanted, tolerance=2e-6):
    if np.iscomplexobj(wanted):
        wanted = np.stack([wanted.real, wanted.imag], -1)
    assert actual.shape == wanted.shape
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * abs(wanted).max(initial=0))


@pytest.mark.parametrize("n", [129, 3 * 251, 1021, 4099, 2 * 3 * 5 * 7 * 11 * 13, 1 << 17])
def test_rfft_of_fixed_lengths(n):
    session = session_of(lambda x: x.rfft(), ("batch", n))
    for x in normal(3, n), normal(0, n):
        assert_close(session(x), np.fft.rfft(x.astype(float)))


def test_rfft_and_irfft_of_dynamic_lengths(device):
    forward = session_of(lambda x: x.rfft(), (2, "n"), device)
    back = session_of(lambda x: x.irfft(), (2, "bins", 2), device)
    for n in 1, 331, 300:
        x = normal(2, n)
        assert_close(forward(x), np.fft.rfft(x.astype(float)))
    x = normal(2, 34, 2)
    assert_close(back(x), np.fft.irfft(x @ [1, 1j]))


def test_few_programs_serve_all_lengths():
    session = session_of(lambda x: x.rfft(), ("n",))
    for n in range(700, 1000, 7):
        assert_close(session(normal(n)), np.fft.rfft(normal(n).astype(float)))
    assert len(session.backend.programs) == 1
    assert len({step.nodes for step in session.plan({"x": normal(9)}).steps}) == 1


@pytest.mark.parametrize("n", [1, 2, 9, 16, 17, 40])
def test_lengths_cut_and_pad(n):
    x = normal(3, 9, 2)
    assert_close(session_of(lambda x: x.irfft(n), x.shape)(x), np.fft.irfft(x @ [1, 1j], n))
    assert_close(session_of(lambda x: x.rfft(n), (3, "m"))(x[..., 0]), np.fft.rfft(x[..., 0], n))


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (lambda x: x.rfft(), (2, 0), "at least 1"),
        (lambda x: x.rfft(), (), "needs an axis"),
        (lambda x: x.irfft(), (4, 3), "must be 2"),
        (lambda x: x.irfft(), (1, 2), "at least 1"),
        (lambda x: x.stft(8, 2), (7,), "shorter than a frame"),
        (lambda x: x.stft(4, 0), (7,), "hop"),
        (lambda x: x.stft(4, 1, [1.0]), (7,), "window's length"),
        (lambda x: x.resize_cubic(3), (1, 0, 2, 1), "without pixels"),
        (lambda x: x.conv3d(normal(1, 3, 1, 1, 1)), (1, 2, 2, 2, 1), "depth 3 exceeds"),
        (lambda x: x.conv3d(normal(1, 1, 1, 1, 1), stride=(1, 1)), (1, 2, 2, 2, 1), "depth"),
    ],
)
def test_bad_arguments(function, shape, message):
    with pytest.raises(xg.Error, match=message):
        session_of(function, shape)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("settings", ["axis = 1", "axis = 2", "axis = 1, inverse = 1"])
def test_onnx_dft(parts, settings):
    proto = model(f"(float[b, 8, m, {parts}] x) => (float y)", f"y = DFT<{settings}>(x)")
    check(proto, [normal(2, 8, 5, parts)], device=xg.Session)


def test_onnx_stft_of_a_dynamic_signal(device):
    proto = model(
        "(float[b, n, 1] x) => (float y)", "w = HannWindow(size)  y = STFT(x, hop, w, size)",
        hop=64, size=256,
    )  # fmt: skip
    check(proto, [normal(2, 1000, 1)], [normal(1, 256, 1)], device=device, tolerance=1e-4)


@pytest.mark.parametrize(("bands", "length", "top"), [(80, 400, 8000.0), (40, 63, 7000.0)])
def test_onnx_mel_weights(bands, length, top):
    body = "y = MelWeightMatrix(bands, n, rate, low, top)"
    check(model("() => (float y)", body, bands=bands, n=length, rate=16000, low=20.0, top=top), [])


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bicubic", "bilinear"])
def test_resizing_at_dynamic_sizes_as_pytorch_does(mode, antialias):
    torch = pytest.importorskip("torch")
    b = xg.Builder()
    x, like = b.input("x", (1, "h", "w", 3), np.uint8), b.input("like", ("rows", "columns"))
    for name, image in ("bytes", x), ("floats", x.astype(np.float32)):
        resize = image.resize_cubic if mode == "bicubic" else image.resize_bilinear
        b.output(name, resize(like.shape, antialias=antialias))
    session = xg.Session(b.build())
    for source, size in ((90, 70), (13, 17)), ((9, 50), (31, 20)):
        pixels = np.random.default_rng(0).integers(0, 256, (1, *source, 3), np.uint8)
        planes = torch.tensor(pixels).permute(0, 3, 1, 2).float()
        wanted = torch.nn.functional.interpolate(planes, size, mode=mode, antialias=antialias)
        wanted = wanted.permute(0, 2, 3, 1).numpy()
        rounded, exact = session(pixels, np.zeros(size, np.float32))
        assert_close(exact, wanted, 2e-5)
        assert rounded.dtype == np.uint8
        assert abs(rounded - wanted.clip(0, 255)).max() < 0.51


def test_onnx_resize_crops_a_region_that_is_an_input(device):
    body = 'y = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">'
    signature = "(float[1, 2, h, w] x, float[8] roi) => (float y)"
    proto = model(signature, body + "(x, roi, , sizes)", sizes=[1, 2, 5, 4])
    roi = np.float32([0, 0, 0.2, -0.1, 1, 1, 0.7, 0.9])
    check(proto, [normal(1, 2, 9, 11), roi], device=device)


@pytest.mark.parametrize("settings", ['mode = "nearest"', 'mode = "cubic", antialias = 1'])
def test_onnx_resize_by_scales_that_a_run_gives(settings):
    body = f"scales = Concat<axis = 0>(ones, s)  y = Resize<{settings}>(x, , scales)"
    proto = model("(float[1, 2, h, w] x, float[2] s) => (float y)", body, ones=[1.0, 1.0])
    assert load(proto).outputs[0].shape[:2] == (1, 2)
    scales = np.float32([[0.6, 1.7], [0.3, 2]])
    check(proto, *([normal(1, 2, 10, 8), s] for s in scales), device=xg.Session)


def test_onnx_dynamically_quantized_convolution_of_a_volume():
    body = "q, s, z = DynamicQuantizeLinear(x)  i = ConvInteger(q, w, z)  f = Cast<to = 1>(i)"
    body += "  m = Mul(s, unit)  y = Mul(f, m)"
    filter = np.arange(48, dtype=np.uint8).reshape(3, 2, 2, 2, 2)
    proto = model("(float[1, 2, 4, 4, 4] x) => (float y)", body, unit=0.1, w=filter)
    check(proto, [normal(1, 2, 4, 4, 4)], device=xg.Session)


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_conv3d_as_pytorch_does(groups):
    torch = pytest.importorskip("torch")
    x, filter, bias = normal(2, 7, 6, 5, 4), normal(8, 3, 2, 3, 4 // groups), normal(8)
    settings = {"stride": (2, 1, 2), "padding": (2, 0, 1), "dilation": (2, 1, 1), "groups": groups}
    session = session_of(lambda x: x.conv3d(filter, bias, **settings), ("n", "d", "h", 5, 4))
    operands = (torch.tensor(array).movedim(-1, 1) for array in (x, filter))
    wanted = torch.conv3d(*operands, torch.tensor(bias), **settings).movedim(1, -1)
    assert_close(session(x), wanted.numpy())
