"""A round server as one would write it for a single study, on the same web framework: ``python plain.py DIR``.

It shares every tensor of a fling zip, or the first layer of the DL4J zips that ``load.py`` makes. An upload is
parsed, checked and stored durably. The route ``bare`` only writes and syncs the body: it is the limit.
"""

import io
import json
import os
import socket
import sys
import time
import uuid
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

PREFIX = '/service/federatedservice'
ND4J_HEADER = 117


def write_durably(path, data):
    draft = path.with_suffix('.part')
    with draft.open('wb') as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def mean(updates):
    sums, total = {}, 0
    for tensors, samples in updates:
        total += samples
        for name, tensor in tensors.items():
            if name not in sums:
                sums[name] = torch.zeros_like(tensor, dtype=torch.float64)
            sums[name].add_(tensor, alpha=samples)
    return {name: (tensor / total).float() for name, tensor in sums.items()}


def median(updates):
    updates = [tensors for tensors, _ in updates]
    return {name: torch.from_numpy(np.median([each[name].numpy() for each in updates], 0)) for name in updates[0]}


def krum(updates):
    updates = [tensors for tensors, _ in updates]
    rows = torch.stack([torch.cat([tensor.flatten() for tensor in each.values()]) for each in updates]).double()
    scores = torch.cdist(rows, rows).square().sort(1).values[:, 1 : len(rows) - 2].sum(1)
    return updates[scores.argmin()]


class Server:
    def __init__(self, folder):
        self.folder = folder
        (folder / 'currentRound').mkdir(exist_ok=True)
        self.archive = (folder / 'model.zip').read_bytes()
        with zipfile.ZipFile(io.BytesIO(self.archive)) as files:
            self.entries = {name: files.read(name) for name in files.namelist()}
        self.is_dl4j = 'coefficients.bin' in self.entries
        if self.is_dl4j:
            self.weights = self.parse(self.entries['coefficients.bin'])
        else:
            self.weights = safetensors.torch.load(self.entries['model.safetensors'])
        self.updates = list((folder / 'currentRound').glob('*.update'))
        self.round = json.loads((folder / 'currentRound.json').read_text())

    def parse(self, data):
        if not self.is_dl4j:
            return safetensors.torch.load(data)
        return {'layer': torch.from_numpy(np.frombuffer(data, '>f4', offset=ND4J_HEADER).astype(np.float32))}

    def store(self, data, samples):
        tensors = self.parse(data)
        fits = {name: x.shape for name, x in tensors.items()} == {name: x.shape for name, x in self.weights.items()}
        if not (fits and samples > 0 and all(np.isfinite(x.numpy()).all() for x in tensors.values())):
            return False
        path = self.folder / f'currentRound/0-{uuid.uuid4().hex}-{samples}.update'
        write_durably(path, data)
        self.updates.append(path)
        return True

    def close(self, rule):
        """For a fling zip."""
        updates = ((safetensors.torch.load_file(path), int(path.stem.split('-')[2])) for path in self.updates)
        self.weights = rule(updates)
        out = io.BytesIO()
        with zipfile.ZipFile(out, 'w') as files:
            for name, data in (self.entries | {'model.safetensors': safetensors.torch.save(self.weights)}).items():
                files.writestr(name, data)
        self.archive = out.getvalue()
        write_durably(self.folder / 'model.zip', self.archive)
        self.round['pastRounds'].append({'closeDate': time.time(), 'updates': len(self.updates)})
        write_durably(self.folder / 'currentRound.json', json.dumps(self.round).encode())
        while self.updates:
            self.updates.pop().unlink()


def serve(folder):
    server, page = Server(folder), (Path(__file__).parents[2] / 'fling/serve/status.html').read_text()

    async def upload(request):
        async with request.form() as form:
            taken = await run_in_threadpool(server.store, await form['file'].read(), int(form['samples']))
        return JSONResponse(taken, 200 if taken else 400)

    async def bare(request):
        with open(folder / f'currentRound/{uuid.uuid4().hex}', 'wb') as file:
            async for chunk in request.stream():
                file.write(chunk)
            file.flush()
            await run_in_threadpool(os.fsync, file.fileno())
        return JSONResponse(True)

    def get(path, respond):
        async def answer(request):
            return respond()

        return Route(path, answer)

    fields = ('modelVersion', 'startDate', 'endDate', 'minUpdates')
    routes = [
        get(f'{PREFIX}/available', lambda: PlainTextResponse('yes')),
        get(f'{PREFIX}/currentRound', lambda: JSONResponse({key: server.round[key] for key in fields})),
        get(f'{PREFIX}/model', lambda: Response(server.archive)),
        Route(f'{PREFIX}/model', upload, methods=['POST']),
        get(f'{PREFIX}/shared', lambda: Response(safetensors.torch.save(server.weights))),
        get(f'{PREFIX}/status', lambda: JSONResponse(server.round | {'updates': len(server.updates)})),
        get('/', lambda: HTMLResponse(page)),
        Route(f'{PREFIX}/bare', bare, methods=['POST']),
    ]
    listener = socket.create_server(('127.0.0.1', 0), backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f'Serving at http://127.0.0.1:{listener.getsockname()[1]}', flush=True)
    uvicorn.Server(uvicorn.Config(Starlette(routes=routes), log_level='warning', access_log=False)).run([listener])


if __name__ == '__main__':
    serve(Path(sys.argv[1]))
