"""The inspection tools, on small networks of the kind that a user writes.

Run it with ``OPENBLAS_NUM_THREADS=1``, or SciPy's idle threads compete with torch's and slow the baselines.
"""

import copy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import LinearOperator, eigsh, lobpcg
from torch import Tensor, nn

from call import Call, case
from fling.analysis import inspection

SHAPE, CLASSES = (3, 12, 12), 7
BATCH, RESOLUTION, STEPS = 500, 5, 40


def convnet(width: int = 12) -> nn.Module:
    torch.manual_seed(0)
    first = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(8, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*first, *second, nn.Linear(9 * width, 40), nn.ReLU(), nn.Linear(40, CLASSES)).eval()


def dense() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(432, 150), nn.Tanh(), nn.Linear(150, CLASSES))


def samples(count: int) -> tuple[Tensor, Tensor]:
    return torch.rand(count, *SHAPE), torch.randint(CLASSES, (count,))


def plain_hessian(model: nn.Module, parameters: list[Tensor], x: Tensor, y: Tensor) -> LinearOperator:
    """The batches' graphs are built once."""
    gradients = []
    for inputs, targets in zip(x.split(BATCH), y.split(BATCH), strict=True):
        loss = F.cross_entropy(model(inputs), targets, reduction='sum') / len(x)
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters, create_graph=True)]))
    gradient = sum(gradients)

    def multiply(vector: np.ndarray) -> np.ndarray:
        parts = torch.autograd.grad(gradient, parameters, torch.from_numpy(vector).float().flatten(), retain_graph=True)
        return torch.cat([part.flatten() for part in parts]).numpy()

    return LinearOperator((len(gradient),) * 2, multiply, dtype=np.float32)


def arpack(hessian: LinearOperator, k: int) -> np.ndarray:
    return eigsh(hessian, k, which='LA', tol=1e-3)[0]


def eigenvalues(model: nn.Module, count: int, k: int, block: bool = False) -> tuple[Call, Call]:
    x, y = samples(count)
    tolerance = 1e-3 * inspection.hessian_eigenvalues(model, (x, y)).values[0]

    def plain() -> np.ndarray:
        hessian = plain_hessian(model, list(model.parameters()), x, y)
        if block:
            return lobpcg(hessian, torch.randn(hessian.shape[0], k).numpy(), tol=tolerance, maxiter=200)[0]
        return arpack(hessian, k)

    return lambda: inspection.hessian_eigenvalues(model, (x, y), k).values, plain


@case('`hessian_eigenvalues`, the top one of a CNN', 'torch and ARPACK', (100, 5000), 'samples')
def top_eigenvalue(count: int, folder: Path) -> tuple[Call, Call]:
    return eigenvalues(convnet(), count, 1)


@case('`hessian_eigenvalues`, the top five of an MLP', 'torch and LOBPCG', (100, 10_000), 'samples')
def five_eigenvalues(count: int, folder: Path) -> tuple[Call, Call]:
    return eigenvalues(dense(), count, 5, block=True)


@case('`hessian_eigenvalues`, the same', 'torch and ARPACK, which can miss a repeated one', (100, 10_000), 'samples')
def five_against_one_vector(count: int, folder: Path) -> tuple[Call, Call]:
    return eigenvalues(dense(), count, 5)


@case('`curvature_by_layer`', 'torch and ARPACK', (100, 2500), 'samples')
def by_layer(count: int, folder: Path) -> tuple[Call, Call]:
    model, (x, y) = convnet(), samples(count)
    layers = [own for layer in model if (own := list(layer.parameters()))]
    return (
        lambda: inspection.curvature_by_layer(model, (x, y)),
        lambda: [arpack(plain_hessian(model, own, x, y), 1) for own in layers],
    )


def landscape(model: nn.Module, count: int) -> tuple[Call, Call]:
    x, y = samples(count)

    @torch.no_grad()
    def plain() -> Tensor:
        moved, losses = copy.deepcopy(model), torch.zeros(RESOLUTION, RESOLUTION)
        pairs = [(p, q) for p, q in zip(model.parameters(), moved.parameters(), strict=True) if p.dim() > 1]
        norms = [torch.linalg.vector_norm(p, dim=tuple(range(1, p.dim())), keepdim=True) for p, _ in pairs]
        first, second = (
            [F.normalize(torch.randn_like(p).flatten(1)).view_as(p) * n for (p, _), n in zip(pairs, norms, strict=True)]
            for _ in range(2)
        )
        for i, a in enumerate(np.linspace(-1, 1, RESOLUTION)):
            for j, b in enumerate(np.linspace(-1, 1, RESOLUTION)):
                for (p, q), u, v in zip(pairs, first, second, strict=True):
                    q.copy_(p + a * u + b * v)
                for inputs, targets in zip(x.split(BATCH), y.split(BATCH), strict=True):
                    losses[i, j] += F.cross_entropy(moved(inputs), targets, reduction='sum') / count
        return losses

    return lambda: inspection.loss_landscape(model, (x, y), resolution=RESOLUTION), plain


@case('`loss_landscape` of a CNN', 'plain torch', (100, 10_000), 'samples')
def landscape_of_convnet(count: int, folder: Path) -> tuple[Call, Call]:
    return landscape(convnet(), count)


@case('`loss_landscape` of an MLP', 'plain torch', (100, 10_000), 'samples')
def landscape_of_dense(count: int, folder: Path) -> tuple[Call, Call]:
    return landscape(dense(), count)


def roughness(images: Tensor) -> Tensor:
    return images.diff(dim=2).abs().mean() + images.diff(dim=3).abs().mean()


def leakage(model: nn.Module, count: int) -> tuple[Call, Call]:
    x, y = samples(count)

    def plain() -> Tensor:
        """Geiping et al.'s search. It is told the labels."""
        parameters = list(model.parameters())
        target = torch.cat([part.flatten() for part in torch.autograd.grad(F.cross_entropy(model(x), y), parameters)])
        target, images = target / target.norm(), torch.rand_like(x).requires_grad_()
        optimizer = torch.optim.Adam([images], 0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5 * STEPS)
        for _ in range(5 * STEPS):
            parts = torch.autograd.grad(F.cross_entropy(model(images), y), parameters, create_graph=True)
            ours = torch.cat([part.flatten() for part in parts])
            objective = 1 - ours @ target / ours.norm() + 1e-3 * roughness(images)
            images.grad = torch.autograd.grad(objective, images)[0].sign()
            optimizer.step()
            schedule.step()
            images.detach().clamp_(0, 1)
        return images

    return lambda: inspection.audit_leakage(model, x, y, steps=5 * STEPS), plain


@case('`audit_leakage` of a CNN', 'plain torch', (1, 40), 'images')
def leakage_of_convnet(count: int, folder: Path) -> tuple[Call, Call]:
    return leakage(convnet(), count)


@case('`audit_leakage` of an MLP', 'plain torch', (1, 40), 'images')
def leakage_of_dense(count: int, folder: Path) -> tuple[Call, Call]:
    return leakage(dense(), count)


@case('`maximize_activation`', 'plain torch, up to that layer', (8, 320), 'units')
def activations(count: int, folder: Path) -> tuple[Call, Call]:
    model = convnet(width=count)

    def plain() -> Tensor:
        front = copy.deepcopy(model[:5]).requires_grad_(False)
        images = (0.45 + torch.rand(count, *SHAPE) / 10).requires_grad_()
        optimizer = torch.optim.Adam([images], 0.05, maximize=True)
        for step in range(STEPS):
            (ascent,) = torch.autograd.grad(front(images).mean((2, 3)).trace(), images)
            (rough,) = torch.autograd.grad(roughness(images), images)
            images.grad = F.normalize(ascent, dim=(1, 2, 3)) - 0.3 * F.normalize(rough, dim=(1, 2, 3))
            optimizer.param_groups[0]['lr'] = 0.05 * (1 - step / STEPS)
            optimizer.step()
            images.detach().clamp_(0, 1)
        return images

    return lambda: inspection.maximize_activation(model, '4', SHAPE, range(count), steps=STEPS), plain


@case('`conv_kernels(...).plot`', 'matplotlib', (8, 256), 'filters')
def kernels(count: int, folder: Path) -> tuple[Call, Call]:
    from matplotlib.figure import Figure

    model = nn.Sequential(nn.Conv2d(3, count, 5))

    def plain() -> None:
        figure = Figure((9.2, 1.3 * count / 8), dpi=150)
        for unit, axes in enumerate(figure.subplots(count // 8, 8).flat):
            weight = model[0].weight[unit].detach()
            axes.imshow((0.5 + weight / weight.abs().max() / 2).permute(1, 2, 0), interpolation='nearest')
            axes.set_title(f'filter {unit}', fontsize=8)
            axes.axis('off')
        figure.savefig(folder / 'plain.png')

    return lambda: inspection.conv_kernels(model, units=range(count)).plot(folder / 'ours.png'), plain
