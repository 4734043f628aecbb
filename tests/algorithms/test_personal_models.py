"""Personalised algorithms: each against its rule written out in NumPy, and in the case where it is another."""

import numpy as np
import pytest
from algorithms.paper import (
    BODY,
    COHORTS,
    EPOCHS,
    HEAD,
    ROUNDS,
    SIZES,
    TENSORS,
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
    linear,
    local_only,
    logits,
    loss,
    plain_mean,
    same,
    sgd,
    softmax,
    vector,
    wavg,
)

from fling.utils.streams import numpy_stream

END = len(COHORTS)  # the round whose streams the last test draws from


def only(part):
    return lambda v, batch: grad(v, batch) * part


def sharing(name):
    return dict(group=dict(aggregation_parameters=dict(name=name)))


def partly_shared(shared, train):
    """Each client's model at the end, if only the entries ``shared`` are averaged."""
    own = [initial()] * N

    def local(w, i, t, lr):
        own[i] = train(np.where(shared, w, own[i]), i, t, lr)
        return own[i]

    return np.where(shared, federate(local), own)


def test_local_only(play):
    played = play('local')
    beyond_fedavg(played.scored, local_only())
    assert {
        *played.run.metrics['train/trans_cost(MB)'].values(),
        *played.run.metrics['train/download(MB)'].values(),
    } == {0}
    alone = [[0]] * 3
    same(play('local', cohorts=alone).scored[0], play('fedavg', cohorts=alone).w)


@pytest.mark.parametrize('algorithm, shared', [('fedper', BODY), ('lgfedavg', HEAD)])
def test_fedper_and_lg_fedavg(play, algorithm, shared):
    beyond_fedavg(play(algorithm).scored, partly_shared(shared, lambda w, i, t, lr: sgd(w, batches(i, t), lr)))
    same(play(algorithm, sharing('all')).scored, fedavg())
    same(play(algorithm, sharing('none')).scored, local_only())


def test_fedrep(play):
    def train(w, i, t, lr):
        w = sgd(w, batches(i, t, epochs=3, stream=1), lr, lambda v, b: (grad(v, b) + 0.1 * v) * HEAD, 0.5)
        return sgd(w, batches(i, t), lr, lambda v, b: (grad(v, b) + 0.1 * v) * BODY, 0.5)

    played = play('fedrep', head_eps=3, optimizer=dict(momentum=0.5, weight_decay=0.1))
    beyond_fedavg(played.scored, partly_shared(BODY, train))
    same(play('fedrep', head_eps=0).scored, play('fedbabu', finetune_eps=0).scored)


def fine_tuned(w, part=1, lr=0.3):
    return np.array([sgd(w, batches(i, END, epochs=3, stream=1), lr, only(part)) for i in range(N)])


def test_fedbabu(play):
    w = federate(lambda w, i, t, lr: sgd(w, batches(i, t), lr, only(BODY)))
    played = play('fedbabu', finetune_eps=3)
    beyond_fedavg(played.scored, fine_tuned(w, lr=0.003))
    same(play('fedbabu', finetune_eps=3, finetune_lr=0.1).scored, fine_tuned(w, lr=0.1))
    same(played.run.last('global_test/test_loss'), loss(w, np.concatenate(X), np.concatenate(Y)))
    decayed = play('fedbabu', optimizer=dict(weight_decay=0.1, momentum=0.9)).run.model()
    assert np.array_equal(vector(decayed.state_dict())[HEAD], initial()[HEAD])


def test_fedavg_with_fine_tuning(play):
    played = play('fedavg_ft', dict(other=dict(test_freq=1)), finetune_eps=3)
    same(played.w, fedavg())
    beyond_fedavg(played.scored, fine_tuned(fedavg()))
    head = dict(name='contain', roles=['head'])
    same(play('fedavg_ft', finetune_eps=3, finetune_parameters=head).scored, fine_tuned(fedavg(), HEAD))
    same(play('fedavg_ft', finetune_eps=3, finetune_lr=0.1).scored, fine_tuned(fedavg(), lr=0.1))


def test_fedrod(play):
    start = initial(model=dict(fedrod_head=True))
    heads = [start[27:]] * N

    def local(w, i, t, lr):
        weights = np.bincount(Y[i], minlength=3) ** 0.7

        def balanced(v, x, y):
            odds = weights * np.exp(logits(v, x))
            return -np.log(odds[np.arange(len(y)), y] / odds.sum(1)).mean()

        for batch in batches(i, t):
            personal = grad(
                heads[i], batch, lambda p, x, y, w=w: cross_entropy(logits(w, x) + linear(p, features(w, x)), y)
            )
            w, heads[i] = w - lr * grad(w, batch, balanced), heads[i] - lr * personal
        return w

    w, played = federate(local, start[:27]), play('fedrod', gamma=0.7)
    beyond_fedavg(played.w, w)
    same(played.scored[:, 27:], heads)
    losses = [cross_entropy(logits(w, x) + linear(p, features(w, x)), y) for p, x, y in zip(heads, X, Y, strict=True)]
    same(played.run.last('after_aggregation_test/test_loss'), np.average(losses, weights=SIZES))
    same(played.run.last('global_test/test_loss'), loss(w, np.concatenate(X), np.concatenate(Y)))
    same(play('fedrod', gamma=0).w, fedavg())


def test_pfedsd(play):
    last = {}

    def local(w, i, t, lr):
        def objective(v, x, y):
            a, b = softmax(logits(last[i], x) / 2), softmax(logits(v, x) / 2)
            return loss(v, x, y) + 0.8 * 4 * (a * np.log(a / b)).sum(1).mean()

        last[i] = sgd(w, batches(i, t), lr, lambda v, batch: grad(v, batch, objective if i in last else loss))
        return last[i]

    w, played = federate(local), play('pfedsd', lamda=0.8, tau=2)
    beyond_fedavg(played.w, w)
    same(played.scored, [last.get(i, w) for i in range(N)])
    same(play('pfedsd', lamda=0).w, fedavg())
    same(play('pfedsd', cohorts=COHORTS[:1], lamda=9).w, play('fedavg', cohorts=COHORTS[:1]).w)


@pytest.mark.parametrize('beta', [100, 2])
def test_fedcac(play, beta):
    own, circles = np.array([initial()] * N), set()
    for t, (cohort, lr) in ROUNDS:
        trained = np.array([sgd(own[i], batches(i, t), lr) for i in cohort])
        marks = np.zeros((3, 27), bool)
        for row, scores in zip(marks, np.abs((trained - own[cohort]) * trained), strict=True):
            for tensor in TENSORS:
                row[tensor[np.argsort(-scores[tensor])[: int(0.4 * len(tensor))]]] = True
        overlap = {
            (a, b): 1 - (marks[a] != marks[b]).sum() / (2 * marks[a].sum()) for a, b in np.ndindex(3, 3) if a != b
        }
        mean, most = np.mean(list(overlap.values())), max(overlap.values())
        for a, i in enumerate(cohort):
            circle = [b for b in range(3) if a == b or overlap[a, b] >= mean + (t + 1) / beta * (most - mean) - 1e-12]
            own[i] = np.where(marks[a], trained[circle].mean(0), trained.mean(0))
            circles.add(len(circle))
    played = play('fedcac', tau=0.4, beta=beta)
    beyond_fedavg(played.scored, own)
    assert circles >= {1, 2}
    before = played.run.client_metrics('before_aggregation_test')
    same([before[i]['test_loss'] for i in cohort], [loss(trained[a], X[i], Y[i]) for a, i in enumerate(cohort)])


def test_fedcac_without_marks_is_uniform_fedavg(play):
    everyone = [list(range(N))] * 3
    same(
        play('fedcac', cohorts=everyone, tau=0).scored,
        play('fedavg', dict(group=dict(name='uniform_group')), everyone).w,
    )


def test_ditto(play):
    own = [initial()] * N

    def local(w, i, t, lr):
        own[i] = sgd(own[i], batches(i, t, epochs=3), lr, lambda v, batch: grad(v, batch) + 0.6 * (v - w))
        return sgd(w, batches(i, t), lr)

    federate(local)
    played = play('ditto', lamda=0.6, personal_eps=3)
    same(played.w, fedavg())
    beyond_fedavg(played.scored, np.array(own))
    same(play('ditto', lamda=0, personal_eps=EPOCHS).scored, local_only())


def test_pfedme(play):
    w, own = initial(), {}
    for t, (cohort, lr) in ROUNDS:
        uploads = []
        for i in cohort:
            u = v = w
            for batch in batches(i, t):
                for _ in range(3):
                    v = v - 0.1 * (grad(v, batch) + 2 * (v - u))
                u = u - lr * 2 * (u - v)
            own[i] = v
            uploads.append(u)
        w = (1 - 1.5) * w + 1.5 * wavg(cohort, uploads)
    played = play('pfedme', lamda=2, inner_steps=3, personal_lr=0.1, beta=1.5)
    beyond_fedavg(played.w, w)
    same(played.scored, [own.get(i, w) for i in range(N)])


def test_pfedme_with_one_inner_step_that_u_follows_fully_is_fedavg(play):
    played = play(
        'pfedme', lamda=4, inner_steps=1, personal_lr=0.2, optimizer=dict(lr=0.25), scheduler=dict(decay_coefficient=1)
    )
    same(played.w, federate(lambda w, i, t, lr: sgd(w, batches(i, t), 0.2)))


def test_per_fedavg(play):
    def local(v, i, t, lr):
        for first, second in zip(batches(i, t, stream='second 0'), batches(i, t), strict=True):
            v = v - lr * grad(v - 0.2 * grad(v, first), second)
        return v

    w, played = federate(local, mean=plain_mean), play('perfedavg', alpha=0.2)
    beyond_fedavg(played.w, w)
    drawn = [numpy_stream(0, 'adaptation', i, END).permutation(SIZES[i])[:4] for i in range(N)]
    same(played.scored, [w - 0.2 * grad(w, (X[i][rows], Y[i][rows])) for i, rows in enumerate(drawn)])
    same(play('perfedavg', alpha=0).scored, fedavg(plain_mean))


@pytest.mark.parametrize('alpha, learn', [(0.05, {}), (0.5, {}), (0.5, dict(adapt_each_step=False, engine='cohort'))])
def test_apfl(play, alpha, learn):
    private, share, last = [initial()] * N, [alpha] * N, {}

    def local(u, i, t, lr):
        v, a = private[i], share[i]
        for number, batch in enumerate(batches(i, t)):
            mixed, rate = grad(a * v + (1 - a) * u, batch), 0 if learn and number else lr
            u, v, a = u - lr * grad(u, batch), v - lr * a * mixed, np.clip(a - rate * (v - u) @ mixed, 0, 1)
        private[i], share[i], last[i] = v, a, u
        return u

    w, played = federate(local), play('apfl', alpha=alpha, **learn)
    same(played.w, fedavg())
    beyond_fedavg(played.scored, np.array([share[i] * private[i] + (1 - share[i]) * last.get(i, w) for i in range(N)]))
    assert 0 in share if alpha < 0.1 else len(set(share)) == N  # clipped, or each its own
    same(play('apfl', alpha=1, adaptive=False).scored, local_only())
    same(play('apfl', alpha=0, adaptive=False).scored, [last.get(i, w) for i in range(N)])


@pytest.mark.parametrize('by_counts', [False, True])
def test_fedproto(play, by_counts):
    cohorts, own, prototypes = [[1], [0, 1, 2], [2]], [initial()] * N, {}  # class 0 comes late; 1 is not sent at last

    def objective(v, x, y):
        gaps = [((z - prototypes[c]) ** 2).mean() for z, c in zip(features(v, x), y, strict=True) if c in prototypes]
        return loss(v, x, y) + 2 * sum(gaps) / len(y)

    for (t, (_, lr)), cohort in zip(ROUNDS, cohorts, strict=False):
        sent = {}
        for i in cohort:
            seen = []
            for x, y in batches(i, t):
                seen += zip(features(own[i], x), y, strict=True)
                own[i] = own[i] - lr * grad(own[i], (x, y), objective)
            for c in set(Y[i]):
                held = [z for z, label in seen[-SIZES[i] :] if label == c]
                sent.setdefault(c, []).extend(held if by_counts else [np.mean(held, 0)])
        prototypes |= {c: np.mean(some, 0) for c, some in sent.items()}
    played = play('fedproto', cohorts=cohorts, lamda=2, by_counts=by_counts)
    beyond_fedavg(played.scored, np.array(own))
    table = np.array([prototypes[c] for c in range(3)])
    same([played.group.prototypes[str(c)].numpy() for c in range(3)], table)
    scores = played.run.client_metrics('after_aggregation_test')
    nearest = [((features(own[i], X[i])[:, None] - table) ** 2).sum(2).argmin(1) for i in range(N)]
    same([scores[i]['test_acc'] for i in range(N)], [np.mean(nearest[i] == Y[i]) for i in range(N)])
    same(
        [scores[i]['test_head_acc'] for i in range(N)],
        [np.mean(logits(own[i], X[i]).argmax(1) == Y[i]) for i in range(N)],
    )
    assert played.run.metrics['train/trans_cost(MB)'][0] == 2 * (3 + by_counts) * 8 / 1e6
    assert played.run.metrics['train/download(MB)'][1] == 3 * 2 * 3 * 8 / 1e6


def test_fedproto_without_its_term_is_local_only(play):
    same(play('fedproto', lamda=0).scored, local_only())


def test_fedala(play):
    last, blends = {}, {}

    def blended(w, i, t):
        if i not in last:
            return w, None
        rows = tuple(numpy_stream(0, 'blend', i, t).permutation(SIZES[i])[: round(0.7 * SIZES[i])].tolist())
        blend, gap, losses = blends.get(i, np.ones(27)), w - last[i], []
        while not losses or (i not in blends and (len(losses) <= 10 or np.std(losses[-10:]) >= 0.1)):
            losses.append(0)
            for batch in batches(i, t, 1, len(losses), rows):
                x = last[i] + blend * gap
                losses[-1] += loss(x, *batch) * len(batch[1]) / len(rows)
                blend = np.clip(blend - 3 * grad(x, batch) * gap * HEAD, 0, 1)
        return last[i] + blend * gap, blend

    def local(w, i, t, lr):
        start, blend = blended(w, i, t)
        if blend is not None:
            blends[i] = blend
        last[i] = sgd(start, batches(i, t), lr)
        return last[i]

    w, played = federate(local), play('fedala', eta=3, data_share=0.7)
    beyond_fedavg(played.w, w)
    same(played.scored, [blended(w, i, END)[0] for i in range(N)])
    same(play('fedala', eta=0).scored, fedavg())
    same(play('fedala', top_tensors=0).scored, fedavg())


def test_fedamp(play):
    own = np.array([initial()] * N)
    for t, (cohort, lr) in ROUNDS:
        shares = 0.4 / 2 * np.exp(-((own[:, None] - own) ** 2).sum(2) / 2) * (1 - np.eye(N))
        centres = (shares + np.diag(1 - shares.sum(1))) @ own
        for i in cohort:
            own[i] = sgd(centres[i], batches(i, t), lr, lambda v, b, u=centres[i]: grad(v, b) + 0.5 * (v - u))
    played = play('fedamp', sigma=2, alpha=0.4, mu=0.5)
    beyond_fedavg(played.scored, own)
    assert played.run.last('train/download(MB)') == played.run.last('train/trans_cost(MB)') == 3 * 27 * 8 / 1e6


@pytest.mark.parametrize('alpha', [None, 0.05])
def test_fedamp_takes_sigma_from_the_distances(play, alpha):
    own = np.array([initial()] * N)
    for t, (cohort, lr) in ROUNDS:
        squared, centres = ((own[:, None] - own) ** 2).sum(2), own.copy()
        if t:
            sigma = squared[~np.eye(N, dtype=bool)].mean()
            rate = min(alpha / sigma, 1 / (N - 1)) if alpha else 1 / N
            shares = rate * np.exp(-squared / sigma) * (1 - np.eye(N))
            centres = (shares + np.diag(1 - shares.sum(1))) @ own
        for i in cohort:
            own[i] = sgd(centres[i], batches(i, t), lr, lambda v, b, u=centres[i]: grad(v, b) + 0.5 * (v - u))
    played = play('fedamp', alpha=alpha, mu=0.5)
    beyond_fedavg(played.scored, own)
    assert alpha or all(0.4 < x < 0.8 for x in played.run.metrics['server/self_weight'].values())


def test_fedamp_lies_between_uniform_fedprox_and_local_only(play):
    everyone = [list(range(N))] * 3
    proximal = play('fedprox', dict(group=dict(name='uniform_group')), everyone, mu=0.5).w
    same(play('fedamp', cohorts=everyone, sigma=1e14, mu=0.5).scored.mean(0), proximal)
    same(play('fedamp', alpha=1e-12, mu=0).scored, local_only())


def test_ifca(play):
    models, sizes = [initial(), initial('cluster', 1), initial('cluster', 2)], []

    def choice(i):
        return np.argmin([loss(model, X[i], Y[i]) for model in models])

    for t, (cohort, lr) in ROUNDS:
        trained = [[sgd(model, batches(i, t), lr) for i in cohort if choice(i) == k] for k, model in enumerate(models)]
        models = [np.mean(some, 0) if some else model for some, model in zip(trained, models, strict=True)]
        sizes.append([len(some) for some in trained])
    played = play('ifca', clusters=3)
    beyond_fedavg(played.scored, np.array([models[choice(i)] for i in range(N)]))
    same([vector(model) for model in played.group.models], models)
    assert [[played.run.metrics[f'server/cluster_{k}'][t] for k in range(3)] for t in range(END)] == sizes
    assert any(sorted(some) == [0, 1, 2] for some in sizes)
    assert played.run.last('train/download(MB)') == 3 * 3 * 27 * 8 / 1e6
    same(play('ifca', clusters=1).scored, fedavg(plain_mean))
