"""From texts to token ids by a Hugging Face tokenizer, and from those to padded batches."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fling.utils.errors import ConfigError, DataError, first_line, need
from fling.utils.hub import loading_options

USUAL_LENGTH = 512
_TEXTS_AT_ONCE = 1024


class Tokens(NamedTuple):
    """The tokens of many texts, end to end."""

    ids: np.ndarray
    spans: np.ndarray
    """``[n, 3]``: where each row starts in ``ids``, its length, and the length of its first part.

    That part is a prompt, or the first text of a pair for a model that has token types. Otherwise it is the whole row.
    """
    cut: int
    """How many rows were longer than the limit."""


def tokenizer_source(args: Mapping[str, Any]) -> tuple[str, str | None]:
    """The name or folder of the config's tokenizer, and its revision."""
    model = args.get('model') or {}
    if own := args['data'].get('tokenizer'):
        return own, None
    if model.get('name') == 'huggingface' and model.get('path'):
        return str(model['path']), model.get('revision')
    raise ConfigError(
        "data.tokenizer: only a 'huggingface' model brings a tokenizer; give the name or folder of one that suits yours"
    )


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """The tokenizer of a model on the Hugging Face Hub, or in a folder. No code of its repository is run."""
    auto, name = need('transformers', 'text').AutoTokenizer, os.path.expanduser(name)
    try:
        tokenizer = auto.from_pretrained(name, **loading_options(name, revision))
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # The library makes an empty one from a config alone.
            raise ValueError('there is no vocabulary')
    except Exception as error:
        raise ConfigError(
            f'no tokenizer could be loaded from {name!r} ({first_line(error)}); check model.path and the network, '
            'or set data.tokenizer'
        ) from None
    tokenizer.truncation_side = 'right'
    return tokenizer


def positions_of(name: str, revision: str | None) -> int | None:
    """The most tokens that the model of this name takes, if its config says so."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        auto = need('transformers', 'text').AutoConfig
        config = auto.from_pretrained(name := os.path.expanduser(name), **loading_options(name, revision))
        return config.max_position_embeddings if config.max_position_embeddings > 0 else None
    return None


def vocabulary_digest(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]


def check_tokenizer(preprocessing: Mapping[str, Any], tokenizer: Any) -> None:
    """Refuse another tokenizer than the one in a record of data."""
    if vocabulary_digest(tokenizer) != preprocessing['tokenizer']:
        raise DataError(f'{tokenizer.name_or_path}: its vocabulary is not the one that the model was trained with')


def padding_id(tokenizer: Any) -> int:
    """The tokenizer's padding token, or else its end token."""
    return next((x for x in (tokenizer.pad_token_id, tokenizer.eos_token_id) if x is not None), 0)


def _classified(tokenizer: Any, length: int, texts: list[str], pairs: list[str] | None) -> list[tuple[list[int], int]]:
    found = tokenizer(texts, pairs, truncation=True, max_length=length, return_attention_mask=False)
    types = found.get('token_type_ids') if pairs else None
    return [(ids, types[row].count(0) if types else len(ids)) for row, ids in enumerate(found['input_ids'])]


def _opening(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Token ids with the tokenizer's start token, but without an end token, even one that is in the text."""
    rows = tokenizer(texts, return_attention_mask=False, verbose=False)['input_ids']
    return [ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] else ids for ids in rows]


def _continued(tokenizer: Any, texts: list[str], responses: list[str] | None) -> list[tuple[list[int], int]]:
    end, rows = [tokenizer.eos_token_id], _opening(tokenizer, texts)
    if responses is None:
        return [(ids + end, 0) for ids in rows]
    answers = tokenizer(responses, add_special_tokens=False, return_attention_mask=False, verbose=False)['input_ids']
    return [(ids + answer + end * (answer[-1:] != end), len(ids)) for ids, answer in zip(rows, answers, strict=True)]


def tokenize(tokenizer: Any, length: int, causal: bool, texts: list[str], seconds: list[str] | None = None) -> Tokens:
    """At most ``length`` tokens for each text. ``seconds`` are the responses if ``causal``, else pairs' second texts.

    If ``causal``, the end token is added first, so a text that is cut does not seem to end there. The first part of
    a text without a prompt is then empty.
    """
    if causal and tokenizer.eos_token_id is None:
        raise ConfigError(f"data.task: 'causal_lm' needs an end token, and {tokenizer.name_or_path} has none")
    if length <= (special := 1 if causal else tokenizer.num_special_tokens_to_add(seconds is not None)):
        raise ConfigError(f'data.max_length: should be more than {special}, or no token of a text is left')
    parts, sizes, cut = [], [], 0
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = slice(start, start + _TEXTS_AT_ONCE)
        given = texts[some], seconds and seconds[some]
        rows = _continued(tokenizer, *given) if causal else _classified(tokenizer, length, *given)
        cut += sum(len(ids) + (not causal) > length for ids, _ in rows)
        sizes += [(min(len(ids), length), first) for ids, first in rows]
        parts.append(np.fromiter(itertools.chain.from_iterable(ids[:length] for ids, _ in rows), np.int32))
    spans = np.array(sizes, np.int64)
    return Tokens(np.concatenate(parts), np.column_stack([spans[:, 0].cumsum() - spans[:, 0], spans]), cut)


def padded(rows: Sequence[Any], fill: int) -> Tensor:
    """int64 ``[len(rows), longest]``, filled on the right."""
    batch = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for place, row in enumerate(rows):
        batch[place, : len(row)] = row
    return torch.from_numpy(batch)


def inputs_of(ids: np.ndarray, first: int | None) -> dict[str, np.ndarray]:
    """One row's inputs. ``first`` is the length of a pair's first text, for a model that has token types."""
    inputs = {'input_ids': ids.astype(np.int64), 'attention_mask': np.ones(len(ids), np.int64)}
    return inputs if first is None else inputs | {'token_type_ids': (np.arange(len(ids)) >= first).astype(np.int64)}


def padded_inputs(rows: Sequence[Mapping[str, Any]], pad_id: int) -> dict[str, Tensor]:
    return {key: padded([row[key] for row in rows], pad_id if key == 'input_ids' else 0) for key in rows[0]}


def prepare_texts(
    record: Mapping[str, Any], tokenizer: Any, texts: Sequence[str], pairs: Sequence[str] | None = None
) -> dict[str, Tensor]:
    """New texts as one batch of inputs for a model that was trained on the data of ``record``.

    For a language model they are prompts: they get no end token, and keep their last tokens if they are too long.
    """
    facts = record['preprocessing'] or {}
    if 'tokenizer' not in facts:
        raise ConfigError(f'this model was trained on {record["dataset"]!r}, not on text that a tokenizer reads')
    check_tokenizer(facts, tokenizer)
    if (pairs is not None) != (not facts['causal'] and len(facts['text_columns']) > 1):
        raise DataError(f'this model takes {"pairs of texts" if pairs is None else "single texts, not pairs"}')
    if facts['causal']:
        rows = [(ids[-facts['max_length'] :], 0) for ids in _opening(tokenizer, list(texts))]
    else:
        rows = _classified(tokenizer, facts['max_length'], list(texts), None if pairs is None else list(pairs))
    if not all(ids for ids, _ in rows):
        raise DataError('a text has no tokens')
    inputs = [inputs_of(np.array(ids), first if facts['token_types'] else None) for ids, first in rows]
    return padded_inputs(inputs, facts['pad_id'])
