"""What a run's log and record say of its engine."""

from dataclasses import asdict
from typing import Any

from fling.dataset.privacy import privacy_key
from fling.engine.plan import Plan
from fling.model.base_weights import is_pretrained
from fling.runtime.folder import RunFolder
from fling.utils.errors import ConfigError
from fling.utils.logger import Logger
from fling.utils.registry_utils import CLIENT_REGISTRY, is_builtin

_MAX_NOTES = 20


class RunEngineLog:
    """Keeps changes of plan and notes in ``memo``, so that they outlast a resume."""

    def __init__(self, args: Any, logger: Logger, folder: RunFolder) -> None:
        self.args, self.logger, self.folder = args, logger, folder
        self.memo: dict[str, Any] = {}
        self.round = 0

    def shown(self, plan: Plan) -> Plan:
        return plan

    def plan_changed(self, plan: Plan) -> None:
        self.memo['plan'] = asdict(plan)
        self.logger.logging(f'Engine from round {self.round} on: {plan.engine} ({plan.reason}).')
        self.folder.amend_record(engine=plan.engine, engine_reason=plan.reason)

    def note(self, text: str) -> None:
        known = self.memo.get('notes', [])
        if text not in known and len(known) < _MAX_NOTES:
            self.memo['notes'] = [*known, text]
            own_step = not is_builtin(CLIENT_REGISTRY[self.args.client.name])
            if own_step or not is_pretrained(self.args.model):  # A library's model is not the user's to mend.
                self.logger.logging(f'{text}.')
            self.folder.amend_record(engine_notes=self.memo['notes'])


class PrivateEngineLog(RunEngineLog):
    """Records only what the config asked for. The choice of engine follows from the clients' sizes, from a trial on one
    client's data, and from audits of those who took part."""

    def shown(self, plan: Plan) -> Plan:
        self.plan_changed(plan)
        return Plan(self.args.learn.engine, f'as asked; under {privacy_key(self.args)}, what runs is not recorded', 1)

    def plan_changed(self, plan: Plan) -> None:
        """Clipping bounds a client's own update, and not what it passes on to other clients."""
        if plan.in_order and (self.args.learn.engine, self.args.launcher.name) != ('plain', 'serial'):
            raise ConfigError(
                f"{privacy_key(self.args)}: one client's data could reach another's update ({plan.reason}); keep that "
                "state on self, or if it holds nothing of the data, set learn.engine='plain' and launcher.name='serial'"
            )

    def note(self, text: str) -> None:
        pass
