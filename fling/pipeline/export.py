"""A run's model as files that need no fling."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from fling.config.recorded import Recorded
from fling.dataset.tokens import check_tokenizer, load_tokenizer, tokenizer_source
from fling.model.adapters import adapters_of
from fling.model.base_weights import is_pretrained, reloadable_names
from fling.model.image_inputs import image_processor
from fling.model.peft_export import as_peft_model
from fling.model.pretrained import without_progress_bars
from fling.model.quantized import QuantizedLinear, dequantize
from fling.pipeline.run import Run
from fling.utils.console import notice
from fling.utils.errors import ConfigError, FlingError, need, shortage


def export(
    run: Run, folder: str | os.PathLike[str], client: int | None = None, best: bool = False, merge: bool = False
) -> str:
    """Write a run's model into a new folder, in the format of the library that it came from.

    That is an adapter for peft if the model has adapters, a folder for transformers or timm if it came from there, and
    else ``model.safetensors``. The tokenizer or image processor goes with it.

    Args:
        run: A run.
        folder: Must not exist, or be empty.
        client: Take this client's own model, and not the global one.
        best: Take that of the best round on validation, and not the last.
        merge: Add the adapters to the base, and write the whole model in float32.

    Returns:
        What was written, in a few words.

    Example:
        ``export(Run('logging/text_fedit'), 'adapter')``
    """
    target = Path(os.path.abspath(os.path.expanduser(folder)))
    if os.path.exists(target) and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f'-o {folder}: this exists already; give a new or empty folder')
    if best and client is not None:
        raise ConfigError("--best: a run keeps the best global model, and only the last of each client's")
    model = run.model('best' if best else 'last') if client is None else run.client_model(client)
    config = Recorded(run.record, run.path).with_paths()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f'.{target.name}.', dir=target.parent) as scratch:
            (draft := Path(scratch, 'export')).mkdir()
            what = _write(model, config, run.provenance.data or {}, draft, merge)
            if target.is_dir():  # which may be the working directory
                for file in draft.iterdir():
                    file.replace(target / file.name)
            else:
                draft.replace(target)
    except OSError as error:
        raise shortage(error) or FlingError(f'cannot write {target}: {error.strerror or error}') from None
    return what


def _write(model: Any, config: Mapping[str, Any], data: Mapping[str, Any], folder: Path, merge: bool) -> str:
    section, adapted = config['model'], bool(adapters_of(model)) or hasattr(model, 'peft_config')
    library = section['name'] if is_pretrained(section) else None
    if merge and not adapted:
        raise ConfigError('--merge: this model has no adapters; leave it out')
    if adapted and not merge and library:
        _check_base_suffices(model, section['path'])
    dequantize(model)
    names = list(data.get('class_names') or ())
    if library == 'huggingface' and section['head'] != 'causal_lm' and len(names) == model.config.num_labels:
        model.config.id2label, model.config.label2id = dict(enumerate(names)), {x: i for i, x in enumerate(names)}
    _write_preprocessing(config, data, folder)
    if adapted and not merge:
        _write_adapter(as_peft_model(model), section if library else {}, folder)
        return 'an adapter for peft'
    if adapted:
        wrapped: Any = as_peft_model(model.float())
        model = wrapped.merge_and_unload()
    elif section.get('dtype') or section.get('quantize'):
        model.float()
    if hasattr(model, 'save_pretrained'):
        if section.get('gradient_checkpointing'):
            model.config.use_cache = True
        with without_progress_bars():
            model.save_pretrained(folder)
        return 'a model for transformers'
    if library == 'timm':
        labels = {'label_names': names} if len(names) == model.num_classes else {}
        need('timm.models', 'pretrained').save_for_hf(model, folder, labels, section.get('options'), True)
        return 'a model for timm'
    state = {name: x.contiguous().clone() for name, x in model.state_dict().items() if hasattr(x, 'contiguous')}
    safetensors.torch.save_file(state, folder / 'model.safetensors')
    return 'a state dict'


def _check_base_suffices(model: nn.Module, base: str) -> None:
    """An adapter's file holds what was trained. All else must be what loading the base gives."""
    known = reloadable_names(model)
    for name, parameter in model.named_parameters():
        if not (parameter.requires_grad or name in known or '.lora_' in name):
            raise ConfigError(f'an adapter would lack {name}, which is frozen but not that of {base}; add --merge')
    if any(isinstance(x, QuantizedLinear) for x in model.modules()):
        notice(f'The adapter was trained on {base} quantised. With --merge you get exactly the model that was scored.')


def _write_adapter(model: Any, section: Mapping[str, Any], folder: Path) -> None:
    if section:
        settings = model.active_peft_config
        settings.base_model_name_or_path, settings.revision = section['path'], section['revision']
    model.save_pretrained(folder, save_embedding_layers=False)  # peft would ask the Hub whether they were resized
    (folder / 'README.md').unlink(missing_ok=True)  # a form without content
    if section.get('name') == 'huggingface':  # It has the classes, which the base's lacks.
        model.get_base_model().config.save_pretrained(folder / 'base')


def _write_preprocessing(config: Mapping[str, Any], data: Mapping[str, Any], folder: Path) -> None:
    if 'tokenizer' in (facts := data.get('preprocessing') or {}):
        check_tokenizer(facts, tokenizer := load_tokenizer(*tokenizer_source(config)))
        tokenizer.save_pretrained(folder)
    elif is_pretrained(model := config['model']) and 'head' in model and (processor := image_processor(model)):
        processor.save_pretrained(folder)
