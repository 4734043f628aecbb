"""fling under its default settings, a round at a time. Like the peers, it neither tests nor saves in timed rounds."""

import contextlib

from fling.pipeline.simulation import Simulation
from peer.export import fling_config
from peer.problem import Problem
from peer.turns import Turns


def main() -> None:
    turns = Turns()
    problem = Problem(turns.folder)
    config = fling_config(problem.workload, problem.data_path, problem.device)
    if problem.workload.own_dataset:
        config['data'] |= {'dataset': 'own_images', 'data_path': str(turns.folder)}
    if turns.name == 'fling-bf16':
        config['learn']['precision'] = 'bfloat16'
    config['learn']['global_eps'] = forever = 10**6
    config['other'] = {
        'test_freq': forever,
        'logging_path': str(turns.folder / turns.name),
        'resume_path': str(turns.folder / 'initial.pt'),
    }
    with contextlib.closing(Simulation(config, 0)) as simulation:
        while turns.wait(simulation.group.eval_weights()):
            simulation.play_round()


if __name__ == '__main__':
    main()
