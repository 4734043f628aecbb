"""Finding the runs of a report. One damaged folder leaves a note, and spoils no other."""

from pathlib import Path

from fling.analysis import text
from fling.analysis.tickets import ERROR, TICKET, run_folders
from fling.pipeline.run import Run
from fling.utils.errors import DataError
from fling.utils.folders import CONFIG

_MAX_NOTES = 12  # of one kind


def read_runs(places: list[Path]) -> tuple[list[Run], list[str]]:
    """The runs, and notes on the folders that hold none or a damaged one."""
    folders: dict[Path, Path] = {}
    for place in places:
        place = place.parent if place.name == CONFIG else place
        inside = list(run_folders(place))
        if not inside:
            raise DataError(f'{place} holds no run' if place.is_dir() else f'{place} is not a folder')
        folders |= {folder.resolve(): folder for folder in inside}
    runs, problems, waiting = [], [], 0
    for folder in folders.values():
        if (folder / TICKET).exists() and not (folder / CONFIG).exists():
            if (folder / ERROR).exists():
                problems.append(f'{folder} failed at its start; see its {ERROR}.')
            else:
                waiting += 1
            continue
        try:
            runs.append(_whole(Run(folder)))
        except DataError as error:
            problems.append(f'{error}.')
        except OSError as error:
            problems.append(f'{error.filename} cannot be read: {error.strerror}.')
        except (KeyError, TypeError, AttributeError):
            problems.append(f'{folder} is damaged, or was not written by fling.')
    notes = capped(problems) + [f'The sweep has not yet started {text.plural(waiting, "run")}.'] * bool(waiting)
    if not runs:
        raise DataError(f'there is no run to report{": " * bool(notes)}{"".join(notes[:1])}')
    return runs, notes


def _whole(run: Run) -> Run:
    """Touch what a report needs, so that a damaged run fails here."""
    config = run.record['config']
    run.record['versions']['fling'], config['client']['name'], config['data']['transforms']
    for curve in run.metrics.values():
        sum(curve), sum(curve.values())
    return run


def capped(notes: list[str]) -> list[str]:
    more = len(notes) - _MAX_NOTES
    return notes if more <= 1 else [*notes[:_MAX_NOTES], f'There are {more:,} more of this kind.']
