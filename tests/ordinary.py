"""Models that plain PyTorch trains, from 6 numbers to 3 logits."""

import functools
import threading
import weakref

import torch
from torch import nn
from torch.ao.nn import qat
from torch.ao.quantization import FakeQuantize, get_default_qat_qconfig
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 8), nn.Linear(8, 3)
        self.setup()

    def setup(self):
        pass

    def first(self, x):
        return self.a(x)

    def forward(self, x):
        return self.b(self.first(x).tanh())


class Closure(Net):
    def setup(self):
        self.first = lambda x: self.a(x)


class Default(Net):
    def setup(self):
        self.first = lambda x, layer=self.a, *, bias=self.a.bias: layer(x) + bias


class Nested(Net):
    def setup(self):
        table = {'layers': [(self.a,)]}

        def again(x, depth):
            return again(x, depth - 1) if depth else table['layers'][0][0](x)

        self.first = functools.partial(again, depth=2)


class Weak(Net):
    def setup(self):
        self.ref = weakref.ref(self.a)
        self.times = self.a.weight.matmul

    def first(self, x):
        return self.ref()(x) + self.times(x.T).T


class Hooked(Net):
    def setup(self):
        self.a.register_forward_hook(lambda module, inputs, output: output * self.b.weight.mean(0))
        self.a.weight.register_hook(lambda gradient: gradient * self.a.weight.detach().sign())
        self.a.weight.scale = 2.0

    def first(self, x):
        return self.a(x) * self.a.weight.scale


class Gate:
    def __init__(self, model):
        self.model = model

    def hook(self, module, inputs, output):
        return output * self.model.b.weight.mean(0)


class Helped(Net):
    def setup(self):
        self.gate = Gate(self)
        self.a.register_forward_hook(self.gate.hook)


class Listed(Net):
    def setup(self):
        self.more = nn.ParameterList([torch.randn(8), torch.randn(8)])
        self.plain = [self.more[0], self.a.bias]

    def first(self, x):
        return self.a(x) * self.plain[0] + self.plain[1] * self.more[1]


class Viewed(Net):
    def setup(self):
        self.transposed, self.row = self.a.weight.t(), self.b.weight.detach()[1]

    def first(self, x):
        return x @ self.transposed + self.row.clone() + self.a.bias


class Remembers(Net):
    def setup(self):
        self(torch.ones(1, 6))

    def first(self, x):
        self.activation = self.a(x)
        return self.activation


class Tied(Net):
    def setup(self):
        self.again = nn.Linear(6, 8)
        self.again.weight = self.a.weight

    def first(self, x):
        return self.a(x) * self.again(x)


class Flags(Net):
    def setup(self):
        self.register_buffer('keep', torch.arange(8) % 3 > 0)
        self.register_buffer('order', torch.randperm(8))
        self.register_buffer('scale', torch.rand(8), persistent=False)
        self.functional = torch.nn.functional

    def first(self, x):
        return self.functional.softplus(self.a(x) * self.keep)[:, self.order] * self.scale


class Rebuilds(Net):
    def __deepcopy__(self, memo):
        twin = Rebuilds()
        twin.load_state_dict(self.state_dict())
        return twin


class Forgets(Net):
    def setup(self):
        self.lock, self.numbers = threading.Lock(), (n for n in range(3))

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name not in ('lock', 'numbers')}

    def __setstate__(self, state):
        super().__setstate__(state)
        self.setup()
        torch.rand(1)


class Marked(nn.Parameter):
    factor = 0.5


class Subclassed(Net):
    def setup(self):
        self.gain = Marked(torch.ones(8))

    def first(self, x):
        return self.a(x) * self.gain * self.gain.factor


class Recurrent(Net):
    def setup(self):
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def first(self, x):
        return self.lstm(self.a(x)[:, None])[0][:, 0]


class Fourier(Net):
    def setup(self):
        self.filter = nn.Parameter(torch.randn(4, dtype=torch.cfloat))

    def first(self, x):
        return self.a(torch.fft.irfft(torch.fft.rfft(x) * self.filter, 6))


class Checkpointed(Net):
    def first(self, x):
        return checkpoint(self.a, x, use_reentrant=False)


class Reentrant(Net):
    def forward(self, x):
        return checkpoint(self.b, self.a(x).tanh(), use_reentrant=True)


class CompiledMethod(Net):
    def setup(self):
        self.first = torch.compile(self.first, backend='eager')


class Lazy(Net):
    def setup(self):
        self.a, self.norm, self.aside = nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(8)
        self.head_modules = ('b',)

    def first(self, x):
        return self.norm(self.a(x)) + (self.aside(x) if self.training else 0)


class Described(Net):
    def get_extra_state(self):
        return {'version': 2}

    def set_extra_state(self, state):
        assert state == {'version': 2}


class Counts(Net):
    steps = 0

    def get_extra_state(self):
        return torch.tensor(self.steps)

    def set_extra_state(self, state):
        self.steps = int(state)

    def first(self, x):
        self.steps += self.training
        return self.a(x) * (1 + self.steps / 10)


class Converts(Net):
    def state_dict(self, *args, **kwargs):
        return {name: tensor.detach().cpu() for name, tensor in super().state_dict(*args, **kwargs).items()}


class Masked(Net):
    def setup(self):
        self.register_buffer('mask', torch.tensor([0.0] * 7 + [-torch.inf]))

    def first(self, x):
        return (self.a(x) + self.mask).softmax(1)


class Graph(Net):
    def setup(self):
        self.register_buffer('edges', torch.eye(8).roll(1, 0).to_sparse())

    def first(self, x):
        return (self.edges @ self.a(x).T).T


class SparseEmbedding(Net):
    def setup(self):
        self.table = nn.Embedding(6, 8, sparse=True)

    def first(self, x):
        return self.a(x) + self.table(x.argmax(1))


class Forwarding(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def layers(wrap=lambda layer: layer, head=lambda layer: layer):
    return nn.Sequential(wrap(nn.Linear(6, 8)), nn.Tanh(), head(nn.Linear(8, 3)))


def pruned(layer):
    return prune.l1_unstructured(layer, 'weight', 0.5)


def compiled_in_place():
    model = Net()
    model.compile(backend='eager')
    return model


def exported():
    return torch.export.export(Net(), (torch.ones(4, 6),), dynamic_shapes=[{0: torch.export.Dim('n')}]).module()


MODELS = {
    **{kind.__name__: kind for kind in Net.__subclasses__()},
    'plain': Net,
    'weight_norm': lambda: layers(parametrizations.weight_norm, parametrizations.weight_norm),
    'spectral_norm': lambda: layers(parametrizations.spectral_norm),
    'orthogonal': lambda: layers(parametrizations.orthogonal),
    'old_weight_norm': lambda: layers(nn.utils.weight_norm, nn.utils.weight_norm),
    'old_spectral_norm': lambda: layers(nn.utils.spectral_norm),
    'pruned': lambda: layers(pruned, pruned),
    'scripted_layer': lambda: layers(torch.jit.script),
    'scripted': lambda: torch.jit.script(layers()),
    'traced_layer': lambda: layers(lambda layer: torch.jit.trace(layer, torch.ones(2, 6))),
    'traced': lambda: torch.jit.trace(Net(), torch.ones(2, 6)),
    'compiled': lambda: torch.compile(Net(), backend='eager'),
    'compiled_in_place': compiled_in_place,
    'parallel': lambda: nn.DataParallel(Net()),
    'forwarding': lambda: Forwarding(Net()),
    'fx': lambda: torch.fx.symbolic_trace(Net()),
    'exported': exported,
    'renamed': lambda: layers(checkpoint_wrapper),
    'per_channel': lambda: layers(lambda layer: qat.Linear(6, 8, qconfig=get_default_qat_qconfig('fbgemm'))),
    'fake_quantized': lambda: layers(lambda layer: nn.Sequential(layer, FakeQuantize())),
}


def make(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    if name == 'Lazy':
        with torch.no_grad():
            model.eval()(torch.ones(2, 6))
            model.aside(torch.ones(2, 6))
        model.train()
    return model
