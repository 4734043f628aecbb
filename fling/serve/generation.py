"""Continuing a prompt with a language model, for ``fling predict``."""

from collections.abc import Mapping
from typing import Any

import torch

from fling.dataset.tokens import prepare_texts
from fling.utils.errors import ConfigError, DataError


@torch.no_grad()
def continuation(model: Any, record: Mapping[str, Any], tokenizer: Any, prompt: str, most: int) -> str:
    """Greedy decoding: up to the end token, ``most`` tokens or the model's last position."""
    if not hasattr(model, 'generate'):
        raise ConfigError('this language model has no generate method, as those of transformers do; call it in Python')
    inputs = prepare_texts(record, tokenizer, [prompt])
    length, positions = inputs['input_ids'].shape[1], getattr(model.config, 'max_position_embeddings', 0)
    if positions > 0 and (most := min(most, positions - length)) < 1:
        raise DataError(f"a prompt fills all of the model's {positions:,} positions; shorten it")
    special = {'eos_token_id': tokenizer.eos_token_id, 'pad_token_id': record['preprocessing']['pad_id']}
    tokens = model.generate(**inputs, max_new_tokens=most, do_sample=False, **special)
    return tokenizer.decode(tokens[0, length:], skip_special_tokens=True)
