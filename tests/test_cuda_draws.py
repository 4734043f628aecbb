"""A stack's merged random draws, on the machine's GPU. ``test_pretend_gpu.py`` runs these tests on a pretend one."""

import sys

import cuda_random
import pytest
import torch
import torch.nn.functional as F
from support import same_bits, saved_weights, tiny

from fling.analysis import doctor
from fling.engine.backends import cuda
from fling.engine.backends.cuda import draws
from fling.engine.cohort import program
from fling.engine.cohort.recorder import Recorder
from fling.pipeline import generic_model_pipeline
from fling.utils.streams import global_generator

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
philox = pytest.importorskip('fling.engine.backends.cuda.philox')
pretend_gpu = sys.modules.get('pretend_gpu')
only_pretend = pytest.mark.skipif(not pretend_gpu, reason='it takes a card of another size')
LAST = f'cuda:{torch.cuda.device_count() - 1}'
SEEDS = 0, 2**64 - 5


@pytest.fixture(autouse=True)
def loops(monkeypatch):
    """Has an entry for each draw that is made client by client."""
    seen, usual = [], program.client_by_client
    monkeypatch.setattr(program, 'client_by_client', lambda *args: (seen.append(None), usual(*args))[1])
    monkeypatch.setattr(draws, '_FAILURES', [])
    monkeypatch.setattr(philox, '_BLOCK', 2**13 if pretend_gpu else philox._BLOCK)
    yield seen
    draws.why_no_triton.cache_clear()


def recorded(function, example):
    recorder = Recorder(example.device)
    x = recorder.add_input(('x',), example)
    with recorder:
        results = function(x)
    recorder.graph.outputs = {('y', index): recorder.value_of(y) for index, y in enumerate(results)}
    return program.Routine(recorder.graph)


def plainly(function, x, seed, calls=1):
    """The results of the last of that many calls in plain PyTorch, and then the generator's state."""
    generator = global_generator(x.device).manual_seed(seed)
    return [function(x.clone()) for _ in range(calls)][-1] + [generator.get_state()]


def stacked(routine, stack, seeds, calls=1):
    """The same for each client."""
    rngs = [program.ClientRng(seed, stack.device) for seed in seeds]
    with torch.inference_mode():
        outputs = [cuda.run(routine, {('x',): stack}, rngs) for _ in range(calls)][-1]
    return [[y[client] for y in outputs.values()] + [rng.state] for client, rng in enumerate(rngs)]


def every_draw(x):
    return [
        *torch.native_dropout(x, 0.15, True),  # Its scale depends on whether 1 - p is rounded first.
        torch.empty_like(x).bernoulli_(0.7),
        torch.rand_like(x),
        torch.rand_like(x, memory_format=torch.contiguous_format),
        torch.empty_like(x).uniform_(),
        torch.rand(5, device=x.device),
        torch.randint(-3, 1000, x.shape, device=x.device),
        torch.randint(7, (), device=x.device),
    ]


def on_views(x):
    part = x.clone()[:, 1:]
    return [F.dropout(x[:, ::2], 0.1), F.dropout(x[:1].expand(4, -1, -1), 0.5), part.bernoulli_(0.2), F.dropout1d(x)]


def grid_shape(last):
    """Each thread of a full grid then has more than eight entries."""
    card = torch.cuda.get_device_properties(LAST)
    return 3, 3 * card.multi_processor_count * card.max_threads_per_multi_processor // last | 1, last


@pytest.mark.parametrize(
    'function, dtype, last, order',
    [
        *((every_draw, torch.float32, last, (2, 0, 1)) for last in (4, 6, 7)),
        (every_draw, torch.float64, 4, (0, 1, 2)),
        (every_draw, torch.float16, 8, (0, 2, 1)),
        (every_draw, torch.bfloat16, 4, (0, 1, 2)),
        (on_views, torch.float32, 4, (0, 1, 2)),
    ],
)
def test_merged_draws_are_torchs_own(loops, function, dtype, last, order):
    stack = torch.randn(len(SEEDS), *grid_shape(last)).to(LAST, dtype).permute(0, *(axis + 1 for axis in order))
    routine = recorded(function, stack[0])
    found = stacked(routine, stack, SEEDS, calls=2)
    assert not draws._FAILURES and len(loops) == sum(program.is_random(node.op) for node in routine.graph.nodes)
    for x, seed, results in zip(stack, SEEDS, found, strict=True):
        torch.testing.assert_close(results, plainly(function, x, seed, calls=2), rtol=0, atol=0)


def test_a_graph_draws_anew_from_each_clients_state_without_a_generator(loops, monkeypatch):
    def function(x):
        return [F.dropout(x, 0.5), torch.rand_like(x.mT)]

    shared = torch.randn(1, 2, 3, 4, 5).to(LAST).permute(0, 1, 4, 2, 3)
    routine, replays, replay = recorded(function, shared[0]), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, 'replay', lambda graph: (replays.append(None), replay(graph))[1])
    monkeypatch.setattr(torch.cuda.CUDAGraph, 'register_generator_state', None)
    stacked(routine, shared, (1, 2), calls=4)
    found = stacked(routine, shared, SEEDS, calls=3)
    assert len(replays) == 2 + 3 and len(loops) == 2
    torch.testing.assert_close(found, [plainly(function, shared[0], seed, 3) for seed in SEEDS], rtol=0, atol=0)
    merged, inputs = draws.merged(routine, {('x',): shared}, rngs := [program.ClientRng(1, shared.device)] * 2)
    assert [y.stride() for y in merged(inputs, ()).values()] == [y.stride() for y in routine(inputs, rngs).values()]


@pytest.mark.parametrize('other', [torch.randn_like, lambda x: torch.empty_like(x).uniform_(-1, 1)])
def test_one_draw_without_a_formula_leaves_all_to_torch(loops, other):
    def function(x):
        return [other(x), F.dropout(x, 0.5)]

    stack = torch.randn(2, 8).to(LAST)
    found = stacked(recorded(function, stack[0]), stack, SEEDS, calls=2)
    assert len(loops) == 4 and not draws._FAILURES
    torch.testing.assert_close(found[1], plainly(function, stack[1], SEEDS[1], calls=2), rtol=0, atol=0)


@pytest.mark.parametrize(
    'counter, key, words',
    [
        ((0, 0, 0, 0), (0, 0), '6627e8d5 e169c58d bc57ac4c 9b00dbd8'),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, '408f276d 41c83b0e a20bc7c6 6d5451fd'),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            'd16cfe09 94fdcceb 5001e420 24126ea1',
        ),
    ],
)
def test_the_pretend_kernels_give_random123s_known_answers(counter, key, words):
    assert ' '.join(f'{x:08x}' for x in cuda_random.philox(counter, key)) == words


def test_the_counter_carries_into_its_second_word():
    out, states = torch.empty(1, 8, dtype=torch.int64, device=LAST), torch.tensor([[-2, 2**34 - 8]], device=LAST)
    philox.fill(out, states, 4, 1, 1, 4)
    key = 2**32 - 2, 2**32 - 1
    assert out[0].tolist() == cuda_random.philox((2**32 - 1, 0, 0, 0), key) + cuda_random.philox((0, 1, 0, 0), key)


def on_a_card(monkeypatch, processors, threads, function, x, seed):
    """From the pretend GPU's kernels, and from the merged ones."""
    monkeypatch.setattr(pretend_gpu.CARD, 'multi_processor_count', processors)
    monkeypatch.setattr(pretend_gpu.CARD, 'max_threads_per_multi_processor', threads)
    monkeypatch.setattr(philox, '_BLOCK', 2**17)
    routine = recorded(function, x)
    merged = draws._merge(routine, {y: (1,) for node in routine.graph.nodes for y in node.outs})
    (found,) = merged.routine(merged.inputs({('x',): x[None]}, [program.ClientRng(seed, x.device)]), ()).values()
    return plainly(function, x, seed)[0], found[0]


@only_pretend
@pytest.mark.parametrize(
    'processors, threads, end',
    [(68, 1024, [1.1495, 0.9265, 1.1323]), (58, 1536, [0.9360, 1.3598, 0.3215]), (108, 2048, [0.6724, 1.2141, 0.9733])],
)
def test_rand_gives_what_real_gpus_have_printed(monkeypatch, processors, threads, end):
    """Published outputs of Triton's first tutorial. The sizes that fit them are an RTX 2080 Ti's, L4's and A100's."""
    x = torch.empty(98432, device=LAST)
    for y in on_a_card(monkeypatch, processors, threads, lambda x: [torch.rand_like(x) + torch.rand_like(x)], x, 0):
        assert y[:3].tolist() + y[-3:].tolist() == pytest.approx([1.3713, 1.3076, 0.4940, *end], abs=5e-5)


@only_pretend
def test_dropout_gives_what_a_real_gpu_has_printed(monkeypatch):
    """An RTX 4080 Super, in github.com/intel/torch-xpu-ops/issues/2926."""
    for y in on_a_card(monkeypatch, 80, 1536, lambda x: [F.dropout(x, 0.1)], torch.ones(2**21, device=LAST), 1):
        dropped = (y == 0).nonzero()[:, 0].tolist()
        assert dropped[:3] + dropped[-3:] == [8, 14, 20, 2097121, 2097140, 2097151]


def run(folder):
    learn = dict(device=LAST, engine='cohort', threads=1, global_eps=1)
    return generic_model_pipeline(tiny(folder, model=doctor._CNN, learn=learn))


def changed_launch(**changes):
    usual = draws._launch_of
    return lambda patch: patch.setattr(draws, '_launch_of', lambda *args: usual(*args)._replace(**changes))


def no_triton(monkeypatch):
    draws.why_no_triton.cache_clear()
    monkeypatch.setitem(sys.modules, philox.__name__, None)
    monkeypatch.delattr(cuda, 'philox')


FAULTS = [
    (changed_launch(width=1), "did not give torch's numbers"),
    (changed_launch(advance=8), "did not give torch's numbers"),
    (changed_launch(strides=()), 'raised RuntimeError'),
    (no_triton, 'Triton does not work here'),
]


def test_a_fault_costs_one_notice_and_no_bit(tmp_path, loops):
    sound = run(tmp_path)
    assert 'engine_notes' not in sound.record and sound.record['engine'] == 'cohort'
    compared = len(loops)
    for fault, reason in FAULTS:
        with pytest.MonkeyPatch.context() as patch:
            draws._FAILURES.clear(), loops.clear(), fault(patch)
            done = run(tmp_path)
        (note,) = done.record['engine_notes']
        assert note.startswith('Random draws take a kernel for each client') and reason in note
        assert len(loops) > compared and same_bits(saved_weights(done), saved_weights(sound))


@pytest.mark.parametrize('fault, status', [(FAULTS[0][0], 'failed'), (no_triton, 'passed')])
def test_the_doctor_fails_on_wrong_draws_but_only_tells_of_a_missing_triton(monkeypatch, fault, status):
    fault(monkeypatch)
    assert next(doctor.findings(LAST)).status == status
    assert ('but no merged draws, as Triton' in doctor.describe(LAST)[2]) == (fault is no_triton)
