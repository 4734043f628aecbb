"""A client's data and weights. The weights are lent: a client stores only what differs from the server's."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from fling.component.broadcast import Broadcast
from fling.component.client.lending import differs_in_weights_only, fill, hollow_out
from fling.component.client.work import own_randomness
from fling.component.faults import fault_of, with_flipped_labels
from fling.component.model_spec import model_spec_of
from fling.component.scoring import Scoring, overrides
from fling.dataset import Shard
from fling.dataset.batches import Feed
from fling.dataset.validation import hold_out
from fling.engine.frozen import Frozen
from fling.engine.modules import instantiate, live_tensors, same_structure, weights_of
from fling.engine.process import dtype_of
from fling.utils.errors import FlingError
from fling.utils.lazy import default_attribute
from fling.utils.options import BaseOptions
from fling.utils.streams import batch_seed, seeded
from fling.utils.weights import Weights

_NO_WEIGHTS = Weights()


class _Loader:
    """``client.train_dataloader`` and its kin: made when first read in a round. Assigning one replaces it for good."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._split = name.removesuffix('_dataloader')

    def __get__(self, client: Any, owner: type | None = None) -> Any:
        dataset = getattr(client, f'{self._split}_dataset', None)
        if dataset is None:
            return self if client is None else None
        loaders = vars(client).setdefault('_loaders', {})
        if self._split not in loaders or loaders[self._split][0] != client._moment():
            loaders[self._split] = client._moment(), client._feed(dataset, train=self._split == 'train')
        return loaders[self._split][1]


class ClientTemplate(Scoring):
    """One participant. Anything picklable may be kept on it, and follows it from round to round.

    A direct subclass brings its own ``train(lr)``, ``test()`` and ``finetune(lr, finetune_args)``.
    """

    Options: ClassVar[type[BaseOptions]] = BaseOptions
    """The algorithm's own keys in ``learn``."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Config values that naming this client implies, such as its group or selector."""
    personalized: ClassVar[bool] = False
    """Whether the algorithm's result is a model for each client, so that every pipeline scores those."""
    beside_global_model: ClassVar[tuple[str, ...]] = ()
    """Keywords of private tensors that the server's prediction never reads, so that there is a global model still."""

    train_dataloader = _Loader()
    val_dataloader = _Loader()
    test_dataloader = _Loader()

    _shared: Broadcast
    _version = -1  # the broadcast that the weights below have caught up with
    _own: Weights = _NO_WEIGHTS  # tensors that differ from the shared ones, while there is no module
    _model: nn.Module | None = None  # once somebody has asked for a module, it holds all the weights
    _spare: nn.Module | None = None  # until then, the module that this task's steps have run on
    _start: Weights | None = None  # while steps run on either, the weights that they began with
    _fed_keys: tuple[str, ...] | None = None
    _trainings = (-1, 0)  # a round, and how often the client has trained in it

    def __init__(self, args: Any, client_id: int, train_dataset: Any, test_dataset: Any = None) -> None:
        self.args = args
        self.client_id = client_id
        if fault_of(args, client_id) == 'label_flip':
            train_dataset = with_flipped_labels(train_dataset)
        self.train_dataset, self.val_dataset = hold_out(train_dataset, args, client_id)
        self.test_dataset = test_dataset
        self.sample_num = len(self.train_dataset)
        if '_shared' not in vars(self):
            self._shared = Broadcast.at_start(model_spec_of(args, train_dataset))

    @classmethod
    def check(cls, args: Any) -> None:
        """Raise a ``ConfigError`` if the resolved config makes no sense for this algorithm."""

    @classmethod
    def epochs_of_work(cls, args: Any) -> float:
        """A round's work for the simulated clock, in plain epochs. A pass without gradients counts a third."""
        return args.learn.local_eps

    @property
    def model(self) -> nn.Module:
        """The client's module: the latest shared weights with its private ones, or what it has trained since."""
        self._catch_up()
        if self._model is None:
            self.model = (
                self._spare if self._start is not None and self._spare is not None else self._module_on_weights()
            )
        assert self._model is not None
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._model, self._version = model, self._shared.version
        vars(self).pop('_own', None)
        vars(self).pop('_spare', None)

    @property
    def weights(self) -> Weights:
        """A snapshot of what ``model`` holds. It costs far less, as no module is built.

        Assigning ``Weights`` changes those tensors of the model. A subclass may also use the name for something else.
        """
        return vars(self).get('weights', self._start or self._weights)

    @weights.setter
    def weights(self, value: Any) -> None:
        if isinstance(value, Weights):
            self._weights = value
        elif isinstance(value, Mapping):
            raise FlingError(
                f'{type(self).__name__} assigns a dict to self.weights, which stands for its model; '
                'to change the model call self.update_model, and to keep the dict give it another name'
            )
        else:
            vars(self)['weights'] = value

    @property
    def _weights(self) -> Weights:
        self._catch_up()
        if self._model is not None:
            return weights_of(self._model).clone()
        if len(self._own) == len(self._shared.weights):
            return self._own
        return self._shared.weights | self._own if self._own else self._shared.weights

    @_weights.setter
    def _weights(self, weights: Weights) -> None:
        self._catch_up()
        if self._model is not None:
            fill(self._model, weights)
        elif len(weights) == len(self._shared.weights):
            self._own = weights
        else:
            self._own = self._own | weights

    @default_attribute
    def global_weights(self) -> Weights:
        """The weights last broadcast; private tensors have their initial values here."""
        return self._shared.weights

    @default_attribute
    def initial_weights(self) -> Weights:
        return self._shared.spec.initial

    @default_attribute
    def received(self) -> Mapping[str, Any]:
        """What the group's ``message`` hook sent along with the weights."""
        return self._shared.message

    @default_attribute
    def current_round(self) -> int:
        return self._shared.round

    @default_attribute
    def parameter_names(self) -> tuple[str, ...]:
        """The names of the trainable parameters, as opposed to buffers."""
        return self._shared.spec.trainable

    @property
    def fed_keys(self) -> tuple[str, ...]:
        """The names of the tensors that this client shares."""
        return self._shared.fed_keys if self._fed_keys is None else self._fed_keys

    @fed_keys.setter
    def fed_keys(self, keys: Iterable[str]) -> None:
        self._catch_up()
        first_name = self._shared.spec.first_name
        self._fed_keys = tuple(dict.fromkeys(first_name.get(name, name) for name in keys))

    def set_fed_keys(self, keys: Iterable[str]) -> None:
        self.fed_keys = tuple(keys)

    def select(self, **selector: Any) -> tuple[str, ...]:
        """The names that a selector picks, such as ``self.select(name='contain', roles=['head'])``."""
        return self._shared.spec.select(selector)

    def update_model(self, dic: Mapping[str, Tensor]) -> None:
        """Overwrite some of the client's tensors. If you override this, each broadcast arrives through it."""
        spec = self._shared.spec
        altered = self._model is not None and self._architecture() is self._model
        self._weights = Weights(dic) if altered else spec.fitted(dic, 'update_model')

    def get_state_dict(self, keys: Iterable[str]) -> dict[str, Tensor]:
        weights, first_name = self._weights, self._shared.spec.first_name
        return {name: weights[first_name.get(name, name)].clone() for name in keys}

    def send(self, **fields: Any) -> None:
        """Add ``Weights``, tensors or numbers to this round's upload, or take a field out of it with ``None``."""
        vars(self).setdefault('_outbox', {}).update(fields)

    def upload(self) -> dict[str, Any]:
        """What goes to the server: ``update`` to the shared parameters, shared ``buffers``, and what ``send`` got."""
        buffers = [name for name in self.fed_keys if name not in self._shared.spec.parameters]
        fields = {'update': self.weight_update(), 'buffers': self._fed_weights().only(buffers) if buffers else None}
        return fields | vars(self).get('_outbox', {})

    def weight_update(self) -> Weights:
        """The shared parameters, less those last broadcast."""
        parameters = self._shared.active or self._shared.spec.parameters
        return self._fed_weights().only(name for name in self.fed_keys if name in parameters) - self._shared.weights

    def build(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """A new module of the run's architecture that holds copies of ``weights``."""
        return instantiate(self._shared.spec.model, weights)

    def frozen(self, weights: Mapping[str, Tensor]) -> Frozen:
        """A teacher for a phase's context: the architecture on ``weights``, in evaluation mode, without gradients."""
        return Frozen(self._architecture(), weights)

    def _architecture(self) -> nn.Module:
        """The run's model, unless this client has altered its own."""
        template, own = self._shared.spec.model, self._spare if self._model is None else self._model
        return template if own is None or same_structure(own, template) else own

    def _module_on_weights(self) -> nn.Module:
        """A module that holds copies of the client's weights: the one that it has just trained, if there is one."""
        weights = self._weights
        if self._spare is None:
            return instantiate(self._shared.spec.model, weights)
        for name, tensor in live_tensors(self._spare).items():
            tensor.data = weights[name].clone()
        return self._spare

    @contextlib.contextmanager
    def _lent_module(self, start: Weights) -> Iterator[nn.Module]:
        """The module for steps that run eagerly. It is ``self.model`` if anybody asks, but is stored only then."""
        self._start = start
        if self._model is None:
            self._spare = self._module_on_weights()
        try:
            yield self._spare if self._model is None else self._model  # type: ignore[misc]
        finally:
            del self._start

    def _upload(self) -> dict[str, Any]:
        """``upload``, on seeded global generators if a user's code has a part in it."""
        if not overrides(self, ClientTemplate, 'upload', 'weight_update', 'get_state_dict'):
            return self.upload()
        with own_randomness(self, 'upload', *self._moment()):
            return self.upload()

    def _mark_trained(self) -> None:
        current, count = self._moment()
        self._trainings = current, count + 1
        self._shared.trained.add(self.client_id)

    def _fed_weights(self) -> Weights:
        if overrides(self, ClientTemplate, 'get_state_dict'):
            return Weights(self.get_state_dict(self.fed_keys))
        return self._weights

    def _join(self, shared: Broadcast) -> None:
        """Borrow from ``shared`` from now on. Its broadcast, if any, arrives when the client is next used."""
        self._shared, self._version = shared, -1 if shared.version == -1 else -2

    def _moment(self) -> tuple[int, int]:
        """What sets this training's random streams apart from the client's others."""
        current = self._shared.round
        return self._trainings if self._trainings[0] == current else (current, self._shared.repeat)

    def _feed(self, dataset: Any, train: bool, batch_size: int | None = None, stream: int | str = 0) -> Feed:
        learn = self.args.learn
        return Feed(
            dataset,
            batch_size or (learn.batch_size if train else learn.test_batch_size),
            batch_seed(self.args.seed, self.client_id, *self._moment(), stream),
            train=train,
            device=self.device,
            dtype=dtype_of(self.args),
            merge_single=train and self._shared.spec.has_batch_norm,
        )

    def _catch_up(self) -> None:
        """Take the latest broadcast, if the client has not seen it."""
        shared = self._shared
        if self._version == shared.version:
            return
        self._version = shared.version
        if overrides(self, ClientTemplate, 'update_model'):
            with seeded(self.args.seed, 'update_model', shared.version, self.client_id):
                self.update_model(dict(shared.weights.only(self.fed_keys).clone()))
        elif self._model is not None:
            fill(self._model, shared.weights.only(self.fed_keys))
        else:
            self._keep_private()

    def _keep_private(self) -> None:
        shared = self._shared
        if len(self.fed_keys) == len(shared.weights):
            vars(self).pop('_own', None)
        elif self._own:
            fed = set(self.fed_keys)
            private = self._own.only(name for name in shared.weights if name not in fed and name in self._own)
            self._own = Weights(private)

    def _return_weights(self) -> None:
        """Give up the shared tensors, which the next broadcast replaces anyway.

        A module stays, hollow, if the client may refer to it or has altered it: an optimizer on ``self`` still works.
        """
        if overrides(self, ClientTemplate, 'update_model'):
            return
        self.__dict__ = self._stored_state()
        if self._model is None:
            self._keep_private()
        else:
            hollow_out(self._model, self.fed_keys)
        self._version = -2

    def _stored_state(self) -> dict[str, Any]:
        """The attributes to pickle. Of a module that could be built again, and that nothing refers to, the weights."""
        self._drop_caches()
        state, spec = vars(self), self._shared.spec
        if self._model is None or not all(map(_is_inert, state.keys(), state.values())):
            return state
        weights = weights_of(self._model) if differs_in_weights_only(self._model, spec.model) else ()
        if len(weights) != len(spec.initial):  # such as after tying two tensors
            return state
        return {name: value for name, value in state.items() if name != '_model'} | {'_own': weights}

    def _drop_caches(self) -> None:
        super()._drop_caches()
        vars(self).pop('_loaders', None)
        vars(self).pop('_spare', None)


_FRAME = frozenset({'args', '_shared', '_model', '_own', '_trainings', '_fed_keys', '_residual'})
"""The attributes that fling itself keeps on a client, apart from shards and plain values."""
PLAIN = (int, float, str, type(None))


def _is_inert(name: str, value: Any) -> bool:
    """Whether an attribute is sure to hold no part of the client's module."""
    return name in _FRAME or isinstance(value, PLAIN) or type(value) is Shard
