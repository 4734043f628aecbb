"""Each run gets a folder of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import python, tiny

from fling.pipeline import Run, generic_model_pipeline
from fling.runtime.folder import RunFolder
from fling.utils import Logger, compile_config
from fling.utils.errors import ConfigError

# Nobody writes until every hand-written pipeline has been told its folder.
RACE = """
import ast, multiprocessing, pathlib, sys
from fling.pipeline import generic_model_pipeline
from fling.utils import Logger, compile_config

def run(seed):
    config = ast.literal_eval(sys.argv[1])
    barrier.wait()
    args = compile_config(config, seed) if seed < 3 else None
    barrier.wait()
    if args is None:
        path = generic_model_pipeline(config, seed).path
    else:
        path = args.other.logging_path
        Logger(path).add_scalar('seed', seed)
    pathlib.Path(path, f'seed {seed}').touch()

context = multiprocessing.get_context('fork')
barrier = context.Barrier(5)
processes = [context.Process(target=run, args=(seed,)) for seed in range(5)]
[process.start() for process in processes]
[process.join() for process in processes]
"""


def test_processes_started_at_once_get_a_folder_each(tmp_path):
    done = python('-c', RACE, repr(tiny(tmp_path / 'run', learn=dict(engine='loop'))))
    folders = [next(tmp_path.glob(f'*/seed {seed}')).parent for seed in range(5)]
    assert sorted(folder.name for folder in folders) == ['run', 'run_2', 'run_3', 'run_4', 'run_5']
    assert done.stderr.count('already holds a run') == 4
    for seed, folder in enumerate(folders[:3]):
        assert (folder / 'metrics.jsonl').read_text() == f'{{"prefix":"","step":0,"values":{{"seed":{seed}.0}}}}\n'
    assert [(Run(x).record['seed'], Run(x).status) for x in folders[3:]] == [(3, 'finished'), (4, 'finished')]


def test_threads_started_at_once_get_a_folder_each(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        folders = list(pool.map(RunFolder.claim, [str(tmp_path / 'run')] * 6))
    assert len({folder.path for folder in folders}) == 6


def test_a_compiled_config_leaves_no_folder_and_does_not_stand_in_its_own_way(tmp_path):
    wanted = tmp_path / 'logs' / 'run'
    compile_config(tiny(wanted))
    assert not list(tmp_path.iterdir())
    args = compile_config(tiny(wanted))
    assert compile_config(args).other.logging_path == str(wanted)
    assert generic_model_pipeline(args).path == wanted


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / 'file').touch()
    config = tiny(tmp_path / 'file' / 'run')
    with pytest.raises(ConfigError, match='other.logging_path: cannot write'):
        generic_model_pipeline(config)
    args = compile_config(config)
    with pytest.raises(ConfigError, match='other.logging_path: cannot write'):
        Logger(args.other.logging_path)


def test_a_run_is_not_entered_when_no_sibling_can_be_made(tmp_path):
    config = tiny(tmp_path / ('x' * 255))
    Logger(compile_config(config).other.logging_path)
    with pytest.raises(ConfigError, match='File name too long'):
        Logger(compile_config(config).other.logging_path)
