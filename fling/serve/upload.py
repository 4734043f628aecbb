"""Receives one ``multipart/form-data`` upload, streaming its ``file`` part to disk."""

import asyncio
import re
from typing import IO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from fling.serve.protocol import Claim, Refusal
from fling.utils.errors import suggest

IDLE_SECONDS = 30.0
"""How long a request may send nothing."""
MIN_BYTES_A_SECOND = 1000
"""The lowest average rate of an upload after its first ``IDLE_SECONDS``, or a trickle would hold its place for ever."""
MAX_TEXT_BYTES = 1024
"""The limit for a part's header line, and for each part other than ``file``."""
_PARTS = ('file', 'samples', 'modelVersion', 'updateId')


class _Form:
    """The parser's callbacks. They keep the text parts and write out ``file``."""

    def __init__(self, file: IO[bytes]) -> None:
        self.parts: dict[str, bytearray] = {}
        self._file = file
        self.complete = False
        self._field, self._value, self._name = bytearray(), bytearray(), ''

    def on_part_begin(self) -> None:
        self._name = ''

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        _extend(self._field, data[start:end], "a part's header")

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        _extend(self._value, data[start:end], "a part's header")

    def on_header_end(self) -> None:
        if self._field.lower() == b'content-disposition':
            self._name = parse_options_header(bytes(self._value))[1].get(b'name', b'').decode('latin-1')
        self._field.clear()
        self._value.clear()

    def on_headers_finished(self) -> None:
        if self._name in self.parts:
            raise Refusal(400, f'the part {self._name!a:.60} is sent twice')
        if len(self.parts) == 2 * len(_PARTS):
            raise Refusal(400, f'too many parts; send {", ".join(_PARTS)}')
        self.parts[self._name] = bytearray()

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == 'file':
            # On the event loop: a copy into the page cache costs less than handing the bytes to a thread.
            self._file.write(data[start:end])
        elif self._name in _PARTS:
            _extend(self.parts[self._name], data[start:end], f'the part {self._name}')

    def on_end(self) -> None:
        self.complete = True

    def text(self, name: str) -> str | None:
        return self.parts[name].decode('latin-1').strip() if name in self.parts else None


def _extend(text: bytearray, more: bytes, what: str) -> None:
    text += more
    if len(text) > MAX_TEXT_BYTES:
        raise Refusal(400, f'{what} is longer than {MAX_TEXT_BYTES} bytes')


async def receive_upload(request: Request, file: IO[bytes], max_bytes: int, max_samples: int) -> Claim:
    """Write the ``file`` part to ``file`` and return the other parts, or raise a ``Refusal``."""
    too_large = Refusal(413, f'the upload is larger than {max_bytes} bytes (max_upload_bytes)')
    if int(request.headers.get('content-length', 0)) > max_bytes:
        raise too_large
    media_type, options = parse_options_header(request.headers.get('content-type'))
    if media_type != b'multipart/form-data' or not options.get(b'boundary'):
        raise Refusal(400, 'send multipart/form-data with the parts file and samples')
    form, received = _Form(file), 0
    try:
        callbacks = {name: getattr(form, name) for name in vars(_Form) if name.startswith('on_')}
        parser = MultipartParser(options[b'boundary'], callbacks)  # type: ignore[arg-type]
        clock = asyncio.get_running_loop().time
        start = clock()
        async with asyncio.timeout(IDLE_SECONDS) as timeout:
            async for chunk in request.stream():
                received += len(chunk)
                if received > max_bytes:
                    raise too_large
                parser.write(chunk)
                timeout.reschedule(IDLE_SECONDS + min(clock(), start + received / MIN_BYTES_A_SECOND))
    except TimeoutError:
        cause = f'the upload paused for {IDLE_SECONDS:g} seconds, or came at under {MIN_BYTES_A_SECOND} bytes a second'
        raise Refusal(408, cause) from None
    except ClientDisconnect:
        raise Refusal(400, 'the client hung up') from None
    except FormParserError as error:
        raise Refusal(400, f'malformed multipart body: {error}') from None
    if not form.complete:
        raise Refusal(400, 'the multipart body ends before its closing boundary')
    return _read_claim(form, max_samples)


def _read_claim(form: _Form, max_samples: int) -> Claim:
    if 'file' not in form.parts:
        raise Refusal(200, 'the part file is missing')  # The protocol answers this one with 200 and false.
    for name in form.parts.keys() - _PARTS:
        # Ignoring a misspelt modelVersion would switch off the check that the client asked for.
        raise Refusal(400, f'unknown part {name!a:.60}; {suggest(name, _PARTS)}')
    samples, version, update_id = (form.text(name) for name in _PARTS[1:])
    if samples is None:
        raise Refusal(400, 'the part samples is missing')
    if not re.fullmatch(r'[0-9]+', samples) or not 1 <= int(samples) <= max_samples:
        raise Refusal(400, f'samples must be a whole number from 1 to {max_samples} (max_samples), not {samples!a:.40}')
    if update_id is not None and (not update_id or version is None):
        raise Refusal(400, 'updateId must not be empty, and needs modelVersion: ids are forgotten with their round')
    return Claim(int(samples), version, update_id)
