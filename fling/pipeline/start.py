"""Starting a run from a config file or a bundled name, and continuing one from its folder."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fling.config.dicts import merge
from fling.config.overrides import with_overrides
from fling.config.resolve import resolve_config
from fling.config.source import Experiment, load_config
from fling.pipeline import PIPELINES, get_pipeline
from fling.pipeline.run import Run
from fling.utils.errors import ConfigError


def pipeline_of(experiment: Experiment, name: str | None = None) -> Callable[..., Any]:
    """The pipeline called ``name``, the file's own before a built-in; without a name, the one the file would run."""
    if name is not None:
        own = [x for x in experiment.pipelines if getattr(x, '__name__', None) == name]
        return own[0] if own else get_pipeline(name)  # type: ignore[return-value]
    if len(experiment.pipelines) != 1:
        raise ConfigError(
            f'{experiment.path}: cannot tell which pipeline to run, as it runs {len(experiment.pipelines) or "none"}; '
            'name one, such as -p generic_model_pipeline'
        )
    (pipeline,) = experiment.pipelines
    if experiment.path.suffix.lower() == '.json' and pipeline not in PIPELINES:
        raise ConfigError(
            f'{experiment.path}: this run was made by your own {pipeline}; call that from Python, '
            "with other.resume_path set to the run's folder to continue a Simulation"
        )
    return get_pipeline(pipeline) if isinstance(pipeline, str) else pipeline


def run_config(
    config: str | Path,
    pipeline: str | None = None,
    seeds: Sequence[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> list[Run]:
    """Run a config once for each seed, by default the file's own. Several seeds get a folder each, ``seed_<n>``."""
    experiment = load_config(config)
    start = pipeline_of(experiment, pipeline)
    args = with_overrides(experiment.args, overrides or {})
    if not seeds and 'seed' not in args and (problem := experiment.seed_problem()):
        raise ConfigError(problem)
    seeds = list(dict.fromkeys(seeds or [args.get('seed', experiment.seed)]))
    if len(seeds) == 1:
        return [start(args, seeds[0])]
    root = [resolve_config(args, seed) for seed in seeds][0].other.logging_path
    return [start(merge(args, {'other': {'logging_path': f'{root}/seed_{seed}'}}), seed) for seed in seeds]


def resume(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Run:
    """Continue a run in its folder. ``overrides`` may change the launcher, the device or the number of rounds."""
    run = Run(path)
    experiment = load_config(run.path)
    args = with_overrides(experiment.args, {**(overrides or {}), 'other.resume_path': str(run.path)})
    return pipeline_of(experiment)(args, experiment.seed)
