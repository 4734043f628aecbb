"""Which tensors and operators a recorded step may hold. Each function returns a reason to refuse, or ``None``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tag, Tensor, nn

from fling.engine.cohort.graph import schema_of

aten = torch.ops.aten

_REAL_TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}
_READ_MEMORY = {'as_strided_copy', 'as_strided_scatter', '_reshape_alias_copy', 'set', 'resize', 'resize_as'}
"""Their results depend on more of a memory than the entries of the tensor that they are given."""
_UNTAGGED_DYNAMIC_SHAPES = {'_pack_padded_sequence', 'histogramdd'}


def unmodelled(tensor: Tensor) -> str | None:
    """A value in a graph has a shape, a real type and a device. This names whatever else ``tensor`` is."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return getattr(type(tensor), 'refused_as', f'a tensor of the subclass {type(tensor).__name__}')
    if tensor.layout is not torch.strided or tensor.is_nested:
        return 'a sparse, nested or oneDNN tensor'
    if tensor.dtype not in _REAL_TYPES:
        kind = 'complex' if tensor.is_complex() else 'quantized' if tensor.is_quantized else tensor.dtype
        return f'a {kind} tensor'
    if tensor.is_neg():
        return 'a tensor whose negative bit is set'
    if any(getattr(tensor, 'names', ())):  # torch 2.14 has no named tensors
        return 'a named tensor'
    if not tensor.data_ptr() and tensor.numel() and not tensor.is_meta:
        return 'a tensor of zeros that has no memory'
    return None


def unrecordable(op: Any, given: Sequence[Any], varies: Callable[[Tensor], bool]) -> str | None:
    """Why an ATen operator cannot be replayed on other values. ``given`` holds all of its arguments."""
    schema, name = schema_of(op), op.overloadpacket.__name__
    if Tag.data_dependent_output in schema.tags:
        return "the step turns a tensor into a Python value, as .item() and 'if tensor:' do"
    if op is aten.index.Tensor:
        dynamic = any(i is not None and i.dtype in (torch.bool, torch.uint8) and varies(i) for i in given[1])
    else:
        dynamic = Tag.dynamic_output_shape in schema.tags or name in _UNTAGGED_DYNAMIC_SHAPES
    if dynamic:
        return f'the step calls {op}, whose result has a shape that depends on the data, as with a boolean mask'
    if any(isinstance(arg, torch.Generator) for arg in given):
        return 'the step draws from a generator of its own'
    if name.removesuffix('_') in _READ_MEMORY:
        return f'the step calls {op}, which works on the memory behind a tensor'
    if 'running_mean' in schema.names and not (schema.written or 'backward' in name or name == 'native_batch_norm'):
        return f'the step calls {op}, which may write to its arguments without declaring it'
    return None
