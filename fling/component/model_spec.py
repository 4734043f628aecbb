"""What all clients of a run have in common: the architecture, and the weights that are lent to them."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fling.dataset import get_dataset
from fling.dataset.batches import Feed
from fling.engine.modules import heed_state_dict_hooks, is_placeholder, live_tensors, weights_of
from fling.engine.process import device_of, dtype_of
from fling.model import get_model
from fling.model.preparing import DRY_RUN, allow_modes, lazy_names, materialize, placed, refuse_lazy
from fling.utils.errors import ConfigError, DataError, FlingError
from fling.utils.reach import adopt_hook_owners
from fling.utils.selectors import modules_in_role, select
from fling.utils.streams import seeded
from fling.utils.weights import Weights


class ModelSpec:
    """The initial model, which is never trained, and what its tensors are."""

    def __init__(self, model: nn.Module) -> None:
        refuse_lazy(model, 'no sample has passed through it')
        heed_state_dict_hooks(model)
        self.model = model
        self.initial = weights_of(model).clone()
        self.parameters = tuple(name for name, _ in model.named_parameters())
        self.trainable = tuple(name for name, tensor in model.named_parameters() if tensor.requires_grad)
        self.has_batch_norm = bool(modules_in_role(model, 'batch_norm'))
        tensors = live_tensors(model)
        first_names = {id(tensor): name for name, tensor in tensors.items()}
        entries = model.state_dict(keep_vars=True).items()
        self.first_name = {name: first_names.get(id(x), name) for name, x in entries if isinstance(x, Tensor)}
        """For each name in the state dict, the one it goes by in ``Weights``; they differ for tied tensors."""

    def select(self, selector: Mapping[str, Any], where: str = 'selector') -> tuple[str, ...]:
        """The names of the weights that a selector picks."""
        picked = select(self.model, selector, where)
        return tuple(dict.fromkeys(self.first_name[name] for name in picked if name in self.first_name))

    def fitted(self, tensors: Mapping[str, Tensor], source: str) -> Weights:
        """Copies of a state dict's entries, in the model's types and on its device, like ``load_state_dict``."""
        fitted = {}
        for name, tensor in tensors.items():
            first = self.first_name.get(name, name)
            like = self.initial.get(first)
            if like is None or not isinstance(tensor, Tensor) or (tensor.shape != like.shape and self._is_sized(first)):
                raise FlingError(f'{source}: {name!r} is not a tensor of the model, by its name or by its shape')
            fitted[first] = tensor.detach().to(like, copy=True)
        return Weights(fitted)

    def _is_sized(self, name: str) -> bool:
        return name in self.parameters or not is_placeholder(self.initial[name])

    def state_dict(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """``weights`` as ``load_state_dict`` takes them: on the CPU, with tied tensors under all their names."""
        return {name: weights[first].cpu() for name, first in self.first_name.items() if first in weights}


_specs: dict[int, tuple[str, ModelSpec]] = {}


def model_spec_of(args: Any, dataset: Any = None) -> ModelSpec:
    """The run's initial model, built once for each config object. See ``initial_model`` for ``dataset``."""
    recipe = repr((args.model, args.seed, args.learn.precision, args.other.resume_path))
    if id(args) not in _specs:
        weakref.finalize(args, _specs.pop, id(args), None)
    elif _specs[id(args)][0] == recipe:
        return _specs[id(args)][1]
    spec = ModelSpec(initial_model(args, dataset=dataset))
    _specs[id(args)] = recipe, spec
    return spec


def initial_model(args: Any, *stream: int | str, dataset: Any = None) -> nn.Module:
    """The config's model, drawn from the run's seed; each ``stream`` gives an independent draw.

    Lazy layers take their sizes from ``dataset``, by default the config's. If there is neither, they stay lazy.
    """
    with seeded(args.seed, 'model', *stream):
        model = placed(get_model(args), device_of(args), dtype_of(args))
        allow_modes(model)
        if lazy_names(model) and (dataset is not None or 'data' in args):
            materialize(model, _sample(args, dataset))
    adopt_hook_owners(model)
    if args.other.resume_path and not Path(args.other.resume_path).is_dir():
        path, key = Path(args.other.resume_path), 'other.resume_path'
        needed, missing = shared_names(ModelSpec(model), args), load_weights(model, path, key)
        if lacking := [name for name in missing if name in needed]:
            raise ConfigError(f'{key}: {path} lacks the shared tensors {", ".join(lacking[:4])}')
    return model


def _sample(args: Any, dataset: Any) -> Tensor:
    """A batch of two inputs, as a client would get them."""
    with seeded(args.seed, 'data'):
        try:
            dataset = get_dataset(args, train=True) if dataset is None or not len(dataset) else dataset
        except FlingError as error:
            raise ConfigError(f'model: its lazy layers need a sample, and there is none ({error}); {DRY_RUN}') from None
        feed = Feed(dataset, 2, seed=0, train=False, device=device_of(args), dtype=dtype_of(args))
        return next(iter(feed))['input']


def shared_names(spec: ModelSpec, args: Any) -> tuple[str, ...]:
    """The tensors that the config shares."""
    names = spec.select(args.group.aggregation_parameters, 'group.aggregation_parameters')
    return tuple(name for name in names if args.group.include_non_param or name in spec.parameters)


def load_weights(model: nn.Module, path: Path, key: str) -> list[str]:
    """Load a file into the model; returns the names that it lacks. Errors blame ``key``."""
    if not path.is_file():
        raise ConfigError(f'{key}: {path} does not exist')
    try:
        weights = dict(torch.load(path, map_location='cpu', weights_only=True))
    except Exception as error:  # torch.load reports a damaged file in many ways
        raise DataError(f'{key}: {path} is not a file of weights ({type(error).__name__})') from None
    own = model.state_dict(keep_vars=True)
    misfits = [name for name, x in weights.items() if name not in own or not _fits(x, own[name])]
    if misfits or not weights:
        shown = ', '.join(map(str, misfits[:4])) or 'it is empty'
        raise ConfigError(f'{key}: {path} does not fit this model ({shown})')
    try:
        missing = model.load_state_dict(weights, strict=False).missing_keys
    except RuntimeError as error:  # a placeholder that its module does not resize
        raise ConfigError(f'{key}: {path} does not fit this model ({" ".join(str(error).split()):.200})') from None
    return [name for name in missing if isinstance(own.get(name), Tensor)]


def _fits(value: Any, own: Any) -> bool:
    if not isinstance(own, Tensor):  # it is what ``get_extra_state`` gives
        return True
    return isinstance(value, Tensor) and (nn.parameter.is_lazy(own) or is_placeholder(own) or value.shape == own.shape)
