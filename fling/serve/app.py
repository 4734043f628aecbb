"""The HTTP routes. Checks, syncs and locks are left to threads, so the event loop never waits for a close."""

import asyncio
import base64
import errno
import hashlib
import logging
import re
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from pydantic_core import to_json
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from fling.serve.guard import check_access
from fling.serve.history import Round
from fling.serve.protocol import CAUSE_HEADER, PREFIX, REPEAT_HEADER, STEP_HEADER, Refusal
from fling.serve.refusals import Refusals
from fling.serve.rounds import Rounds
from fling.serve.store import Incoming
from fling.serve.upload import receive_upload
from fling.utils.errors import ConfigError

log = logging.getLogger('fling.serve')

MAX_UPLOADS = 256
"""How many uploads may be on their way in at once."""
_CHUNK_BYTES = 2**18
_ROUND_FIELDS = ('modelVersion', 'startDate', 'endDate', 'minUpdates')
_HEADERS = ((b'cache-control', b'no-store'), (b'x-content-type-options', b'nosniff'))
_TEXT, _HTML, _JSON = b'text/plain; charset=utf-8', b'text/html; charset=utf-8', b'application/json'
_AVAILABLE, _MODEL = f'{PREFIX}/available', f'{PREFIX}/model'


class _Answer(NamedTuple):
    body: bytes
    media_type: bytes
    headers: Sequence[tuple[str, str]] = ()
    status: int = 200

    async def send(self, send: Send) -> None:
        """In chunks: in one piece, a whole model would be copied into each slow client's send buffer."""
        headers = [(b'content-length', b'%d' % len(self.body)), (b'content-type', self.media_type), *_HEADERS]
        headers += [(name.lower().encode(), value.encode()) for name, value in self.headers]
        await send({'type': 'http.response.start', 'status': self.status, 'headers': headers})
        rest = memoryview(self.body)
        while len(rest) > _CHUNK_BYTES:
            await send({'type': 'http.response.body', 'body': rest[:_CHUNK_BYTES], 'more_body': True})
            rest = rest[_CHUNK_BYTES:]
        await send({'type': 'http.response.body', 'body': rest})


class App:
    """An ASGI application. Its paths are fixed, so a dict routes them."""

    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self._uploads = 0
        self._refusals = Refusals()
        # Room for the same values as doubles, and for a wrong length to be called by its name.
        needed = len(rounds.published.model.encoded)
        self._max_bytes = rounds.settings.max_upload_bytes or 2 * needed + 2**20
        if self._max_bytes < needed + 2**10:
            raise ConfigError(f'max_upload_bytes: an update of this model needs at least {needed + 2**10}')
        self._html = _status_page()
        self._getters = {
            _AVAILABLE: self._available,
            f'{PREFIX}/currentRound': self._current_round,
            f'{PREFIX}/round': self._current_round,
            _MODEL: self._model,
            f'{PREFIX}/shared': self._shared,
            f'{PREFIX}/status': self._status,
            '': self._page,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, method, settings = scope['path'].rstrip('/'), scope['method'], self._rounds.settings
        allowed = ('GET', 'HEAD', 'POST') if path == _MODEL else ('GET', 'HEAD')
        if path not in self._getters:
            answer = _Answer(b'Not Found', _TEXT, status=404)
        elif method not in allowed:
            answer = _Answer(b'Method Not Allowed', _TEXT, [('Allow', ', '.join(allowed))], 405)
        else:
            try:
                if path != _AVAILABLE:
                    check_access(scope['headers'], settings.token, settings.allow_anonymous)
                answer = await (self._upload(Request(scope, receive)) if method == 'POST' else self._getters[path]())
            except Refusal as refusal:
                answer = self._refuse(scope, refusal)
        await answer.send(send)

    async def _available(self) -> _Answer:
        return _Answer(b'yes', _TEXT)

    async def _page(self) -> _Answer:
        return self._html

    async def _status(self) -> _Answer:
        return _Answer(to_json(self._rounds.status() | self._refusals.public()), _JSON)

    async def _current_round(self) -> _Answer:
        current = self._rounds.published.round.public
        return _Answer(to_json({field: current[field] for field in _ROUND_FIELDS}), _JSON)

    async def _model(self) -> _Answer:
        current, archive, *_ = self._rounds.published
        return _download(archive, current, 'zip')

    async def _shared(self) -> _Answer:
        current, _, model, _ = self._rounds.published
        return _download(await asyncio.to_thread(lambda: model.encoded), current, 'update')

    async def _upload(self, request: Request) -> _Answer:
        if self._uploads >= MAX_UPLOADS:
            raise Refusal(503, f'{MAX_UPLOADS} uploads are in progress; try again shortly')
        self._uploads += 1
        upload = Incoming(self._rounds.store.updates_path)
        try:
            claim = await receive_upload(request, upload, self._max_bytes, self._rounds.settings.max_samples)
            is_new = await asyncio.to_thread(self._rounds.accept, upload, claim)
        except OSError as error:
            status = 507 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 503
            raise Refusal(status, f'the update cannot be stored: {error.strerror}') from None
        finally:
            self._uploads -= 1
            upload.discard()
        return _Answer(b'true', _JSON, () if is_new else [(REPEAT_HEADER, 'true')])

    def _refuse(self, scope: Scope, refusal: Refusal) -> _Answer:
        cause = re.sub(r'[^ -~]', '?', str(refusal))[:500].strip()
        headers = [(CAUSE_HEADER, cause)]
        # The status page asks each second. A challenge would hold its request behind a password dialog.
        if refusal.status == 401 and b'x-requested-with' not in dict(scope['headers']):
            headers.append(('WWW-Authenticate', 'Basic realm="fling: the password is the token"'))
        if scope['method'] != 'POST':
            return _Answer(f'{cause}\n'.encode(), _TEXT, headers, refusal.status)
        log.warning('Refused an upload (%d): %s', refusal.status, cause)
        self._refusals.add(refusal.status, cause, self._rounds.published.round.number)
        return _Answer(b'false', _JSON, headers, refusal.status)


def _download(data: bytes, current: Round, suffix: str) -> _Answer:
    attachment = f'attachment; filename="{current.model_version}.{suffix}"'
    headers = [('Content-Disposition', attachment), (STEP_HEADER, str(current.step))]
    return _Answer(data, b'application/octet-stream', headers)


def _status_page() -> _Answer:
    html = resources.files(__package__).joinpath('status.html').read_text(encoding='utf-8')
    script, style = (_inline_hash(html, tag) for tag in ('script', 'style'))
    policy = f"default-src 'none'; connect-src 'self'; img-src data:; script-src {script}; style-src {style}"
    return _Answer(html.encode(), _HTML, [('Content-Security-Policy', policy)])


def _inline_hash(html: str, tag: str) -> str:
    content = html.partition(f'<{tag}>')[2].partition(f'</{tag}>')[0]
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
