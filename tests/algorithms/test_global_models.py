"""Algorithms for one global model: each against its rule written out in NumPy, and in the case where it is another."""

import numpy as np
import pytest
from algorithms.paper import (
    COHORTS,
    ROUNDS,
    SIZES,
    N,
    X,
    Y,
    batches,
    beyond_fedavg,
    cross_entropy,
    features,
    fedavg,
    federate,
    grad,
    initial,
    logits,
    loss,
    plain_mean,
    same,
    sgd,
    softmax,
    vector,
    wavg,
)

EVERYONE = [list(range(N))] * 3
ONE_STEP = dict(batch_size=100, local_eps=1)
UNIFORM = dict(group=dict(name='uniform_group'))


def test_fedavg(play):
    same(play('fedavg').w, fedavg())
    same(play('fedavg', UNIFORM).w, fedavg(plain_mean))
    with_momentum = federate(lambda w, i, t, lr: sgd(w, batches(i, t), lr, momentum=0.9))
    same(play('fedavg', optimizer=dict(momentum=0.9)).w, with_momentum)


def test_fedavg_with_one_full_step_each_is_gradient_descent_on_the_pooled_data(play):
    pooled = np.concatenate(X), np.concatenate(Y)
    same(play('fedavg', cohorts=EVERYONE[:1], **ONE_STEP).w, initial() - 0.3 * grad(initial(), pooled))


@pytest.mark.parametrize(
    'algorithm, learn',
    [
        ('fedprox', dict(mu=0)),
        ('fedmoon', dict(mu=0)),
        ('fedsam', dict(rho=0)),
        ('fedlc', dict(tau=0)),
        ('fedexp', dict(eps=1e9)),
    ],
)
def test_settings_under_which_it_is_fedavg(play, algorithm, learn):
    same(play(algorithm, **learn).w, fedavg())


def test_fedprox(play):
    def local(w, i, t, lr):
        def objective(v, x, y):
            return loss(v, x, y) + 0.7 / 2 * ((v - w) ** 2).sum()

        return sgd(w, batches(i, t), lr, lambda v, batch: grad(v, batch, objective))

    beyond_fedavg(play('fedprox', mu=0.7).w, federate(local))
    same(play('fedprox', mu=5, **ONE_STEP).w, play('fedavg', **ONE_STEP).w)


@pytest.mark.parametrize('learn', [{}, dict(initial_negative=False)])
def test_moon(play, learn):
    stored = [[] for _ in range(N)]
    first = [] if learn else [initial()]

    def local(w, i, t, lr):
        def objective(v, x, y):
            z, theirs = features(v, x), [features(model, x) for model in [w, *(stored[i] or first)]]
            cosines = [(z * other).sum(1) / np.sqrt((z**2).sum(1) * (other**2).sum(1)) for other in theirs]
            return loss(v, x, y) - 2 * np.log(softmax(np.array(cosines).T / 0.4)[:, 0]).mean()

        trained = sgd(w, batches(i, t), lr, lambda v, batch: grad(v, batch, objective))
        stored[i] = [trained, *stored[i]][:2]
        return trained

    beyond_fedavg(play('fedmoon', mu=2, temperature=0.4, queue_len=2, **learn).w, federate(local))
    newcomers = [[0, 1], [2, 3]] if learn else [[0, 1]]
    same(play('fedmoon', cohorts=newcomers, mu=5, **learn).w, play('fedavg', cohorts=newcomers).w)


def clip(gradient, max_norm):
    return gradient * min(1, (max_norm or np.inf) / np.linalg.norm(gradient))


@pytest.mark.parametrize('max_norm', [None, 0.4])
def test_scaffold(play, max_norm):
    def gradient(v, batch):
        return clip(grad(v, batch), max_norm)

    w, c, own = initial(), np.zeros(27), np.zeros((N, 27))
    for t, (cohort, lr) in ROUNDS:
        updates = [sgd(w, batches(i, t), lr, lambda v, b, fix=c - own[i]: gradient(v, b) + fix) - w for i in cohort]
        changes = [-c - update / (len(batches(i, t)) * lr) for i, update in zip(cohort, updates, strict=True)]
        own[cohort] += changes
        w, c = w + 0.8 * np.mean(updates, 0), c + np.sum(changes, 0) / N
    played = play('scaffold', server_lr=0.8, max_norm=max_norm)
    beyond_fedavg(played.w, w)
    same(vector(played.group.variate), own.mean(0))


def test_scaffold_is_uniform_fedavg_in_round_one_and_with_single_steps(play):
    same(play('scaffold', cohorts=COHORTS[:1]).w, play('fedavg', UNIFORM, COHORTS[:1]).w)
    same(play('scaffold', cohorts=EVERYONE, **ONE_STEP).w, play('fedavg', UNIFORM, EVERYONE, **ONE_STEP).w)


@pytest.mark.parametrize('rho, mu', [(0, 0), (0.6, 0), (0, 0.5)])
def test_fednova(play, rho, mu):
    w = initial()
    for t, (cohort, lr) in ROUNDS:
        steps = np.array([len(batches(i, t)) for i in cohort])
        work = (
            (1 - (1 - lr * mu) ** steps) / (lr * mu) if mu else (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        )
        models = [sgd(w, batches(i, t), lr, lambda v, b, w=w: grad(v, b) + mu * (v - w), rho) for i in cohort]
        w = w + wavg(cohort, steps if mu else work) * wavg(cohort, (models - w) / work[:, None])
    beyond_fedavg(play('fednova', mu=mu, optimizer=dict(momentum=rho)).w, w)


def test_fednova_with_equal_steps_is_fedavg(play):
    learn = dict(batch_size=100, local_eps=3, optimizer=dict(momentum=0.9))
    same(play('fednova', **learn).w, play('fedavg', **learn).w)


@pytest.mark.parametrize('max_norm, learn', [(None, {}), (0.4, {}), (0.4, dict(clip_all=True))])
def test_feddyn(play, max_norm, learn):
    w, h, q, alpha = initial(), np.zeros(27), np.zeros((N, 27)), 0.2
    for t, (cohort, lr) in ROUNDS:
        models = []
        for i in cohort:

            def gradient(v, batch, linear=q[i], w=w):
                rest = grad(v, batch) - linear - alpha * w
                return clip(rest + alpha * v, max_norm) if learn else clip(rest, max_norm) + alpha * v

            models.append(sgd(w, batches(i, t), lr, gradient))
        q[cohort] -= alpha * (models - w)
        h = h - alpha / N * (models - w).sum(0)
        w = np.mean(models, 0) - h / alpha
    played = play('feddyn', alpha=alpha, max_norm=max_norm, score_mean=True, **learn)
    beyond_fedavg(played.w, w)
    same(-alpha * vector(played.group.displacement), q.mean(0))
    same(vector(played.run.model().state_dict()), np.mean(models, 0))


def test_feddyn_doubles_the_first_step_of_uniform_fedprox(play):
    proximal = play('fedprox', UNIFORM, EVERYONE[:1], mu=0.2).w
    same(play('feddyn', cohorts=EVERYONE[:1], alpha=0.2).w, 2 * proximal - initial())


def test_fedlc(play):
    def local(w, i, t, lr):
        margins = 0.5 * np.maximum(np.bincount(Y[i], minlength=3), 1e-8) ** -0.25

        def objective(v, x, y):
            return cross_entropy(logits(v, x) - margins, y)

        return sgd(w, batches(i, t), lr, lambda v, batch: grad(v, batch, objective))

    played, w = play('fedlc', tau=0.5), federate(local)
    beyond_fedavg(played.w, w)
    same(played.run.last('after_aggregation_test/test_loss'), loss(w, np.concatenate(X), np.concatenate(Y)))
    balanced = [[3], [3]]
    same(play('fedlc', cohorts=balanced, tau=3).w, play('fedavg', cohorts=balanced).w)


def test_fedsam(play):
    def gradient(v, batch):
        uphill = grad(v, batch)
        return grad(v + 0.3 * uphill / (np.linalg.norm(uphill) + 1e-12), batch) + 0.05 * v

    expected = federate(lambda w, i, t, lr: sgd(w, batches(i, t), lr, gradient))
    beyond_fedavg(play('fedsam', rho=0.3, optimizer=dict(weight_decay=0.05)).w, expected)


@pytest.mark.parametrize('eps, learn', [(3 * 0.001, {}), (0.001, dict(eps_factor=1))])
def test_fedexp(play, eps, learn):
    w, sizes = initial(), []
    for t, (cohort, lr) in ROUNDS:
        updates = np.array([sgd(w, batches(i, t), lr) - w for i in cohort])
        mean = wavg(cohort, updates)
        sizes.append(max(1, wavg(cohort, (updates**2).sum(1)) / (2 * (mean @ mean + eps))))
        before, w = w, w + sizes[-1] * mean
    played = play('fedexp', **learn)
    beyond_fedavg(played.w, w)
    same(list(played.run.metrics['server/step_size'].values()), sizes)
    same(vector(played.run.model().state_dict()), (before + w) / 2)
    alone = [[0], [2]]
    same(play('fedexp', cohorts=alone).w, play('fedavg', cohorts=alone).w)


@pytest.mark.parametrize('mean, learn', [(wavg, {}), (plain_mean, dict(by_size=False))])
def test_qfedavg(play, mean, learn):
    w, q = initial(), 3
    for t, (cohort, lr) in ROUNDS:
        f = np.array([loss(w, X[i], Y[i]) + 1e-10 for i in cohort])
        x = np.array([w - sgd(w, batches(i, t), lr) for i in cohort]) / lr
        w = w - mean(cohort, f[:, None] ** q * x) / mean(cohort, q * f ** (q - 1) * (x**2).sum(1) + f**q / lr)
    played = play('qfedavg', q=q, **learn)
    beyond_fedavg(played.w, w)
    losses = [loss(w, X[i], Y[i]) for i in range(N)]
    same(played.run.last('after_aggregation_test/test_loss_worst_tenth'), max(losses))
    same(played.run.last('after_aggregation_test/test_loss'), np.average(losses, weights=SIZES))
    same(play('qfedavg', q=0, **learn).w, fedavg(mean))


def test_qfedavg_does_not_overflow(play):
    w = initial()
    worst = max(COHORTS[0], key=lambda i: loss(w, X[i], Y[i]))
    update, q = sgd(w, batches(worst, 0), 0.3) - w, 1e5
    damping = 1 + q * (update @ update) / (0.3 * loss(w, X[worst], Y[worst]))
    np.testing.assert_allclose(play('qfedavg', cohorts=COHORTS[:1], q=q).w - w, update / damping, rtol=1e-6)
