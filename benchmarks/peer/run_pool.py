"""The pool: a forked process with one thread on each core. The weights and each process's sum are in shared memory."""

import itertools
import multiprocessing
import random
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from peer.contestant import CORES
from peer.local import LocalTrainer
from peer.problem import Problem
from peer.turns import Turns

Tensors = dict[str, Tensor]


def fastest_trainer(problem: Problem) -> LocalTrainer:
    """Channels-last or not, and with torch's fused SGD or without, whichever takes a step the fastest."""
    timed, (x, _) = [], next(problem.batches(0))
    for problem.channels_last, fused in itertools.product((False, True), repeat=2):
        trainer, seconds = LocalTrainer(problem, fused), []
        optimizer = trainer.new_optimizer()
        try:
            for _ in range(5):
                started = time.thread_time()
                optimizer.zero_grad()
                trainer.model(x).mean().backward()
                optimizer.step()
                seconds.append(time.thread_time() - started)
        except RuntimeError:  # `view` refuses channels-last images
            continue
        timed.append((min(seconds), trainer))
    return min(timed, key=lambda each: each[0])[1]


def work(pipe: Connection, trainer: LocalTrainer, taken: Any, weights: Tensors, total: Tensors, last: Any) -> None:
    """Each round, take the cohort's clients one by one until none is left."""
    problem = trainer.problem
    torch.seed()
    while True:
        cohort, returning = pipe.recv()
        samples = sum(len(problem.shards[client]) for client in cohort)
        torch._foreach_zero_(list(total.values()))
        while True:
            with taken.get_lock():
                place, taken.value = taken.value, taken.value + 1
            if place >= len(cohort):
                break
            client = cohort[place]
            trained = trainer.train(client, weights, last[client] if client in returning else None)
            moved = [trained[name] for name in total]
            torch._foreach_add_(list(total.values()), moved, alpha=len(problem.shards[client]) / samples)
            if last:
                torch._foreach_copy_(list(last[client].values()), moved)
        pipe.send(None)


def main() -> None:
    torch.set_num_threads(1)
    turns = Turns()
    problem = Problem(turns.folder)
    workload, trainer, forking = problem.workload, fastest_trainer(problem), multiprocessing.get_context('fork')
    frozen = {name for name, x in trainer.model.named_parameters() if not x.requires_grad}
    first = {name: x for name, x in torch.load(turns.folder / 'initial.pt').items() if name not in frozen}
    like = trainer.model.state_dict()

    def shared() -> Tensors:
        return {
            name: torch.empty_like(like[name], dtype=torch.float32).copy_(x).share_memory_()
            for name, x in first.items()
        }

    weights, totals, taken = shared(), [shared() for _ in range(CORES)], forking.Value('i')
    last, returning = [shared() for _ in range(workload.clients if workload.moon else 0)], set[int]()
    pipes = [forking.Pipe() for _ in totals]
    for (_, theirs), total in zip(pipes, totals, strict=True):
        forking.Process(target=work, args=(theirs, trainer, taken, weights, total, last), daemon=True).start()
    random.seed(0)
    while turns.wait(weights):
        cohort = sorted(random.sample(range(workload.clients), workload.cohort), key=lambda x: -len(problem.shards[x]))
        taken.value = 0
        for pipe, _ in pipes:
            pipe.send((cohort, returning))
        for pipe, _ in pipes:
            pipe.recv()
        torch._foreach_copy_(list(weights.values()), list(totals[0].values()))
        for total in totals[1:]:
            torch._foreach_add_(list(weights.values()), list(total.values()))
        returning.update(cohort if last else ())


if __name__ == '__main__':
    main()
