"""Fetching a dataset's official files."""

import contextlib
import hashlib
import http.client
import os
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from fling.utils.errors import DataError, first_line
from fling.utils.files import replacing

_TIMEOUT_SECONDS = 30


def download(url: str, md5: str, folder: Path) -> Path:
    """The file at ``url``, in ``folder``. It appears there only once it is whole and has the published checksum."""
    target = folder / url.rsplit('/', 1)[1]
    try:
        if not target.is_file():
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(f'{target}.lock'):
                if not target.is_file():  # Another run may have fetched it while this one waited.
                    _fetch(url, md5, target)
    except (OSError, http.client.HTTPException) as error:
        raise DataError(
            f'{target}: could not be downloaded ({getattr(error, "reason", error)}); fetch {url} into {folder} '
            'yourself, or set data.data_path to the folder that has the data'
        ) from None
    return target


def _fetch(url: str, md5: str, target: Path) -> None:
    digest, request = hashlib.md5(usedforsecurity=False), urllib.request.Request(url, headers={'User-Agent': 'fling'})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply, replacing(target) as file:
        total = int(reply.headers.get('Content-Length', 0)) or None
        with tqdm.wrapattr(reply, 'read', total, desc=target.name) as body:
            while chunk := body.read(2**18):
                file.write(chunk)
                digest.update(chunk)
        if digest.hexdigest() != md5:
            raise OSError(f'its MD5 is {digest.hexdigest()}, not {md5}')


def unpack(archive: Path, target: Path, extract: Callable[[Path], Any]) -> None:
    """Make the folder ``target``, which ``extract`` is to put into the empty one it is given. It appears only whole."""
    lock = FileLock(target.with_name(f'{target.name}.lock'))
    try:
        with lock, tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            if not target.is_dir():  # Another run may have unpacked it while this one waited.
                with reading(archive, 'fetch it again, or make room to unpack it'):
                    extract(Path(scratch))
                    Path(scratch, target.name).rename(target)
    except OSError as error:
        raise DataError(
            f'{archive}: cannot be unpacked in {target.parent} ({error.strerror}); unpack it elsewhere, '
            'and set data.data_path to that folder'
        ) from None


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], way_out: str = 'delete it, and fling downloads it again') -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into one line that names the file."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except PermissionError:
        raise DataError(f'{path}: no permission to read it') from None
    except Exception as error:
        raise DataError(f'{path}: cannot be read ({first_line(error)}); {way_out}') from None
