"""Telling apart runs whose configs agree although their data, first weights or code differ."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fling.analysis.manifests import within
from fling.analysis.report.reading import Entry
from fling.runtime.provenance import Provenance

CONTENTS = 'data.contents'
"""The fact that tells apart runs whose data differs although their keys agree."""


def origins(runs: Sequence[Entry]) -> list[dict[str, Any]]:
    """For each run, the facts that replace or add to those of its config."""
    provenances = [Provenance.of(run.record) for run in runs]
    facts: list[dict[str, Any]] = [{} for _ in runs]
    paths: dict[str, dict[str, Any]] = {}
    alike = defaultdict(list)
    for run, provenance, own in zip(runs, provenances, facts, strict=True):
        data = {key: x for key, x in run.config.items() if within(key, 'data.') and x is not None}
        data = {key: x for key, x in data.items() if not within(key, 'data.sample_method.')}
        own_dataset = any(entry[0] == 'dataset' for entry in run.record.get('code', ()))  # Its digest may see little.
        if provenance.data and provenance.data['train'] and not own_dataset:
            named = {key: x for key, x in data.items() if key.endswith('_path')}
            own |= paths.setdefault(_digest([provenance.data, sorted(named)]), named)  # The same data, wherever it lay.
        alike[_digest([data | own, run.config.get('other.resume_path')])].append((replace(provenance, code=None), own))
        if not run.manifest.get('code'):
            own['code'] = provenance.code_digest[:7] or None
        if provenance.changes:
            own['changed'] = ', '.join(
                f'{" and ".join(x["differences"])} in round {x["round"]}' for x in provenance.changes
            )
    for members in alike.values():
        _tell_apart(members)
    return facts


def _tell_apart(members: list[tuple[Provenance, dict[str, Any]]]) -> None:
    """Give each run's facts the version of its data, if there are several. What a run does not know fits any."""
    versions: list[list[Provenance]] = []
    found: dict[str, list[Provenance]] = {}
    names = [_digest([provenance.data, provenance.weights]) for provenance, _ in members]
    for name, (provenance, _) in zip(names, members, strict=True):
        if provenance.data and name not in found:
            fitting = (version for version in versions if not any(x.differences(provenance) for x in version))
            found[name] = next(fitting, [])
            if not found[name]:
                versions.append(found[name])
            found[name].append(provenance)
    for name, (_, facts) in zip(names, members, strict=True) if len(versions) > 1 else ():
        if name in found:
            facts[CONTENTS] = _digest([found[name][0].data, found[name][0].weights])[:7]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
