"""The pieces of clients, and Python state in every kind of place."""

from programs.piece import Piece as P

_OWN = "context['t$'] = torch.full((3,), 0.1 * self.client_id, dtype=DTYPE)"
_USE = "loss = loss + (out * context['t$']).mean()"
_TOTAL = "self.send(total$=outcome.context['t$'].sum())\nself.kept$ = outcome.context['t$']"
_CARRIED = "context['t$'] = getattr(self, 'kept$', torch.ones(3, dtype=DTYPE))"

HOOKS = [
    P(objective='loss = loss + 0.01 * sum(p.square().sum() for p in model.parameters())'),
    P(objective="loss = loss + 0.1 * model(batch['x'].flip(0)).square().mean()"),
    P(objective="metrics['size$'] = out.norm()\nmetrics['count$'] = len(out)"),
    P(objective="loss = F.cross_entropy(out, batch['y'], label_smoothing=0.1, weight=out.new_tensor([1, 2, 3]))"),
    P(objective="loss += out.gather(1, batch['y'][:, None]).sigmoid().mean()"),
    P(context=_OWN, objective=_USE),
    P(context="context['n$'] = 1 + self.current_round", objective="loss = loss / context['n$']"),
    P(context="context['n$'] = self.client_id % 2", objective="loss = -loss if context['n$'] in {1, 5} else loss"),
    P(
        context="context['n$'] = {'a': [0.5, torch.tensor(self.sample_num)]}",
        objective="loss = loss + out.mean() * context['n$']['a'][0] / context['n$']['a'][1]",
    ),
    P(
        context="context['w$'] = self.weights | self.global_weights",
        objective="loss = loss + (model.head.weight - context['w$']['head.weight']).square().sum()",
    ),
    P(
        context="context['f$'] = self.frozen(self.weights)",
        objective="loss = loss + F.mse_loss(out, context['f$'](batch['x']))",
    ),
    P(context=_OWN, objective=f"context['t$'] = 0.5 * context['t$'] + out.detach().mean(0)\n{_USE}", after=_TOTAL),
    P(
        context=_OWN,
        objective="context['t$'][1:].add_(0.1)\nloss = loss + (out * context['t$'].clone()).mean()",
        after=_TOTAL,
    ),
    P(context=_CARRIED, objective=_USE, gradient="step.context['t$'].mul_(0.9)", after="self.kept$ = context['t$']"),
    P(context=_CARRIED, objective=_USE, gradient="step.context['t$'].data.add_(g['head.bias'])", after=_TOTAL),
    P(
        context=_OWN,
        objective=_USE,
        epoch="outcome.context['t$'] = outcome.context['t$'] + outcome.weights['head.bias']",
    ),
    P(context=_OWN, objective=_USE, epoch="outcome.context['t$'].add_(outcome.metrics['train_loss'])"),
    P(context="context['n$'] = 1.0", objective="loss = loss * context['n$']", epoch="outcome.context['n$'] *= 0.5"),
    P(
        context="context['n$'] = torch.tensor(0)",
        gradient="step.context['n$'] += 1\ng = g * (step.context['n$'] % 3 > 0)",
    ),
    P(
        context="context['w$'] = self.weights['head.bias']",
        gradient="g = g | {'head.bias': g['head.bias'] + step.weights['head.bias'] - step.context['w$']}\n"
        "step.context['w$'] = step.weights['head.bias']",
    ),
    P(gradient='g = step.grad(step.weights + g * (0.05 / (g.norm() + 0.01)), track=False)'),
    P(gradient='g = (g + step.grad(step.weights - step.lr * g)) / 2'),
    P(gradient='g = g + step.grad(batch={k: v[:2] for k, v in step.batch.items()}, track=False)'),
    P(gradient='step.log(norm$=g.norm())\ng = g * (0.5 / g.norm()).clamp(max=1)'),
    P(gradient='g = g.map(lambda t: t + 0.01 * torch.randn_like(t))'),
    P(gradient="g['head.weight'][0].zero_()"),
    P(gradient='g = g + 0.1 * step.weights'),
    P(before='self.k$ = 1 / (1 + self.current_round)', objective='loss = loss * self.k$'),
    P(before='self.model.head.weight.data.mul_(0.9)'),
    P(after='with torch.no_grad():\n    self.model.head.bias.add_(0.01 * outcome.steps)'),
]

AWKWARD_HOOKS = [
    P(objective='loss = loss * (1 + self.client_id % 2)'),
    P(objective="metrics['value$'] = loss.item()"),
    P(context=_OWN + "\ncontext['u$'] = context['t$'][:2]", objective=_USE, gradient="step.context['u$'].add_(0.1)"),
    P(
        top='T$ = torch.zeros(3, dtype=DTYPE)',
        context="context['t$'] = T$",
        objective=_USE,
        gradient="step.context['t$'].add_(0.02)",
        final="state['T$'] = T$",
    ),
    P(
        context="context['i$'] = torch.tensor(self.client_id)",
        objective="loss = -loss if context['i$'] in (1, 2) else loss",
    ),
    P(train='self.model.head.bias.data.add_(0.01 * self.client_id)'),
    P(train='undo.callback(self.model.head.weight.register_hook(lambda g: g.triu()).remove)'),
    P(train='undo.callback(self.model.head.register_forward_hook(lambda m, x, y: y * 0.5).remove)'),
    P(
        before='self.h$ = self.model.head.register_forward_hook(lambda m, x, y: y * 0.5)',
        after="vars(self).pop('h$').remove()",
    ),
    P(before='self.model.head.weight.requires_grad_(self.client_id % 2 == 0)'),
    P(init='self.k$ = 1.0', forward='h = h * self.k$', before='self.model.k$ = 1 / (1 + self.client_id)'),
    P(
        init="self.register_buffer('b$', torch.ones(6), persistent=False)",
        forward='h = h * self.b$',
        before='self.model.b$[self.client_id] = 0',
    ),
]

_BOX = '@dataclasses.dataclass\nclass Box$:\n    n: int = 1\n'
_CLOSURE = """
def counter$():
    n = 1

    def count(by=0):
        nonlocal n
        n += by
        return n

    return count


count$ = counter$()
"""
_GENERATOR = 'def numbers$():\n    yield from range(10**6)\nS$ = numbers$()'
_PROPERTY = 'class Box$:\n    _n = 1\n    n = property(lambda self: self._n)\nS$ = Box$()'

SHARED = [
    ('S$ = 1\ndef bump$():\n    global S$\n    S$ += 1', 'S$', 'bump$()'),
    ('S$ = 1', 'S$', "globals()['S$'] += 1"),
    ("S$ = {'a': {'n': 1}}", "S$['a']['n']", "S$['a']['n'] += 1"),
    ('S$ = []', 'len(S$)', 'S$.append(0)'),
    ('S$ = set()', 'len(S$)', 'S$.add(len(S$))'),
    ('S$ = ([1],)\nalias$ = S$[0]', 'S$[0][0]', 'alias$[0] += 1'),
    ('class S$:\n    n = 1', 'S$.n', 'S$.n += 1'),
    ('class S$:\n    n = 1\n    @classmethod\n    def bump(cls):\n        cls.n += 1', 'S$().n', 'S$.bump()'),
    ('class Box$:\n    __slots__ = ["n"]\nS$ = Box$()\nS$.n = 1', 'S$.n', 'S$.n += 1'),
    (_PROPERTY, 'S$.n', 'S$._n += 1'),
    (_CLOSURE, 'count$()', 'count$(1)'),
    ('def f$(box=[1]):\n    return box', 'f$()[0]', 'f$()[0] += 1'),
    ('def f$(*, box={0: 1}):\n    return box', 'f$()[0]', 'f$()[0] += 1'),
    ('def f$():\n    return f$.n\nf$.n = 1', 'f$()', 'f$.n += 1'),
    ('S$ = [1]\nf$ = functools.partial(sum, S$)', 'f$()', 'S$[0] += 1'),
    ('S$ = []\nadd$ = S$.append', 'len(S$)', 'add$(0)'),
    (_BOX + 'S$ = Box$()', 'S$.n', 'S$.n += 1'),
    ('S$ = types.SimpleNamespace(n=1)', 'S$.n', 'S$.n += 1'),
    (
        'S$ = types.SimpleNamespace(n=1)',
        "getattr(S$, 'N'.lower())",
        "setattr(S$, 'N'.lower(), vars(S$)['N'.lower()] + 1)",
    ),
    ('S$ = collections.deque([1], maxlen=2)', 'S$[-1]', 'S$.append(S$[-1] + 1)'),
    ('S$ = collections.Counter()', "S$['n']", "S$.update('n')"),
    ('S$ = collections.defaultdict(int)', "S$['n']", "S$['n'] += 1"),
    ('S$ = bytearray(1)', 'S$[0]', 'S$[0] = (S$[0] + 1) % 256'),
    ('S$ = itertools.count()', 'next(S$)', 'next(S$)'),
    (_GENERATOR, 'next(S$)', 'next(S$)'),
    ('S$ = np.random.default_rng(0)', 'int(S$.integers(9))', 'S$.random()'),
    ('S$ = np.ones(2)', 'float(S$[1])', 'S$[1:] += 1'),
    ('S$ = torch.ones(2)', 'S$[1]', 'S$.add_(1)'),
    ('S$ = torch.ones(2)', 'S$[1]', 'S$.data[1] += 1'),
    ('S$ = torch.ones(2)\nalias$ = S$.numpy()', 'S$[1]', 'alias$[1] += 1'),
    ('draw$ = itertools.count().__next__', 'draw$()', 'draw$()'),
    ('draw$ = random.Random(0).randrange', 'draw$(9)', 'draw$(9)'),
    ('S$ = torch.Generator().manual_seed(0)', 'torch.randint(9, (), generator=S$)', 'torch.rand((), generator=S$)'),
    ('S$ = 1', "globals()['S$']", "globals()['S$'] += 1"),
    ('import sys\nS$ = 1', 'sys.modules[__name__].S$', 'sys.modules[__name__].S$ += 1'),
    ('import contextvars\nS$ = contextvars.ContextVar("n", default=1)', 'S$.get()', 'S$.set(S$.get() + 1)'),
    ('import threading\nS$ = threading.local()\nS$.n = 1', 'S$.n', 'S$.n += 1'),
    ('import enum\nclass S$(enum.Enum):\n    A = [1]', 'S$.A.value[0]', 'S$.A.value[0] += 1'),
    ('S$ = nn.Dropout(1)', 'S$.p', 'S$.p += 1'),
    ('@functools.lru_cache\ndef f$(n):\n    return [n]', 'f$(1)[0]', 'f$(1)[0] += 1'),
]
"""A number that all clients see: its definition, an expression that reads it, and a statement that raises it."""

HELD = [
    ('1', '@', '@ += 1'),
    ('[1]', '@[0]', '@[0] += 1'),
    ("{'a': [1]}", "@['a'][0]", "@['a'][0] += 1"),
    ('types.SimpleNamespace(n=1)', '@.n', '@.n += 1'),
    ('collections.deque([1], maxlen=2)', '@[-1]', '@.append(@[-1] + 1)'),
    ('np.ones(1)', 'float(@[0])', '@[0] += 1'),
    ('torch.ones(())', '@', '@.add_(1)'),
    ('torch.ones(())', '@', '@ = @ + 1'),
    ('[torch.ones(2)]', '@[0][1]', '@[0][1:] += 1'),
]
"""The same for a value that an object holds as ``@``."""

_USES = {
    'forward': 'h = h * {}',
    'objective': 'loss = loss * {}',
    'gradient': 'g = g * {}',
    'context': "context['k$'] = torch.as_tensor({}).clone()",
}
_STEP, _ROUND = ('objective', 'gradient'), ('before', 'after', 'epoch')


def state(rng):
    """Pieces that define a number, scale something by it, and perhaps change it."""
    home = rng.choice(['shared'] * 5 + ['class', 'client', 'model', 'context'])
    value, read, bump = rng.choice(SHARED if home == 'shared' else HELD)
    if home == 'shared':
        names, readers, writers = {}, list(_USES), ['forward', *_STEP, *_ROUND, 'server', 'server']
        pieces = [P(top=value, final=f"state['S$'] = {read}")]
    elif home == 'class':
        names = dict.fromkeys((*_STEP, 'context'), 'self.s$') | dict.fromkeys((*_ROUND, 'server'), 'Client.s$')
        readers, writers = [*_STEP, 'context'], [*_STEP, *_ROUND, 'server']
        pieces = [P(client=f's$ = {value}', final=f"state['s$'] = {read.replace('@', 'Client.s$')}")]
    elif home == 'client':
        names = dict.fromkeys((*_STEP, *_ROUND, 'context'), 'self.s$')
        readers, writers = [*_STEP, 'context'], [*_STEP, *_ROUND]
        pieces = [P(before=f"if not hasattr(self, 's$'):\n    self.s$ = {value}")]
    elif home == 'model':
        names = {'forward': 'self.s$', 'objective': 'model.s$'} | dict.fromkeys(('before', 'after'), 'self.model.s$')
        readers, writers, pieces = ['forward', 'objective'], list(names), [P(init=f'self.s$ = {value}')]
    else:
        names = {'objective': "context['s$']", 'gradient': "step.context['s$']", 'epoch': "outcome.context['s$']"}
        readers, writers, pieces = _STEP, list(names), [P(context=f"context['s$'] = {value}")]
    reader, period = rng.choice(readers), rng.randint(3, 7)
    factor = rng.choice([f'(1 - 0.5 * (N % {period} == 0))', f'(1 - 0.5 * (N > {period}))', '(0.5 + 1 / (1 + N))'])
    pieces.append(P(**{reader: _USES[reader].format(factor.replace('N', read.replace('@', names.get(reader, ''))))}))
    if reader == 'context':
        pieces.append(P(objective="loss = loss * context['k$']"))
    if rng.random() < 0.6:
        writer = rng.choice(writers)
        line = bump.replace('@', names.get(writer, ''))
        guards = {'forward': ['self.training', 'len(h) < 4'], 'objective': ['len(out) < 4'], 'server': []}
        guard = rng.choice([None, *guards.get(writer, ['self.current_round > 0'] * (writer in _ROUND))])
        pieces.append(P(**{writer: f'if {guard}:\n    {line}' if guard else line}))
    return pieces
