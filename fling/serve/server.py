"""The running server: a socket, the routes on uvicorn, and the thread that closes rounds."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from fling.serve import upload
from fling.serve.app import App
from fling.serve.protocol import TOKEN_VARIABLE
from fling.serve.rounds import Rounds
from fling.serve.settings import Settings
from fling.serve.store import model_dir_errors
from fling.utils.errors import ConfigError, FlingError

log = logging.getLogger('fling.serve')


class _Connection(H11Protocol):
    """A connection that closes when idle. uvicorn has no timeout before the first request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch = self.loop.call_later(upload.IDLE_SECONDS, self._end_if_idle, self.cycle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _end_if_idle(self, answered: object) -> None:
        """``answered`` is the request that was over at the last look."""
        if self.cycle is answered:
            self.transport.close()
        else:
            answered = self.cycle if self.cycle.response_complete else None
            self._watch = self.loop.call_later(upload.IDLE_SECONDS, self._end_if_idle, answered)


class RoundServer:
    """The round server. ``run`` serves in this thread, and a ``with`` block serves in the background.

    Args:
        settings: From ``load_settings``. The socket is opened at once, and its address is ``url``.
        clock: Gives the time in Unix seconds.

    Example:
        ``with RoundServer(load_settings(Path('local.properties'), port=0)) as server: print(server.url)``
    """

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.time) -> None:
        with contextlib.ExitStack() as resources:
            with model_dir_errors(settings.model_dir):
                self.rounds = Rounds(settings, clock)
            resources.callback(self.rounds.store.close)
            self.app = App(self.rounds)
            self._uvicorn = uvicorn.Server(self._configure(settings))
            self._socket = resources.enter_context(_listen(settings))
            self._resources = resources.pop_all()
        host = f'[{settings.host}]' if ':' in settings.host else settings.host
        self.url = f'{"https" if settings.tls_cert else "http"}://{host}:{self._socket.getsockname()[1]}'

    def run(self) -> None:
        closer = threading.Thread(target=self.rounds.keep_closing, name='closer', daemon=True)
        with self._resources:
            closer.start()
            try:
                self._uvicorn.run([self._socket])
            finally:
                self.rounds.stop()
                closer.join()

    def __enter__(self) -> 'RoundServer':
        self._thread = threading.Thread(target=self.run, name='round server', daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()

    def _configure(self, settings: Settings) -> uvicorn.Config:
        config = uvicorn.Config(
            self.app,
            http=_Connection,
            ws='none',
            proxy_headers=False,
            lifespan='off',
            log_config=None,
            access_log=False,  # Who sent an update, and when, is a trace of it.
            server_header=False,
            timeout_graceful_shutdown=5,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        try:
            config.load()
        except OSError as error:
            cause = 'not a PEM certificate and its key' if isinstance(error, ssl.SSLError) else error.strerror
            files = ' and '.join(str(path) for path in (settings.tls_cert, settings.tls_key) if path)
            raise ConfigError(f'tls_cert, tls_key: cannot load {files}: {cause}') from None
        return config


def _listen(settings: Settings) -> socket.socket:
    try:
        # IPv4 first, since "localhost" should be reachable as 127.0.0.1.
        family, _, _, _, address = min(socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM))
        exposed = not ipaddress.ip_address(address[0]).is_loopback
        if exposed and not (settings.token or settings.allow_anonymous):
            raise ConfigError(
                f'host: on {settings.host} anyone who can reach this machine could change the model; set token or '
                f'{TOKEN_VARIABLE}, or allow_anonymous = true for clients that cannot send one'
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, 'strerror', None) or error
        raise FlingError(f'cannot listen on {settings.host}, port {settings.port}: {cause}') from None
    # Connections inherit this. Without it, a short body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if exposed and not settings.tls_cert:
        log.warning('Models, updates and any token cross the network unencrypted; set tls_cert to prevent that.')
    return listener
