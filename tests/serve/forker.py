"""Imports fling once, then forks a process for each order on standard input and prints its id.

An order's ``fault`` is ``{'kind': 'kill' | 'full', 'step': N, 'folder': ...}``. A step is any call that changes the
folder (create, rename, delete) or syncs a file. At step N the process gets SIGKILL, or that call fails with ENOSPC.
"""

import errno
import gc
import itertools
import json
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from kit import serving

import fling.serve.join
import fling.serve.server
from fling import cli


def arm(kind, step, folder):
    counter = itertools.count()

    def reach(what):
        if next(counter) == step:
            os.write(1, f'FAULT {what}\n'.encode())
            if kind == 'kill':
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def audit(event, arguments):
        writes = event == 'open' and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ('os.rename', 'os.remove', 'os.link')) and str(arguments[0]).startswith(folder):
            reach(f'{event} {str(arguments[0]).removeprefix(folder)}')

    def fsync(descriptor, real=os.fsync):
        reach('fsync')
        real(descriptor)

    def run(server, real=fling.serve.server.RoundServer.run):
        sys.addaudithook(audit)
        os.fsync = fsync
        real(server)

    fling.serve.server.RoundServer.run = run
    fling.serve.rounds.RETRY_SECONDS = 0.01


def obey(order):
    output = os.open(order['output'], os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.chdir(order['cwd'])
    os.environ.update(order['environment'])
    if order['fault']:
        arm(**order['fault'])
    try:
        status = cli.main(order['argv'])
    except BaseException:
        traceback.print_exc()
        status = 1
    print(f'EXIT {status}', flush=True)
    os._exit(status)


def warm_up():
    """Get the imports and schemas that a server loads on first use behind us."""
    torch.set_num_threads(1)
    os.environ.pop('FLING_TOKEN', None)
    cli.build_parser()
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder), min_updates=1, server_optimizer='sgd') as api:
        api.upload([1, 2])
        api.closed(1)
    gc.freeze()


if __name__ == '__main__':
    warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            obey(json.loads(line))
        print(pid, flush=True)
