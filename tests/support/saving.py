"""Checkpoints whose values say which they are."""

import aps
from tests.support.jobs import Job


async def save(folder, count, servers=2):
    """Checkpoint n of these has the value n."""
    async with Job(servers, checkpoint_dir=folder) as job:
        [ps] = await job.crew(1, 1000, optimizer=aps.Add())
        for _ in range(count):
            ps.send_grad()
            await ps.checkpoint()
