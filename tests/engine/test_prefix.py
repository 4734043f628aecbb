"""What no step changes is computed once for each sample, but only where each sample's result is its own."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine.replaying import record
from engine.test_cohort import Hooks, Net, Pictures, assert_agree, by_cohort, make_jobs, shifted
from torch import nn

from fling.dataset.batches import Loader
from fling.dataset.shard import Shard
from fling.engine.cohort import prefix
from fling.engine.cohort.cache import ProgramCache
from fling.engine.cohort.cost import choose
from fling.engine.cohort.samplewise import runs_of
from fling.engine.frozen import Frozen
from fling.engine.modules import mark_frozen
from fling.engine.plan import Unsupported

APART = [
    lambda x, w: F.linear(x, w, w[0]).relu().transpose(0, 2).softmax(0),
    lambda x, w: F.layer_norm(x.permute(1, 0, 2).flatten(0, 1), (4,), w[0]).view(4, 4, 2, 2).mean((0, 3)),
    lambda x, w: torch.cat([w[None, :1].expand(4, -1, -1), x], 1)[:, 1:].unbind(2)[1],
    lambda x, w: (x @ x.mT).softmax(2) @ (x + w),
    lambda x, w: torch.bmm(x.transpose(0, 1), w.expand(4, 4, 4)).split(2, 2)[1],
    lambda x, w: F.max_pool2d(F.group_norm(F.conv2d(x[:, None], w[:, None, :2, None]), 2), 2),
    lambda x, w: F.batch_norm(x, w[0], w[1].exp()),
    lambda x, w: F.embedding((x > 0).long(), w),
]
MIXED = [
    lambda x, w: x - x.mean(0),
    lambda x, w: x.sum((0, 1), keepdim=True),
    lambda x, w: x + x.transpose(0, 1),
    lambda x, w: x + w[:, None],
    lambda x, w: x + w[:, None].expand(4, 4, 4),
    lambda x, w: x + x[:, 0],
    lambda x, w: x.softmax(0),
    lambda x, w: x.view(8, 8).softmax(0),
    lambda x, w: x.view(2, 32).softmax(1),
    lambda x, w: x[1],
    lambda x, w: torch.cat([x[1:], x[:1]]),
    lambda x, w: torch.cat([w[:, None], x], 1),
    lambda x, w: w @ x[:, 0],
    lambda x, w: x[:, 0] @ x[:, 0].T,
    lambda x, w: torch.addmm(w, x[:, 0], w),
    lambda x, w: torch.bmm(x, w[:, None].repeat(1, 4, 1)),
    lambda x, w: torch.bmm(x.permute(1, 2, 0), w.expand(4, 4, 4)),
    lambda x, w: F.batch_norm(x, None, None, training=True),
    lambda x, w: F.layer_norm(x.permute(1, 0, 2), (4, 4)),
    lambda x, w: F.conv1d(x.transpose(0, 1), w[..., None]),
    lambda x, w: F.conv1d(w[None], x),
    lambda x, w: F.embedding((w > 0).long(), x[:, 0]),
    lambda x, w: F.dropout(x, 0.5),
]


@pytest.mark.parametrize('function', APART + MIXED)
def test_a_result_is_a_samples_own_only_if_it_follows_that_sample_in_a_shuffle(function):
    """All axes have one length, so that no shape gives the samples' axis away."""
    generator = torch.Generator().manual_seed(0)
    x, w, other = (torch.randn(shape, generator=generator) for shape in ((4, 4, 4), (4, 4), (4, 4)))
    graph = record(lambda *tensors: [function(*tensors)], [x, w])
    run = runs_of(graph, graph.inputs['input', 0], [graph.inputs['input', 1]]).get(graph.outputs['output', 0])
    assert (run is not None) == (function in APART)
    if run:
        before, after = (function(each, w).reshape(-1, 4, run) for each in (x, torch.stack([x[2], other, x[0], x[1]])))
        torch.testing.assert_close(after[:, [2, 3, 0]], before[:, :3])


@pytest.fixture(autouse=True)
def small_models_count(monkeypatch):
    monkeypatch.setattr(prefix, '_MIN_FLOPS', 1)
    monkeypatch.setattr(prefix, '_MIN_LASTING_FLOPS', 1)


def body(self, x):
    rows = self.norm(self.conv(x)).relu().flatten(2).permute(2, 0, 1)
    return self.fc(self.drop(self.encoder(rows[::4]).mean(0)))


def jobs_on(norm, frozen, pictures=None, sizes=(14, 11, 9, 8, 4, 3), **fields):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
    model = Net(body, conv=nn.Conv2d(1, 4, 5), norm=norm, encoder=encoder, drop=nn.Dropout(0.2), fc=nn.Linear(4, 3))
    if frozen:
        model.double().requires_grad_(False).fc.requires_grad_()
        mark_frozen(model)
    jobs, pictures = make_jobs(model, (1,), sizes, trainable=('fc.weight', 'fc.bias'), **fields), pictures or Pictures()
    for client, job in enumerate(jobs):
        shard = Shard(pictures, np.arange(sizes[client]) + 14 * client)
        job.loader = Loader(shard, 4, client, dtype=torch.float64, merge_single=True)
    return jobs


class FixedNorm(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


@pytest.mark.parametrize('frozen', [False, True])
@pytest.mark.parametrize('norm', [lambda: nn.GroupNorm(2, 4), lambda: FixedNorm(4), lambda: nn.BatchNorm2d(4)])
def test_a_head_on_a_body_that_each_client_has_for_itself_or_that_is_frozen(norm, frozen):
    jobs = jobs_on(norm(), frozen)
    for client, job in enumerate(jobs):
        job.weights = shifted(job.weights, client)
    found = ProgramCache(jobs).prefix
    whole = [value.shape for value, _ in found.results.values()] == [(4, 4)]
    assert whole == (type(norm()) is not nn.BatchNorm2d) and found.lasting == (frozen and whole)
    assert_agree(jobs)


class Distilling(Hooks):
    def objective(self, model, batch, context):
        return F.mse_loss(model(batch['x']), context['teacher'](batch['x'])), {}


def test_a_teacher():
    jobs = jobs_on(
        nn.BatchNorm2d(4), False, kind=Distilling, context=lambda i, m, w: {'teacher': Frozen(m, shifted(w, i))}
    )
    assert (4, 3) in [value.shape for value, _ in ProgramCache(jobs).prefix.results.values()]
    assert_agree(jobs)


def test_a_buffer_that_only_a_short_batch_changes_is_not_missed():
    class Drifting(FixedNorm):
        def forward(self, x):
            if len(x) < 4:
                self.running_mean += 1
            return super().forward(x)

    with pytest.raises(Unsupported, match='for some batch sizes'):
        by_cohort(jobs_on(Drifting(4), False))


def test_nothing_is_kept_for_one_epoch_or_under_random_transforms():
    assert ProgramCache(jobs_on(nn.Identity(), False, epochs=1)).prefix is None
    assert ProgramCache(jobs_on(nn.Identity(), True, Pictures({'horizontal_flip': {}}))).prefix is None


def test_kept_results_change_no_bit_and_follow_the_data(monkeypatch):
    jobs = jobs_on(FixedNorm(4), True, pictures := Pictures(), (12, 8, 8), epochs=1)
    assert 'frozen body' in choose(jobs[0], 'auto').reason
    found, calls = ProgramCache(jobs).prefix, []
    monkeypatch.setattr(found, '_by_sample', lambda values, f=found._by_sample: calls.append(1) or f(values))

    def trained(check=by_cohort):
        again = [dataclasses.replace(job, loader=Loader(job.loader.dataset, 4, 0, dtype=torch.float64)) for job in jobs]
        return [outcome.weights['fc.weight'] for outcome in check(again)]

    assert all(map(torch.equal, trained(), trained())) and len(calls) == 7
    pictures.inputs[15] += 1
    trained(assert_agree)
    assert len(calls) == 8
    jobs[2].weights = shifted(jobs[2].weights, 0)
    trained(assert_agree)
    assert len(calls) == 10
