"""PyTorch modules to export. Each maker returns a module and the shapes of its inputs."""

import torch
from torch import nn
from torch.nn import functional as F


class Function(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, *inputs):
        return self.function(*inputs, **self.layers)


def elementwise():
    def forward(x, y):
        names = "abs neg exp sin cos tanh erf floor ceil round sigmoid sign relu square isnan isinf"
        results = [getattr(torch, name)(x) for name in names.split()]
        results += [f(x.abs() + 1) for f in (torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal)]
        results += [f(x) for f in (F.silu, F.gelu, F.hardswish, F.hardsigmoid, F.relu6, F.elu)]
        names = "mul div minimum maximum remainder fmod atan2 eq ne lt le gt ge"
        results += [getattr(torch, name)(x, y) for name in names.split()]
        whole = (x * 9).int()
        return (
            *results,
            *(torch.add(x, y, alpha=10), torch.sub(x, y, alpha=0.5), 2 - x, x**3, x > 0.5),
            *(F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), x.clamp(min=-0.3)),
            *(torch.where((x > 0) & ~(y > 0), x, y), x.masked_fill(y > 0, -2.0), whole > 2.5),
            *(whole.div(4, rounding_mode="trunc"), whole // 4, whole / 4, whole * 0.5),
        )

    return Function(forward), [(3, 5), (5,)]


def images():
    def forward(x, conv, depthwise, up, line, norm, groups, prelu):
        y = F.relu(conv(x))
        return (
            *(depthwise(y), up(y), line(y.flatten(2)), norm(x), groups(y), prelu(y)),
            F.max_pool2d(y, 3, 2, 1, ceil_mode=True),
            *F.max_pool2d(x, (3, 2), 2, 1, dilation=(2, 1), return_indices=True),
            F.avg_pool2d(y, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(y, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(y, 2, divisor_override=3),
            F.adaptive_avg_pool2d(y, 1),
            F.interpolate(y, scale_factor=2),
            F.interpolate(y, scale_factor=1.7),
            F.interpolate(y, (5, 11), mode="bilinear"),
            F.interpolate(y, (5, 11), mode="bilinear", align_corners=True),
            F.pad(y, (1, 2, 0, 1), value=0.5),
        )

    norm = nn.BatchNorm2d(3)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    layers = {
        "conv": nn.Conv2d(3, 4, (3, 2), (1, 2), (2, 1), dilation=(2, 1)),
        "depthwise": nn.Conv2d(4, 8, 3, groups=4),
        "up": nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
        "line": nn.Conv1d(4, 2, 3, 2, 1),
        "norm": norm,
        "groups": nn.GroupNorm(2, 4),
        "prelu": nn.PReLU(4),
    }
    return Function(forward, **layers), [(2, 3, 8, 10)]


def rows():
    def forward(x, block, table):
        ids = x.argmax(-1)
        return (
            *(block(x), table(ids), x.log_softmax(1), x.softmax(1), x @ x.mT, x.cumsum(1)),
            *(x.sum((0, 2)), x.mean(1, keepdim=True), x.amax(1), x.amin((0, 1)), (x > 1).any(1)),
            *(x[:, 1:-1, ::2], x[1], x[:, ids[0] % 5], x.gather(2, ids[..., None]), x.flip(1)),
            *(*x.split([3, 5], -1), torch.cat([x, x * 2, x], 1), x.repeat(1, 2, 1)),
            *(x[:, None].expand(-1, 3, -1, -1), x.index_select(2, ids[0]), F.pad(x, (1, 2))),
            *(x.as_strided((4, 1, 5), (1, 7, 4), 3), x.as_strided((3, 4), (2, 9))),
            x + torch.arange(8) + torch.full((5, 1), 0.5) + torch.ones_like(x),
        )

    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return Function(forward, block=block, table=nn.Embedding(8, 3)), [(2, 5, 8)]


def classifier():
    module = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Hardswish()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    return module, [(4, 3, 12, 12)]


def interrupted():
    """XNNPACK has no running sum, so this takes two delegates."""

    def forward(x, first, second):
        return second(first(x).relu().cumsum(1).flip(0))

    return Function(forward, first=nn.Linear(6, 7), second=nn.Linear(7, 2)), [(4, 6)]
