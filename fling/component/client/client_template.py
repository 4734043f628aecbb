"""What every client has: its data, its model, and what it exchanges with the server."""

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from fling.component.broadcast import Broadcast
from fling.component.client.state import ATTRIBUTE, ClientState, state_of
from fling.component.faults import fault_of, faulty_in
from fling.component.faults.wiring import poison_for
from fling.component.inference import check_head, infer_task
from fling.component.model_building import model_spec_of
from fling.component.model_spec import ModelSpec
from fling.component.scoring import Scoring
from fling.dataset import subset
from fling.dataset.batches import Loader
from fling.dataset.shard import hold_out
from fling.engine.frozen import Frozen
from fling.engine.modules import instantiate
from fling.engine.process import dtype_of
from fling.model.sub_models import Units
from fling.utils.errors import FlingError
from fling.utils.options import BaseOptions
from fling.utils.overriding import default_attribute, overrides
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.selectors import modules_in_role
from fling.utils.streams import batch_seed, numpy_stream, seeded
from fling.utils.weights import Weights


class _DefaultLoader:
    """``client.train_dataloader`` and its kin: made when first read in a round. Assigning one replaces it for good."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._split = name.removesuffix('_dataloader')

    def __get__(self, client: Any, owner: type | None = None) -> Any:
        dataset = getattr(client, f'{self._split}_dataset', None)
        if dataset is None:
            return self if client is None else None
        state, train = state_of(client), self._split == 'train'
        if self._split not in state.loaders or state.loaders[self._split][0] != state.rng_key:
            loader = loader_of(client, dataset, train, steps=client.args.learn.local_steps if train else None)
            state.loaders = {**state.loaders, self._split: (state.rng_key, loader)}
        return state.loaders[self._split][1]


class ClientTemplate(Scoring):
    """One participant. Anything picklable may be kept on it, and follows it from round to round.

    Subclass ``BaseClient`` unless you bring your own ``train(lr)``, ``test()`` and ``finetune(lr, finetune_args)``.

    Args:
        args: The resolved config.
        client_id: From 0 to ``client.client_num - 1``.
        train_dataset: The client's samples. A share ``client.val_frac`` of them becomes ``val_dataset``.
        test_dataset: Its own test samples, if it has any.

    Attributes:
        sample_num: The number of training samples.
        train_dataloader: This round's batches of ``train_dataset``; likewise ``val_dataloader`` and
            ``test_dataloader``. You may assign your own.
    """

    Options: ClassVar[type[BaseOptions]] = BaseOptions
    """The algorithm's own keys in ``learn``."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Config values that naming this client implies, such as its group or selector."""
    personalized: ClassVar[bool] = False
    """Whether the algorithm's result is a model for each client, so that every pipeline scores those."""
    beside_global_model: ClassVar[tuple[str, ...]] = ()
    """Keywords of private tensors that the server's prediction never reads, so that there is a global model still."""
    honest_fields: ClassVar[tuple[str, ...]] = ('buffers',)
    """The upload's fields, by their first word, that faulty clients leave as they are, such as statistics."""
    different_models: ClassVar[tuple[str, ...]] = ()
    """The keys of ``client`` by which this algorithm's clients may have different models, such as ``'models'``."""
    dp_sgd_safe: ClassVar[bool] = False
    """Set it if the class reads its samples only in ``objective`` and ``predict``, and keeps nothing of them. Without
    that, ``learn.privacy`` refuses a class with code of its own. A subclass that adds code must set it again."""

    train_dataloader = _DefaultLoader()
    val_dataloader = _DefaultLoader()
    test_dataloader = _DefaultLoader()

    _fling: ClientState

    def __init__(self, args: Any, client_id: int, train_dataset: Any, test_dataset: Any = None) -> None:
        self.args = args
        self.client_id = client_id
        if args.client.faults and client_id in faulty_in(args):
            train_dataset = fault_of(args).dataset(train_dataset)
        self.train_dataset, self.val_dataset = hold_out(train_dataset, args, client_id)
        self.test_dataset = test_dataset
        self.sample_num = len(self.train_dataset)
        if ATTRIBUTE not in vars(self):
            self._fling = ClientState(Broadcast.at_start(model_spec_of(args, train_dataset)))
            if not args.other.inferred:
                infer_task(args, self._fling.broadcast.spec.model, train_dataset)

    def __copy__(self) -> 'ClientTemplate':
        twin = type(self).__new__(type(self))
        twin.__dict__ = {**vars(self), ATTRIBUTE: copy.copy(self._fling)}
        return twin

    @classmethod
    def check(cls, args: Any) -> None:
        """Raise a ``ConfigError`` if the resolved config ``args`` makes no sense for this algorithm."""

    @classmethod
    def adapt_sub_model(cls, args: Any, model: nn.Module, width: float, units: Units) -> None:
        """Change the model of one of ``client.widths`` before the run, in anything but its tensors."""

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        """A round's work for the simulated clock, in plain epochs. A pass without gradients counts a third."""
        return args.learn.local_eps

    @property
    def model(self) -> nn.Module:
        """The client's module: the latest shared weights with its private ones, or what it has trained since."""
        return self._synced().ensure_module()

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._fling.set_module(model)

    @property
    def weights(self) -> Weights:
        """A snapshot of the parameters and buffers of ``model``, less the frozen ones. No module is built for it.

        Assigning ``Weights`` changes those tensors of the model. A subclass may also use the name for something else.
        """
        return vars(self).get('weights', self._fling.start or self._synced().weights)

    @weights.setter
    def weights(self, value: Any) -> None:
        if isinstance(value, Weights):
            self._synced().weights = value
        elif isinstance(value, Mapping):
            raise FlingError(
                f'{type(self).__name__} assigns a dict to self.weights, which stands for its model; '
                'to change the model call self.update_model, and to keep the dict give it another name'
            )
        else:
            vars(self)['weights'] = value

    @default_attribute
    def global_weights(self) -> Weights:
        """The weights last broadcast; private tensors have their initial values here."""
        return self._fling.broadcast.weights

    @default_attribute
    def initial_weights(self) -> Weights:
        """The weights that the model was built with."""
        return self._fling.broadcast.spec.initial

    @default_attribute
    def model_spec(self) -> ModelSpec:
        """This client's architecture; if clients have different models, one of the group's ``model_specs``."""
        return self._fling.broadcast.spec

    @default_attribute
    def received(self) -> Mapping[str, Any]:
        """What the group's ``message`` or ``message_for`` hook sent along with the weights."""
        return self._fling.broadcast.message if self._fling.message is None else self._fling.message

    @default_attribute
    def current_round(self) -> int:
        """The round that is being played, from 0."""
        return self._fling.broadcast.round

    @default_attribute
    def parameter_names(self) -> tuple[str, ...]:
        """The names of the trainable parameters, as opposed to buffers."""
        return self._fling.broadcast.spec.trainable

    @property
    def fed_keys(self) -> tuple[str, ...]:
        """The names of the tensors that this client shares. It may be assigned."""
        return self._fling.fed_keys

    @fed_keys.setter
    def fed_keys(self, keys: Iterable[str]) -> None:
        state = self._synced()
        state.own_fed_keys = state.broadcast.spec.canonical(keys)

    def set_fed_keys(self, keys: Iterable[str]) -> None:
        """Share only the tensors of these names."""
        self.fed_keys = tuple(keys)

    def select(self, **selector: Any) -> tuple[str, ...]:
        """The names of the weights that a selector picks. One that cannot do what it says is a ``ConfigError``.

        Args:
            **selector: ``name``, and for ``'contain'`` and ``'except'`` the lists ``keywords`` and ``roles``.

        Example:
            >>> yield Phase(trainable=self.select(name='contain', roles=['head']))
        """
        spec = self._fling.broadcast.spec
        names = spec.select(selector)
        if 'head' in selector.get('roles', ()):
            check_head(self.args, spec.model, self.train_dataset)
        return names

    def update_model(self, dic: Mapping[str, Tensor]) -> None:
        """Overwrite the tensors that ``dic`` names. If you override this, each broadcast arrives through it."""
        state = self._synced()
        altered = state.module is not None and state.architecture is state.module
        spec = state.broadcast.spec
        state.weights = Weights(spec.without_frozen(dic)) if altered else spec.fitted(dic, 'update_model')

    def get_state_dict(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Copies of the tensors of these names. If you override this, it decides what is uploaded."""
        spec = self._fling.broadcast.spec
        tensors = {**spec.frozen, **self._synced().weights}
        return {name: tensors[spec.first_name.get(name, name)].clone() for name in keys}

    def send(self, **fields: Any) -> None:
        """Add ``Weights``, tensors or numbers to this round's upload, or take a field out of it with ``None``.

        Example:
            After ``self.send(loss=outcome.metrics['train_loss'])``, the group's ``gathered['loss']`` is the mean.
        """
        self._fling.outbox = {**self._fling.outbox, **fields}

    def upload(self) -> dict[str, Any]:
        """What goes to the server: ``update`` to the shared parameters, shared ``buffers``, and what ``send`` got."""
        parameters = self._fling.broadcast.spec.parameters
        buffers = [name for name in self.fed_keys if name not in parameters]
        fields = {'update': self.weight_update(), 'buffers': self._fed_weights().only(buffers) if buffers else None}
        return {**fields, **self._fling.outbox}

    def weight_update(self) -> Weights:
        """The shared parameters, less those last broadcast."""
        broadcast = self._fling.broadcast
        parameters = broadcast.active or broadcast.spec.parameters
        return self._fed_weights().only([name for name in self.fed_keys if name in parameters]) - broadcast.weights

    def build(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """A new module of the run's architecture that holds copies of ``weights``."""
        return instantiate(self._fling.broadcast.spec.model, weights)

    def frozen(self, weights: Mapping[str, Tensor]) -> Frozen:
        """A teacher for a phase's context: the architecture on ``weights``, in evaluation mode, without gradients.

        Example:
            ``context`` returns ``{'teacher': self.frozen(self.global_weights)}``, and ``objective`` calls
            ``context['teacher'](batch['x'])``.
        """
        return Frozen(self._fling.architecture, weights)

    def _fed_weights(self) -> Weights:
        if overrides(self, ClientTemplate, 'get_state_dict'):
            return Weights(self.get_state_dict(self.fed_keys))
        return self._synced().weights

    def _synced(self) -> ClientState:
        state = self._fling
        return state if state.version == state.broadcast.version else synced(self)


def get_client(
    args: Any, client_id: int, train_dataset: Any, test_dataset: Any = None, *, broadcast: Broadcast | None = None
) -> Any:
    """A client of the class that ``client.name`` names, for a round loop of your own.

    Args:
        args: What ``compile_config`` returned.
        client_id: From 0 to ``client.client_num - 1``.
        train_dataset: The client's samples, such as a shard from ``data_sampling``.
        test_dataset: Its own test samples, if it has any.
        broadcast: The model that it starts from; by default the config's.
    """
    kind = CLIENT_REGISTRY.get(args.client.name, 'client.name')
    state = None if broadcast is None else ClientState(broadcast)
    return new_client(kind, args, client_id, train_dataset, test_dataset, state)


def new_client(kind: Any, args: Any, client_id: int, train: Any, test: Any, state: ClientState | None) -> Any:
    """A client of that class, on those datasets. Without ``state``, it starts from the config's model."""
    client = kind.__new__(kind)
    client.args, client.client_id = args, client_id
    if state is not None:
        vars(client)[ATTRIBUTE] = state
    if kind.__init__ is ClientTemplate.__init__:
        client.__init__(args, client_id, train, test)
    else:
        with own_randomness(client, 'client'):
            client.__init__(args=args, client_id=client_id, train_dataset=train, test_dataset=test)
    return client


def synced(client: ClientTemplate) -> ClientState:
    """The client's state, once it has taken the latest broadcast."""
    state = state_of(client)
    broadcast = state.broadcast
    if state.version != broadcast.version:
        state.version = broadcast.version
        if overrides(client, ClientTemplate, 'update_model'):
            with own_randomness(client, 'update_model', broadcast.version):
                client.update_model(dict(broadcast.weights.only(client.fed_keys).clone()))
        else:
            state.take_broadcast()
    return state


def own_randomness(client: ClientTemplate, *purpose: int | str) -> contextlib.AbstractContextManager[None]:
    """Seed the global generators for this client's code."""
    return seeded(client.args.seed, *purpose, client.client_id)


def loader_of(
    client: ClientTemplate,
    dataset: Any,
    train: bool,
    batch_size: int | None = None,
    stream: int | str = 0,
    steps: int | None = None,
    model: nn.Module | None = None,
) -> Loader:
    """The client's batches of a dataset in this round. With ``steps``, that many, from where the last round stopped.

    ``model`` is what they are for, if that is not the client's architecture.
    """
    args, state = client.args, state_of(client)
    has_batch_norm = state.broadcast.spec.has_batch_norm if model is None else modules_in_role(model, 'batch_norm')
    size = batch_size or (args.learn.batch_size if train else args.learn.test_batch_size)
    may_be_poisoned = args.client.faults and train and dataset is client.train_dataset
    if steps and (count := len(dataset)):
        size = min(size, count)
        first, offset = divmod(state.kept.get('steps', 0) * size, count)
        epochs = range(first, first + (offset + steps * size - 1) // count + 1)
        orders = [numpy_stream(args.seed, 'order', client.client_id, stream, x).permutation(count) for x in epochs]
        dataset = subset(dataset, np.concatenate(orders)[offset : offset + steps * size])
    loader = Loader(
        dataset,
        size,
        batch_seed(args.seed, client.client_id, *state.rng_key, stream),
        train=train,
        shuffle=train and not steps,
        device=client.device,
        dtype=dtype_of(args),
        merge_single=train and not steps and bool(has_batch_norm),
    )
    if may_be_poisoned and (poison := poison_for(args, client.client_id, state.rng_key)):
        loader.alter = poison
    return loader


def finish_training(client: ClientTemplate) -> None:
    """Count a round of the client's training."""
    state, steps = state_of(client), client.args.learn.local_steps
    state.mark_trained(client.client_id)
    if steps:
        state.kept = {**state.kept, 'steps': state.kept.get('steps', 0) + steps}
