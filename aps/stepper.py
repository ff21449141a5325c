"""An algorithm, for a training loop of the user's own."""

from aps.base.errors import UsageError
from aps.client import Client
from aps.clientside.fragments import FragmentedSteps, local_steps_for
from aps.spec.algorithms import Algorithm


class Stepper:
    """Runs an algorithm for a started client: call `step()` after each local update."""

    def __init__(self, client: Client, algorithm: Algorithm) -> None:
        if not isinstance(client, Client):
            raise UsageError("Stepper takes an aps.Client; there is an aps.blocking.Stepper too")
        self._client, self._local_steps = client, local_steps_for(client._binding, algorithm)

    async def step(self) -> bool:
        """Count a step, and meet the servers if it is time. Returns whether it was."""
        if isinstance(self._local_steps, FragmentedSteps) and self._local_steps.travelling:
            await self._client.ping()
        if work := self._local_steps.step():
            await work()
        return self._local_steps.met

    async def finish(self) -> None:
        """Meet the servers now, if any steps have been taken since the last time."""
        if work := self._local_steps.finish():
            await work()
