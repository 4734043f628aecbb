"""Under ``group.privacy``, the choice of engine and threads stays out of the run's folder.

It follows from the clients' sizes, from a trial on one client's data, and from audits of those who took part.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from fling.engine.plan import Plan
from fling.runtime.dispatch import Dispatcher
from fling.utils.errors import ConfigError


class PrivateDispatcher(Dispatcher):
    """A ``Dispatcher`` that, in a private run, chooses as any other does and records only what the config asked for."""

    def _choose_engine(self, record: Mapping[str, Any]) -> None:
        asked = self.args.learn.threads
        super()._choose_engine(record)
        if self.private:
            self.args.learn.threads = asked
            self._check_apart(self.plan)

    def _shown_plan(self) -> Plan:
        if not self.private:
            return self.plan
        return Plan(self.args.learn.engine, 'as asked; under group.privacy, what runs is not recorded', 1)

    def _change_plan(self, plan: Plan) -> None:
        if not self.private:
            return super()._change_plan(plan)
        self._check_apart(plan)
        self.plan = plan
        vars(self).pop('test_plan', None)

    def _note(self, notes: Iterable[str]) -> None:
        if not self.private:
            super()._note(notes)

    def _check_apart(self, plan: Plan) -> None:
        """Clipping bounds a client's own update, and not what it passes on to other clients."""
        if plan.in_order and (self.args.learn.engine, self.args.launcher.name) != ('plain', 'serial'):
            raise ConfigError(
                f"group.privacy: one client's data could reach another's update ({plan.reason}); keep that state on "
                "self, or if it holds nothing of the data, set learn.engine='plain' and launcher.name='serial'"
            )
