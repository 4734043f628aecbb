"""Small experiments, and ways to compare their results, for all the tests."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys

import torch

from fling.config.dicts import merge

LORA_METHODS = ('fedit', 'ffa_lora', 'fedsa_lora', 'fedex_lora', 'flora', 'flexlora', 'hetlora')
NEEDS = {
    **dict.fromkeys(('heterofl', 'fedrolex', 'federated_dropout', 'fjord'), dict(client=dict(widths=[1, 0.5]))),
    'bulyan': dict(client=dict(client_num=7)),
    'dp_adaptive_clip': dict(group=dict(privacy=dict(adaptive_clip=dict(count_noise=1.0)))),
    'fltrust': dict(data=dict(public=dict(num=5))),
    'ccvr': dict(learn=dict(virtual_num=5)),
    'feddf': dict(data=dict(public=dict(num=5)), learn=dict(server_eps=3, server_patience=1, server_lr=0.1)),
    'fedmd': dict(data=dict(public=dict(num=5)), learn=dict(public_eps=1, match_num=4)),
    **dict.fromkeys(['fedgh', 'fedtgp'], dict(learn=dict(server_eps=2))),
    **{name: dict(model=dict(lora=dict(r=3))) for name in LORA_METHODS},
    **{name: dict(model=dict(lora=dict(r=3)), client=dict(ranks=[3, 1])) for name in LORA_METHODS[4:]},
    'diloco': dict(learn=dict(local_steps=2, warmup_steps=1)),
}


def needs(algorithm):
    """The settings without which an algorithm does not run on a small model, or not in good time."""
    return NEEDS.get(algorithm.removesuffix('_client'), {})


def for_two_devices(algorithm):
    """Sections with which a run can be continued on two devices, and should come to the same."""
    own = {
        'diloco': dict(learn=dict(total_steps=8)),
        'fedbuff': dict(learn=dict(buffer_size=2)),
        'fedbn': dict(model=dict(name='resnet4')),
        'dp_sgd': dict(learn=dict(privacy=dict(seed=0))),
        **dict.fromkeys(LORA_METHODS, dict(model=dict(lora=dict(dropout=0)))),  # A GPU draws other numbers.
        'fjord': dict(client=dict(widths=[1])),  # so there is no width to draw
    }.get(algorithm, dict(group=dict(privacy=dict(seed=0, noise_multiplier=0.1))) if algorithm[:2] == 'dp' else {})
    return merge(merge(dict(algorithm=algorithm, client=dict(client_num=5)), needs(algorithm)), own)


def tiny(folder, **sections):
    """Four clients of the bundled digits and a small MLP, serial and quiet, with ``sections`` laid on top."""
    base = dict(
        data=dict(dataset='digits', sample_method=dict(name='iid', train_num=20, test_num=10)),
        learn=dict(global_eps=2, local_eps=1, batch_size=10, optimizer=dict(lr=0.1)),
        model=dict(name='mlp', hidden_units=[16], dropout=0),
        client=dict(client_num=4),
        launcher=dict(name='serial'),
        other=dict(logging_path=str(folder), quiet=True),
    )
    for section, inner in (('model', None), ('data', 'sample_method')):  # another name takes other options
        given, ours = sections.get(section, {}), base[section]
        given, ours = (given.get(inner, {}), ours[inner]) if inner else (given, ours)
        if 'name' in given:
            ours.clear()
    return merge(base, sections)


def saved_weights(run):
    return torch.load(run.path / 'model.ckpt', weights_only=True)


def same_bits(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def curves(run):
    """A run's metrics without its timings."""
    return {tag: curve for tag, curve in run.metrics.items() if not tag.startswith('time/')}


def python(*arguments, cwd=None, check=True, **keywords):
    """Run a fresh interpreter; returns the finished process."""
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **keywords)
    assert not check or done.returncode == 0, done.stderr
    return done


def run_script(path):
    """Run a script in its folder. Its process is forked from one that has imported torch, which saves time."""
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload(['torch'])
    process = context.Process(target=_as_main, args=[path])
    process.start()
    process.join()
    assert process.exitcode == 0, path.with_suffix('.err').read_text(encoding='utf-8')


def _as_main(path):
    gc.freeze()
    os.chdir(path.parent)
    os.dup2(os.open(path.with_suffix('.err'), os.O_WRONLY | os.O_CREAT), 2)
    sys.argv, sys.path[0] = [path.name], str(path.parent)
    runpy.run_path(str(path), run_name='__main__')
