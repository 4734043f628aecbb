"""Saving and loading computations. The file holds JSON and raw tensor bytes: nothing is unpickled or evaluated."""

import functools
import hashlib
import json
import os
import struct
from io import BufferedReader
from pathlib import Path

import torch

from fling.core.checks import mismatch
from fling.core.codec import Decoder, Encoder
from fling.core.computation import Computation
from fling.core.errors import CoreTypeError, brief
from fling.core.program import Node
from fling.utils.errors import DataError
from fling.utils.files import replacing

MAGIC = b'FLINGFC\n'
VERSION = 1
MAX_PROGRAM_BYTES = 32 * 2**20
MAX_TENSOR_BYTES = 4 * 2**30
_HEADER = struct.Struct('<8sIQQ32s')
"""Magic, version, the lengths of the program and of the tensors, and the SHA-256 of both."""
_FAULTS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)


def _check_lengths(path: Path, program: int, tensors: int) -> None:
    if program > MAX_PROGRAM_BYTES or tensors > MAX_TENSOR_BYTES:
        raise DataError(
            f'{path}: a saved computation may hold {MAX_PROGRAM_BYTES >> 20} MiB of program and '
            f'{MAX_TENSOR_BYTES >> 30} GiB of constants at most; pass large tensors as arguments'
        )


def _decode(path: Path, program: bytes, decoder: Decoder) -> Node:
    try:
        return decoder.decode(json.loads(program)['nodes'])
    except RecursionError:
        raise DataError(f'{path} is not a valid computation: it nests too deeply') from None
    except _FAULTS as error:
        reason = error.reason if isinstance(error, CoreTypeError) else error
        prefix = '' if isinstance(error, ValueError | CoreTypeError) else f'{type(error).__name__}: '
        raise DataError(f'{path} is not a valid computation: {prefix}{brief(reason, 400)}') from None


def save(computation: Computation, path: str | os.PathLike[str]) -> None:
    """Write a computation with everything that it calls. An existing file is replaced only by a complete one."""
    if not isinstance(computation, Computation):
        raise mismatch('save', 'a computation with declared types', repr(computation))
    root, encoder, path = computation.node_for(), Encoder(), Path(path)
    if path.is_dir():
        raise DataError(f'cannot write {path}: it is a folder; give the name of a file')
    if root.inputs:
        raise CoreTypeError(f'{computation.__name__} captures values of an enclosing body; save the enclosing one')
    encoder.add(root)
    program = json.dumps({'nodes': encoder.nodes}, separators=(',', ':'), allow_nan=False).encode()
    _check_lengths(path, len(program), encoder.tensor_bytes)
    # Better to refuse now than when the defining code is gone. The constants' values play no part in that.
    blank = Decoder(encoder.tensor_bytes, lambda size: torch.empty(size, dtype=torch.uint8, device='cpu'))
    _decode(path, program, blank)
    digest = hashlib.sha256(program)
    for tensor in encoder.tensors:
        digest.update(tensor)
    header = _HEADER.pack(MAGIC, VERSION, len(program), encoder.tensor_bytes, digest.digest())
    try:
        with replacing(path) as file:
            file.writelines([header, program, *encoder.tensors])
    except OSError as error:
        raise DataError(f'cannot write {path}: {error.strerror}') from None


def _read_bytes(file: BufferedReader, size: int) -> torch.Tensor:
    raw = torch.empty(size, dtype=torch.uint8, device='cpu')
    file.readinto(raw.numpy().data)
    return raw


def load(path: str | os.PathLike[str]) -> Computation:
    """Read a saved computation. It can be called, printed, saved again and used in other computations."""
    path = Path(path)
    try:
        with path.open('rb') as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(MAGIC):
                raise DataError(f'{path} is not a computation written by fling.core.save')
            _, version, program_bytes, tensor_bytes, digest = _HEADER.unpack(header)
            if version != VERSION:
                raise DataError(f'{path} has format version {version}, but this fling reads version {VERSION}')
            _check_lengths(path, program_bytes, tensor_bytes)
            expected, actual = _HEADER.size + program_bytes + tensor_bytes, os.fstat(file.fileno()).st_size
            if actual != expected:
                raise DataError(f'{path} is damaged: it has {actual} bytes instead of {expected}; copy it again')
            if hashlib.file_digest(file, 'sha256').digest() != digest:
                raise DataError(f'{path} is damaged: its checksum does not match; copy it again')
            file.seek(_HEADER.size)
            decoder = Decoder(tensor_bytes, functools.partial(_read_bytes, file))
            return Computation(_decode(path, file.read(program_bytes), decoder))
    except OSError as error:
        raise DataError(f'cannot read {path}: {error.strerror}') from None
