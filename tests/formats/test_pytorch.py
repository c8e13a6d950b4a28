"""`torch.export` programs and `torch.compile`, against eager PyTorch."""

import subprocess
import sys

import numpy as np
import pytest

import xgraph as xg
from xgraph.formats.executorch import vulkan_payload

torch = pytest.importorskip("torch")
nn, F, Dim = torch.nn, torch.nn.functional, torch.export.Dim

tree_leaves = torch.utils._pytree.tree_leaves
pytestmark = pytest.mark.filterwarnings("ignore")


class Lambda(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_buffer = type(member) is torch.Tensor
            (self.register_buffer if is_buffer else self.__setattr__)(name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def sessions(monkeypatch):
    """The sessions that the back end opens."""
    opened = []

    def session(*args, **options):
        opened.append(xg.Session(*args, **options))
        return opened[-1]

    monkeypatch.setattr("xgraph.torch_backend.Session", session)
    return opened


def loaded(module, *inputs, dynamic=None):
    shapes = dynamic and (dynamic,) if isinstance(module, Lambda) else dynamic
    return xg.load(torch.export.export(module, inputs, dynamic_shapes=shapes))


def compiled(module, **options):
    from xgraph.torch_backend import backend  # It takes seconds, so not in every worker.

    return torch.compile(module, backend=backend, **options)


def check(actual, expected):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        theirs = torch.as_tensor(theirs).detach()
        torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=1e-4, atol=1e-5)


def test_order_statistics_and_running_extremes():
    def forward(_, x):
        plain = x[2:]
        ranks = x.median(), plain.median(), x.median(1), x.median(0, True), plain.kthvalue(2)
        found = torch.searchsorted(plain[:, 0].sort()[0], plain, right=True, out_int32=True)
        return ranks, x.round().cummax(1), x.cummin(-2), found

    x = torch.randn(6, 6)
    x[1, 2] = x[1, 4] = torch.nan
    results = xg.Session(loaded(Lambda(forward), x, dynamic=({0: Dim.AUTO},)))(x)
    for ours, theirs in zip(results, tree_leaves(forward(None, x)), strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


def test_an_export_keeps_fused_forms_and_dynamic_sizes():
    def forward(m, image):
        tokens = m.norm(m.stem(image).flatten(2).mT)
        heads = m.project(tokens).unflatten(-1, (4, 4)).transpose(1, 2)
        keys = heads[:, :2]
        mixed = F.scaled_dot_product_attention(heads, keys, keys, is_causal=True, enable_gqa=True)
        return {"tokens": F.gelu(mixed) * image.shape[2] ** -0.5, "rest": (None, image.shape[0])}

    stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    module = Lambda(forward, stem=stem, norm=nn.LayerNorm(8), project=nn.Linear(8, 16)).eval()
    sizes = {0: Dim("batch"), 2: Dim.AUTO}
    graph = loaded(module, torch.randn(2, 3, 9, 7), dynamic=(sizes,))
    assert graph.inputs[0].shape == ("batch", 3, "inputs_0_dim2", 7)
    assert [port.name for port in graph.outputs] == ["tokens", "rest.1"]
    ops = {value.op.name for value in graph.values}
    assert {"attention", "conv2d", "fully_connected", "gelu", "layer_norm"} <= ops
    stem_alone, x = graph.extract(outputs=["stem"]), torch.randn(1, 3, 9, 7)
    check(xg.Session(stem_alone)(x), stem(x))
    bias = torch.randn(16)
    session = xg.Session(graph.replace({"project.bias": bias.numpy()}))
    module.project.bias.data = bias
    for shape in (1, 3, 13, 7), (5, 3, 8, 7):
        x = torch.randn(shape)
        expected = module(x)
        check(session(x), (expected["tokens"], shape[0]))


def test_operators_that_pytorch_spells_out():
    def forward(_, x, picks):
        filled, ends = x.clone(), torch.tensor([2, 2, 8], dtype=torch.int32)
        rows = (x.flatten()[:8] > 0.5).bfloat16().expand(3, 8, 8).triu()
        starts = torch.tensor([0, 2, 2])
        filled[x > 0.5] = 2.0
        filled[:, 1] += 1
        filled[0].diagonal(1, 1, 2).fill_(3)
        return (
            filled,
            F.adaptive_avg_pool2d(x, (4, 3)),
            F.instance_norm(x),
            F.interpolate(x, scale_factor=1.5, mode="bicubic"),
            F.interpolate(x, scale_factor=(1.1, 1.4), mode="bilinear"),
            F.interpolate(x, (4, 3), mode="bicubic", antialias=True),
            F.conv3d(x[:, None], x[:, None, :2, :2, :2], padding=1),
            F.unfold(x, 2),
            x[picks, :, picks].tril().log1p().nan_to_num(),
            x.mT.contiguous().mT.as_strided((3, 2), (5, 1), 1),
            torch.einsum("abcd,abed->ace", x, x).std(-1),
            x.half().float(),
            torch._grouped_mm(rows[0], rows.cumsum(0).mT, ends).float(),
            x[:, 1:, ::2].unfold(-1, 3, 2).diagonal(0, 1, 2),
            [
                F.embedding_bag(picks.abs(), x[0, 0], starts, mode=mode, padding_idx=0)
                for mode in ("sum", "mean", "max")
            ],
        )

    inputs = torch.rand(2, 3, 6, 5), torch.tensor([1, 0, -1])
    check(xg.Session(loaded(Lambda(forward), *inputs))(*inputs), forward(None, *inputs))


def test_sizes_that_the_export_ruled_out_are_errors():
    module = Lambda(lambda _, x, y: x.sum() + y if x.shape[0] > 4 else y)
    sizes = {0: Dim.AUTO}, {0: 2 * Dim("half", max=4)}
    session = xg.Session(loaded(module, torch.ones(6), torch.ones(4), dynamic=sizes))
    check(session(torch.ones(5), torch.ones(8)), torch.full((8,), 6.0))
    for lengths in (4, 4), (5, 3), (5, 10):
        with pytest.raises(xg.Error, match="the export needs"):
            session(*map(torch.ones, lengths))


def test_mutated_buffers_are_state_and_mutated_inputs_are_outputs():
    def forward(m, x, position):
        m.cache[position] = x
        m.gain.mul_(2)
        x.add_(1)
        return m.cache.sum(0) * m.gain

    module = Lambda(forward, cache=torch.zeros(4, 3), gain=torch.ones(()))
    graph = loaded(module, torch.ones(1, 3), torch.tensor([0]))
    assert {"cache", "gain"} <= {state.name for state in graph.states}
    assert [port.name for port in graph.outputs] == ["output0", "inputs_0_updated"]
    session = xg.Session(graph)
    state = session.new_state()
    for step in range(3):
        x, position = torch.randn(1, 3), torch.tensor([step])
        check(session(x, position, state=state), (module(x, position), x))


def test_control_flow_and_sizes_that_depend_on_data():
    def forward(_, x, limit):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        steps, y = torch.while_loop(
            lambda i, _: i < limit, lambda i, y: (i + 1, y * 2), (torch.tensor(0), y)
        )
        count = steps.item()
        torch._check(count >= 0)
        return y, torch.arange(count) * x[0].item()

    graph = loaded(Lambda(forward), torch.ones(3), torch.tensor(2))
    session = xg.Session(graph)
    for sign, function, steps in (1, torch.sin, 3), (-1, torch.cos, 0):
        x = torch.rand(3) * sign
        check(session(x, np.array(steps)), (function(x) * 2**steps, torch.arange(steps) * x[0]))


def test_one_error_lists_what_is_unsupported():
    module = Lambda(lambda _, x: torch.linalg.inv(F.dropout(x)).to(torch.int16))
    with pytest.raises(xg.Error, match=r"(?s)eval\(\).*linalg_inv.*int16"):
        loaded(module, torch.ones(2, 2))
    with pytest.raises(xg.Error, match=r"torch\.export\.export"):
        xg.load(module)


def test_a_payload_takes_tensors():
    weight = nn.Parameter(torch.arange(6.0).reshape(2, 3))
    rows = np.array([0, 3, 1, 4, 2, 5], np.float32).tobytes()
    tensors = [weight.T, torch.ones(1, dtype=torch.bfloat16), np.int32([7])]
    assert vulkan_payload(tensors) == vulkan_payload([rows, b"\x80\x3f", b"\7\0\0\0"])


def test_torch_is_imported_only_by_the_user():
    script = (
        "import sys, xgraph as xg; b = xg.Builder();"
        "xg.Session(xg.load(b.output('y', b.input('x', [1])).build().to_bytes()));"
        "import xgraph.formats.executorch; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def network():
    return nn.Sequential(
        nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 3)
    ).eval()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_results_follow_the_weights(mode, sessions):
    with mode():
        module, x = network(), torch.randn(1, 2, 3, 3)
        fast, weight = compiled(module), module[3].weight
        views = []
        changes = [
            lambda: weight.mul_(2),
            lambda: weight.data[1, 7].add_(1),
            lambda: module[1].running_mean.add_(1),
            lambda: module.load_state_dict(network().state_dict()),
            lambda: setattr(weight, "data", torch.randn(3, 36)),
            lambda: views.append(weight.detach().numpy()) or views[0].fill(1),
            lambda: views[0].fill(2),
            lambda: module.load_state_dict(network().state_dict(), assign=True),
        ]
        check(fast(x), module(x))
        for count, change in enumerate(changes, 2):
            change()
            for _ in range(2):
                check(fast(x), module(x))
            assert len(sessions) == count
        assert all(len(session.graph.inputs) == 1 for session in sessions)


@torch.no_grad()
def test_weights_that_graphs_share_or_that_lie_elsewhere(tmp_path):
    torch.save(torch.randn(3, 3), tmp_path / "weight.pt")
    mapped = nn.Parameter(torch.load(tmp_path / "weight.pt", mmap=True))
    bias = np.zeros(3, np.float32)
    module = nn.Linear(3, 3)
    module.weight, module.bias = mapped, nn.Parameter(torch.from_numpy(bias))
    fast, inputs = compiled(module), [torch.randn(3), torch.randn(2, 3)]
    for change in lambda: None, lambda: mapped.data.neg_(), lambda: bias.fill(1):
        change()
        check(list(map(fast, inputs)), list(map(module, inputs)))


@torch.no_grad()
def test_modules_of_one_class_keep_their_own_sessions(sessions):
    layers, x = [nn.Linear(3, 3), nn.Linear(3, 3)], torch.randn(2, 3)
    apply = compiled(lambda layer, x: layer(x))
    for layer in layers * 2:
        check(apply(layer, x), layer(x))
    assert len(sessions) == 2


def test_compiling_with_dynamic_sizes_numbers_and_mutation(sessions):
    def forward(m, x, offset):
        m.calls += 1
        y = (x.mT * m.calls)[offset:] + offset
        return y, x.shape[0] + 1

    eager, module = (Lambda(forward, calls=torch.zeros(())) for _ in range(2))
    fast = compiled(module, dynamic=True, options={"threads": 1})
    for shape, offset in ((3, 5), 2), ((4, 7), 3), ((6, 9), 4):
        x = torch.randn(shape)
        ours, theirs = fast(x, offset), eager(x, offset)
        check(ours, theirs)
        assert ours[0].stride() == theirs[0].stride()
    assert len(sessions) == 1
    assert module.calls == 3


@torch.no_grad()
def test_the_fast_path_of_an_encoder_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    check(compiled(layer)(x, None, padding), layer(x, None, padding))


def test_a_function_without_results():
    assert compiled(lambda x: (x + 1, None)[1])(torch.ones(1)) is None


def test_only_asking_for_a_gradient_fails():
    def forward(m, x):
        with torch.no_grad():
            fixed = m.layer(x)
        return fixed, m.layer(x).relu()

    module, x = Lambda(forward, layer=nn.Linear(3, 3)), torch.randn(2, 3)
    fixed, y = compiled(module)(x)
    check((fixed, y), module(x))
    assert torch.is_grad_enabled()
    assert not fixed.requires_grad
    with pytest.raises(xg.Error, match="computes no gradients"):
        y.sum().backward()
    hidden = module.layer(x)
    compiled(lambda x: x.relu_().sum())(hidden)
    with pytest.raises(xg.Error, match="computes no gradients"):
        hidden.sum().backward()
