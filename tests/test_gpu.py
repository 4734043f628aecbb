"""The CUDA path, on the machine's GPUs. ``test_pretend_gpu.py`` runs these tests on pretend ones.

With ``FLING_TEST_ALL=1`` the slow ones take every algorithm, instead of a few.
"""

import contextlib
import os
import shutil

import pytest
import torch
from support import for_two_devices, needs, same_bits, saved_weights, tiny

from fling.analysis.contract import check_algorithm
from fling.component.client import BaseClient, get_client, resident
from fling.component.group import get_group
from fling.component.server import get_server
from fling.config import resolve_config
from fling.config.dicts import merge
from fling.dataset import data_sampling, get_dataset
from fling.engine.process import Runtime
from fling.launcher import open_launcher
from fling.pipeline import Simulation, generic_model_pipeline, resume
from fling.utils import Logger, compile_config, get_launcher
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY, is_builtin

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
ALGORITHMS = [x.removesuffix('_client') for x in CLIENT_REGISTRY.names() if is_builtin(CLIENT_REGISTRY[x])]
ALGORITHMS.remove('base')  # which is FedAvg
LAST = f'cuda:{torch.cuda.device_count() - 1}'
DEVICES = [f'cuda:{index}' for index in range(torch.cuda.device_count())]
EVERYTHING = os.environ.get('FLING_TEST_ALL') == '1'


def exact(folder, device, rounds=2, **sections):
    learn = dict(device=device, global_eps=rounds, precision='float64', threads=1) | sections.pop('learn', {})
    return tiny(folder, learn=learn, **sections)


def assert_close(*runs):
    torch.testing.assert_close(*map(saved_weights, runs), rtol=0, atol=1e-8)


def run(folder, algorithm, launcher='serial', **learn):
    data = dict(transforms=dict(random_crop=dict(size=8, padding=1)))
    sections = dict(algorithm=algorithm, data=data, model=dict(name='resnet4'), launcher=dict(name=launcher))
    return generic_model_pipeline(tiny(folder, learn={'device': 'cuda', 'threads': 1, **learn}, **sections))


@pytest.mark.parametrize('engine', ['loop', 'cohort'])
@pytest.mark.parametrize('algorithm', ['fedavg', 'fedmoon', 'scaffold', 'fedper'])
def test_a_gpu_computes_what_the_cpu_does(tmp_path, algorithm, engine):
    runs = [run(tmp_path, algorithm, device=device, engine=engine, precision='float64') for device in ('cpu', 'cuda')]
    torch.testing.assert_close(*map(saved_weights, runs), rtol=0, atol=1e-8)


@pytest.mark.parametrize('engine', ['loop', 'cohort'])
def test_same_bits_on_all_gpus_and_across_a_resume(tmp_path, engine):
    whole = saved_weights(run(tmp_path, 'fedmoon', engine=engine))
    assert same_bits(whole, saved_weights(run(tmp_path, 'fedmoon', 'multiprocessing', engine=engine, device=DEVICES)))
    half = run(tmp_path, 'fedmoon', engine=engine, global_eps=1)
    assert same_bits(whole, saved_weights(resume(half.path, {'global_eps': 2})))


@pytest.mark.parametrize('draws', [dict(model=dict(name='cnn')), dict(algorithm='fjord')], ids=['dropout', 'randint'])
def test_the_engines_draw_the_same_numbers(tmp_path, draws):
    runs = [generic_model_pipeline(exact(tmp_path, LAST, 1, learn=dict(engine=x), **draws)) for x in ('loop', 'cohort')]
    assert runs[1].record['engine'] == 'cohort'
    assert_close(*runs)


@pytest.mark.parametrize('algorithm', ['fedper', 'scaffold', 'd_psgd'])
def test_a_run_goes_on_from_device_to_device(tmp_path, algorithm):
    moved = generic_model_pipeline(exact(tmp_path, 'cpu', 1, algorithm=algorithm))
    for rounds, device in enumerate([LAST, 'cuda:0', 'cpu'], 2):
        moved = resume(moved.path, {'global_eps': rounds, 'learn.device': device})
        if device == LAST:
            assert not next(moved.client_model(1).parameters()).is_cuda
    stayed = generic_model_pipeline(exact(tmp_path, 'cpu', 4, algorithm=algorithm))
    torch.testing.assert_close(*(x.client_model(1).state_dict() for x in (moved, stayed)), rtol=0, atol=1e-8)


@pytest.mark.parametrize('algorithm', ALGORITHMS if EVERYTHING else ALGORITHMS[::4])
def test_every_algorithm_goes_on_from_the_cpu_to_a_gpu(tmp_path, algorithm):
    first = generic_model_pipeline(
        exact(tmp_path / 'a', 'cpu', 1, **merge(for_two_devices(algorithm), {'learn': {'engine': 'loop'}}))
    )
    twin = shutil.copytree(first.path, tmp_path / 'b')
    there, here = (resume(x, {'global_eps': 2, 'learn.device': y}) for x, y in ((first.path, LAST), (twin, 'cpu')))
    assert_close(there, here)
    assert there.last() == here.last()


@pytest.fixture(scope='module')
def workers():
    with contextlib.closing(open_launcher({'name': 'multiprocessing'}, [LAST])) as launcher:
        yield launcher


@pytest.mark.parametrize('algorithm', ALGORITHMS if EVERYTHING else ['scaffold'])
def test_the_contract_holds(algorithm, workers):
    config = dict(algorithm=algorithm, data=dict(dataset='digits'), model=dict(name='resnet8'))
    findings = check_algorithm(merge(config, needs(algorithm)), workers=workers, device=LAST)
    unmet = [x for x in findings if x.status != 'passed']
    assert [(x.clause, x.status) for x in unmet] == [('batch norm', 'skipped')] * algorithm.startswith('dp'), unmet


def test_private_state_stays_on_the_gpu_while_it_fits(tmp_path, monkeypatch):
    def trained(**client):
        config = exact(tmp_path, LAST, 3, algorithm='scaffold', client=client)
        with contextlib.closing(Simulation(config)) as simulation:
            simulation.play_round(), simulation.play_round()
            kinds = {type(simulation.store.get(client_id)) for client_id in range(4)}
            return kinds, saved_weights(simulation.run())

    on_gpu, on_disk = trained(), trained(memory_mb=0)
    monkeypatch.setattr(resident, '_MAX_BYTES', 0)
    on_host = trained()
    assert [x[0] for x in (on_gpu, on_disk, on_host)] == [{resident.ResidentState}, {bytes}, {bytes}]
    assert same_bits(on_gpu[1], on_disk[1]) and same_bits(on_gpu[1], on_host[1])


class Parking(BaseClient):
    """It keeps a tensor on the host, and its model on the CPU between rounds."""

    def train(self, lr, device=None):
        self.counts = getattr(self, 'counts', torch.zeros(2)) + torch.ones(2)
        self.model.to(self.device)
        metrics = super().train(lr)
        self.parked = self.model.to('cpu')
        return metrics


def test_a_model_may_be_left_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setitem(CLIENT_REGISTRY.own, 'parking', Parking)
    keys = dict(client=dict(name='parking'), learn=dict(test_place=['before_aggregation', 'after_aggregation']))
    assert_close(*(generic_model_pipeline(exact(tmp_path, device, **keys)) for device in ('cpu', LAST)))


def test_a_hand_written_pipeline_on_the_last_gpu(tmp_path):
    def trained(device):
        args = compile_config(exact(tmp_path, device, algorithm='fedper'))
        group = get_group(args, Logger(args.other.logging_path))
        group.server = get_server(args, get_dataset(args, False))
        for client_id, shard in enumerate(data_sampling(get_dataset(args, True), args, 0)):
            group.append(get_client(args, client_id, shard))
        group.initialize()
        get_launcher(args).launch(group.clients, 'train', lr=0.1)
        group.aggregate(0)
        return group.clients[1].model.state_dict()

    there, here = trained(LAST), trained('cpu')
    assert {str(x.device) for x in there.values()} == {LAST}
    torch.testing.assert_close({name: x.cpu() for name, x in there.items()}, here, rtol=0, atol=1e-8)


def test_attention_is_fused_only_under_strict_determinism():
    def fused():
        with Runtime(1).applied('cuda:0'):
            return torch.backends.cuda.mem_efficient_sdp_enabled()

    torch.use_deterministic_algorithms(True)
    try:
        assert fused()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not fused()


def test_the_workspace_of_cublas_is_set_only_before_cuda_starts(tmp_path, monkeypatch):
    for started, expected in ((True, None), (False, ':4096:8')):
        monkeypatch.setattr(os, 'environ', {})
        monkeypatch.setattr(torch.cuda, 'is_initialized', lambda started=started: started)
        resolve_config(exact(tmp_path, 'cuda'))
        assert os.environ.get('CUBLAS_WORKSPACE_CONFIG') == expected


def test_ray_chooses_the_gpus(tmp_path):
    with pytest.raises(ConfigError, match='Ray chooses'):
        resolve_config(exact(tmp_path, ['cuda:0', LAST], launcher=dict(name='ray')))
