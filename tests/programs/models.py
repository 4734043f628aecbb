"""The pieces of models."""

from programs.piece import Piece as P

VECTOR, IMAGE, SEQUENCE, TOKENS = 'randn(n, 6)', 'randn(n, 2, 6, 6)', 'randn(n, 3, 4)', 'randint(7, (n, 3))'
LARGE_IMAGE = 'randn(n, 2, 17, 18)'

STEMS = [
    *[(VECTOR, P('h = self.a(x).tanh()', 'self.a = nn.Linear(6, 6)'))] * 5,
    (VECTOR, P('h = self.a(x.mul_(0.5))', 'self.a = nn.Linear(6, 6, bias=False)')),
    (VECTOR, P('h = self.b(self.a(x).relu_())', 'self.a, self.b = nn.Linear(6, 48), nn.Linear(48, 6)')),
    (IMAGE, P('h = F.max_pool2d(self.a(x).relu(), 2).mean((2, 3))', 'self.a = nn.Conv2d(2, 6, 3, padding=1)')),
    (IMAGE, P('h = self.b(self.a(x)).amax((2, 3))', 'self.a, self.b = nn.Conv2d(2, 6, 3, 2), nn.BatchNorm2d(6)')),
    (IMAGE, P('h = F.group_norm(self.a(x), 2).flatten(1)[:, 3::9]', 'self.a = nn.Conv2d(2, 6, 4, groups=2)')),
    (IMAGE, P('h = F.dropout2d(self.a(x), 0.2, self.training).mean((2, 3))', 'self.a = nn.ConvTranspose2d(2, 6, 2)')),
    (IMAGE, P('h = self.a(x)\nh.flatten(1)[:, ::2] *= 0.5\nh = h.mean((2, 3))', 'self.a = nn.Conv2d(2, 6, 3)')),
    (SEQUENCE, P('h = self.a(x).mean(2)', 'self.a = nn.Conv1d(3, 6, 2, dilation=2)')),
    (SEQUENCE, P('h = self.a(x)[0][:, -1]', 'self.a = nn.GRU(4, 6, batch_first=True)')),
    (SEQUENCE, P('h = self.a(x[:, 1], self.a(x[:, 0]))[0]', 'self.a = nn.LSTMCell(4, 6)')),
    (
        SEQUENCE,
        P('h = self.a(x, x, x)[0].flatten(1)[:, ::2]', 'self.a = nn.MultiheadAttention(4, 2, batch_first=True)'),
    ),
    (TOKENS, P('h = self.a(x).mean(1)', 'self.a = nn.Embedding(7, 6, padding_idx=0)')),
    (
        TOKENS,
        P(
            'h = self.a(x)\nh = F.scaled_dot_product_attention(h, h, h, is_causal=True)[:, -1]',
            'self.a = nn.Embedding(7, 6)',
        ),
    ),
]

BLOCK_STEM = P('h = self.a(x)', 'self.a = nn.Conv2d(2, 4, 3, padding=1)')
BLOCK_END = P('h = F.adaptive_avg_pool2d(h, 2).flatten(1)[:, 1::2][:, :6]')
_BLOCK_LAYERS = """BatchNorm2d(4, 0.01); BatchNorm2d(4, 0.01, affine=False, track_running_stats=False); GroupNorm(2, 4)
InstanceNorm2d(4, 0.01, affine=True); GELU(); GELU('tanh'); SiLU(True); Tanh(); Sigmoid(); ELU(0.7, True); SELU()
ReLU(); LeakyReLU(0.2, True); ReLU6(); Mish(); Dropout2d(0.2); Dropout(0.2); MaxPool2d(2, 1); MaxPool2d(3, 2, 1)
AvgPool2d(2); AvgPool2d(3, 1, 1); AvgPool2d(3, 2, 1, count_include_pad=False); Conv2d(4, 4, 3, 2, 1); Conv2d(4, 4, 1)
Conv2d(4, 4, (2, 3), 1, 1, groups=2); Conv2d(4, 4, 3, 1, 1, groups=4, bias=False); Conv2d(4, 4, 3, 1, 2, 2)
MaxPool2d(2)"""
IN_BLOCKS = [
    *(P('h = self.m$(h)', f'self.m$ = nn.{layer.strip()}') for layer in _BLOCK_LAYERS.replace('\n', ';').split(';')),
    P('h = F.relu(h + self.n$(self.m$(h)))', 'self.m$, self.n$ = nn.Conv2d(4, 4, 3, 1, 1), nn.BatchNorm2d(4, 0.01)'),
    P('h = h * h.mean((2, 3), keepdim=True).sigmoid()'),
    P('h = h * h.sigmoid() / 2 - 0.3 * h.mean(1, keepdim=True)'),
    P('h = h + self.p$', 'self.p$ = nn.Parameter(torch.ones(4, 1, 1))'),
]
"""What small CNNs have between their convolutions. Each takes and gives images of 4 channels."""

WIDE_STEM = P('h = self.b(self.a(x).tanh())', 'self.a, self.b = nn.Conv2d(2, 32, 1), nn.Conv2d(32, 32, 3, padding=1)')
WIDE_END = P('h = self.c(h.tanh().flatten(1)[:, ::7][:, :40])', 'self.c = nn.Linear(40, 6)')
ON_WIDE_IMAGES = [
    P('h = F.relu6(self.clamped(h), inplace=True)', 'self.clamped = nn.BatchNorm2d(32)'),
    P('h = self.lstm(h.flatten(2).mT)[0].mT.reshape(h.shape)', 'self.lstm = nn.LSTM(32, 32, batch_first=True)'),
    P('h = self.gru(h.flatten(2).mT)[0].mT.reshape(h.shape)', 'self.gru = nn.GRU(32, 16, 1, True, True, 0, True)'),
    P(
        'h = F.avg_pool1d(self.n$(self.m$(h.flatten(2))).tanh(), 3, 1, 1).reshape(h.shape)',
        "self.m$, self.n$ = nn.Conv1d(32, 32, 3, padding='same', dilation=2), nn.BatchNorm1d(32)",
    ),
    P('h = self.n$(self.m$(h[:, :, None]))[:, :, 0]', 'self.m$, self.n$ = nn.Conv3d(32, 32, 1), nn.BatchNorm3d(32)'),
    P('h = self.m$(h)', 'self.m$ = nn.BatchNorm2d(32)'),
    P('h = self.m$(h)', 'self.m$ = nn.GroupNorm(4, 32)'),
    P('h = h + self.m$(F.silu(h))', 'self.m$ = nn.Conv2d(32, 32, 3, padding=1, bias=False)'),
    P('h = self.m$(h)', 'self.m$ = nn.Conv2d(32, 32, 3, padding=1, groups=32)'),
    P('h = F.avg_pool2d(h, 2, 1)'),
    P('q = F.gelu(h.repeat(1, 1, 6, 6))\nh = F.scaled_dot_product_attention(q, q, q, is_causal=True)[..., ::7, ::7]'),
    P('q = h.repeat(1, 1, 6, 6)\nh = F.scaled_dot_product_attention(q, q, q, None, self.training / 5)[..., ::7, ::7]'),
    P('h = F.dropout(h, 0.2, self.training)'),
    P('h = h + 0.3 * torch.randn_like(h)'),
    P('h.flatten(1)[:, ::2] *= 0.5'),
    P('h.reshape(len(h), -1).mul_(0.5)'),
    P('h = h.view(len(h), 2, 16, -1).transpose(1, 2).contiguous().view(h.shape)'),
    P('h = h * (1 if h.is_contiguous() else 2)'),
    P('flat = h.flatten(1)\nh.add_(0.3)\nh = h + flat.mean(1)[:, None, None, None]'),
    P('h = h + self.b.weight.view(32, -1)[:, 5, None, None]'),
]
"""Smooth, and many depend on the layout. Each takes and gives images of 32 channels."""

_FORMULAS = """
h.relu() + 0.1 * h; F.gelu(h); F.silu(h); F.mish(h); F.elu(h); F.softplus(h); F.hardswish(h); F.leaky_relu(h, 0.2)
h.sin() + h.cos(); h.softmax(1) * 3; h.log_softmax(1) + 1; h - h.logsumexp(1, keepdim=True); h.cumsum(1) / 2
h.sigmoid().cumprod(1); h.sort(1).values; h.flip(1); h.roll(2, 1); h.roll(1, 0) * 0.3 + h; h - h.mean(0)
h.clamp(-0.5, 1); F.normalize(h, dim=1); h / (1 + h.std(1, keepdim=True)); h / (1 + h.norm())
torch.where(h > 0, h, h.expm1()); h.masked_fill(h < -0.3, 0.1); h.gather(1, h.argsort(1)); h[:, [5, 0, 0, 2, 3, 1]]
h.topk(3).values.repeat(1, 2); torch.cat(h.chunk(2, 1)[::-1], 1); torch.stack(h.unbind(1)[::-1], 1)
F.pad(h[:, 1:], (0, 1)); h + (h @ h.T).softmax(1) @ h; torch.einsum('bi,bj->bij', h, h.tanh()).mean(2) + h
h.view(-1, 2, 3).mT.reshape(-1, 6); h + h.tril(); h.erf(); h + (h.round() - h).detach() * 0.1
h * F.one_hot(h.argmax(1), 6) + h; torch.lerp(h, h.tanh(), 0.3); h.square().add(1).log()
h.scatter_add(1, h.argmax(1, keepdim=True), h[:, :1]); torch.maximum(h, h.flip(1)); F.glu(h).repeat_interleave(2, 1)
torch.atan2(h, h.square() + 1); F.layer_norm(h, (6,), eps=0.01); h - h.median(1, keepdim=True).values; h / len(h) * 4
h * 2 if len(h) < 4 else h; h.tanh() if h.shape[0] % 4 else h; h if self.training else h * 0.9
h * math.sqrt(h.size(1)) / 2; F.dropout(h, 0.3, self.training); h + 0.1 * torch.randn_like(h)
h[torch.randperm(len(h))] * 0.2 + h; h * torch.rand(6); h + torch.arange(6) / 6; h * torch.tensor([1, 2, 0, 1, -1, 1])
h + torch.eye(6).to(h)[1]; sum(h * k for k in (0.2, 0.7))
F.interpolate(h[:, None, :3], scale_factor=2, mode='linear')[:, 0]; h.index_select(1, torch.arange(6) // 2)
h.diff(1, 1, h[:, :1]); torch.linalg.solve(torch.eye(6).to(h) + h.T @ h / 9, h.T).T
h + torch.cdist(h, h.flip(1) + 1).mean(1, keepdim=True) / 5
"""
FORMULAS = [P(f'h = {formula.strip()}') for line in _FORMULAS.strip().splitlines() for formula in line.split(';')]

_LINEAR = 'self.m$ = nn.Linear(6, 6)'
_BUFFER = "self.register_buffer('b$', torch.zeros(6))"
_SCALE = """
class Scale$(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.tanh()

    @staticmethod
    def backward(ctx, g):
        return g * (1 + ctx.saved_tensors[0].cos()) / 2
"""
_SYMMETRIC = 'class Symmetric$(nn.Module):\n    def forward(self, w):\n        return w.triu() + w.triu(1).T'
_LAYERS = """Linear(6, 6); LayerNorm(6); BatchNorm1d(6, 0.01); GroupNorm(2, 6); RMSNorm(6, 0.01); PReLU(6); Dropout(0.2)
AlphaDropout(0.2); BatchNorm1d(6, 0.01, momentum=None); Sequential(nn.Linear(6, 9), nn.ReLU(True), nn.Linear(9, 6))"""

LAYERS = [
    *(P('h = self.m$(h)', f'self.m$ = nn.{layer.strip()}') for layer in _LAYERS.replace('\n', ';').split(';')),
    P('h = h + self.m$(h).tanh()', _LINEAR),
    P('h = self.m$(self.m$(h).tanh())', _LINEAR),
    P('h = self.n$(self.m$(h).tanh())', _LINEAR + '\nself.n$ = nn.Linear(6, 6)\nself.n$.weight = self.m$.weight'),
    P('h = self.m$(h).tanh() @ self.m$.weight', _LINEAR),
    P('h = self.m$(h) if len(h) < 4 else h', _LINEAR),
    P('', _LINEAR),
    P('h = self.m$(h)', _LINEAR + '\nself.m$.weight.requires_grad_(False)'),
    P('h = h * self.p$[0] + self.p$[1]', 'self.p$ = nn.ParameterList([torch.ones(6), torch.zeros(())])'),
    P('h = F.linear(h, *self.listed$)', _LINEAR + '\nself.listed$ = [self.m$.weight, self.m$.bias]'),
    P("h = self.held$['m'](h)", _LINEAR + "\nself.held$ = {'m': self.m$}"),
    P(
        'h = F.linear(h, self.m$.weight + self.u$ @ self.v$)',
        _LINEAR + '\nself.u$, self.v$ = nn.Parameter(torch.randn(6, 2) / 3), nn.Parameter(torch.randn(2, 6) / 3)',
    ),
    P('h = self.m$(h)', _LINEAR + '\nnn.utils.parametrizations.weight_norm(self.m$)'),
    P('h = self.m$(h)', _LINEAR + '\nnn.utils.parametrizations.spectral_norm(self.m$)'),
    P(
        'h = self.m$(h)',
        _LINEAR + "\nparametrize.register_parametrization(self.m$, 'weight', Symmetric$())",
        _SYMMETRIC,
    ),
    P('h = self.f$(h)', 'self.f$ = scaled$(0.7)', 'def scaled$(k):\n    return lambda h: h * k'),
    P('h = self.f$(h)', 'self.f$ = functools.partial(F.leaky_relu, negative_slope=0.3)'),
    P('h = h - self.b$\nif self.training:\n    self.b$.lerp_(h.detach().mean(0), 0.3)', _BUFFER),
    P('if self.training:\n    self.b$ = 0.5 * self.b$ + h.detach().mean(0)\nh = h - self.b$', _BUFFER),
    P('if self.training:\n    self.b$.data[1:3] += 0.1\nh = h + self.b$', _BUFFER),
    P('self.b$.view(2, 3)[0].add_(0.05)\nh = h + self.b$', _BUFFER),
    P('h = h + self.b$\nself.b$ += 0.05 * self.training', _BUFFER.replace('))', '), persistent=False)')),
    P('self.n$ += self.training\nh = h * (1 + (self.n$ % 3 == 0))', "self.register_buffer('n$', torch.tensor(0))"),
    P('self.kept$ = h', objective='loss = loss + 0.1 * model.kept$.square().mean()'),
    P('self.kept$ = h.tanh()\nh = h + self.kept$', 'self.kept$ = None'),
    P('h = self.m$(h)', _LINEAR + '\nself.m$.register_forward_hook(lambda m, x, y: y.tanh() + x[0])'),
    P('h = self.m$(h)', _LINEAR + '\nself.m$.register_forward_pre_hook(lambda m, x: x[0] * m.bias.cos())'),
    P('h = Scale$.apply(h)', top=_SCALE),
    P('h = h.clone()\nh.view(-1)[::2] *= 0.5'),
    P('h = h.clone()\nh.flatten()[1:4].zero_()'),
    P('h = h.clone()\nh.T[2] = h[:, 0].tanh()'),
    P('h = h.clone()\nh.data.mul_(0.5)'),
    P('h = h.clone()\nh.detach()[:, 0].clamp_(min=0)'),
    P('h = h.clone()\npart = h[:, :3]\nh += 0.2\nh = h + part.repeat(1, 2)'),
    P('h = h.clone()\nh.contiguous().to(h.dtype).add_(0.2)'),
    P('h = h.clone()\nh.T.reshape(-1).add_(0.2)'),
    P('out = h.new_zeros(h.shape)\nfor i in range(2):\n    out[:, i::2] = h[:, 3 * i : 3 * i + 3]\nh = out'),
    P('h = h.clone()\nh[h < -0.2] = 0.1'),
]

AWKWARD_LAYERS = [
    P('h = h * 0.5 if h.mean() > 0 else h'),
    P('h = h / (1 + h.abs().max().item())'),
    P('h = h + h[h > 0].sum() / 20'),
    P('h = torch.fft.irfft(torch.fft.rfft(h) * (0.5 + 0.5j), 6)'),
    P('h = h * ramp$(6)', top='@functools.lru_cache\ndef ramp$(n):\n    return torch.linspace(0.5, 1, n)'),
    P('h = h * random.uniform(0.5, 1)'),
    P('h = h + float(np.random.normal()) / 9'),
    P('h = h + torch.from_numpy(h.detach().numpy().mean(0))'),
    P('if h.requires_grad:\n    h.register_hook(lambda g: g * 0.5)'),
    P('h = self.m$(h)', _LINEAR + '\nself.m$.weight.register_hook(lambda g: g.tril())'),
    P('h = self.m$(h).clone()', _LINEAR + '\nself.m$.register_full_backward_pre_hook(lambda m, g: (g[0] / 2,))'),
    P('self.m$.weight.data.clamp_(-0.3, 0.3)\nh = self.m$(h)', _LINEAR),
    P('h = self.f$(h)', _LINEAR + '\nself.f$ = lambda h: self.m$(h).tanh()'),
    P('h = checkpoint(self.m$, h, use_reentrant=False)', _LINEAR),
    P('h, self.last$ = h + self.last$, h.detach().mean(0)', 'self.last$ = torch.zeros(6)'),
]
"""Most of these cannot be stacked."""
