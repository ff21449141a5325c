"""A job on a Ray cluster of two nodes, which are both this machine."""

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import aps
import aps.ray


@ray.remote(num_cpus=0)
def work(address):
    param = np.zeros(5)
    options = {"optimizer": aps.SGD(lr=1), "consistency": aps.Sync(), "workers": 2}
    with aps.blocking.Client(param, np.ones(5), address=address, **options) as ps:
        for _ in range(3):
            ps.step()
    return ps.rank, param.tolist()


def free_cpus():
    nodes = ray._private.state.available_resources_per_node()
    return sorted(node.get("CPU", 0) for node in nodes.values())


with pytest.raises(aps.UsageError, match=r"ray\.init"):
    aps.ray.Cluster().start()

node = {"num_cpus": 2, "node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
nodes = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
nodes.add_node(**node)
ray.init(nodes.address)

with aps.ray.Cluster(servers=2) as cluster:
    results = ray.get([work.remote(cluster.address) for _ in range(2)])
    assert sorted(results) == [(0, [-3] * 5), (1, [-3] * 5)]
    assert free_cpus() == [1, 1]
    reader = aps.blocking.Client(np.zeros(5), address=cluster.address, readonly=True)
    reader.start()
    cluster.add_server(), cluster.remove_server(cluster.address.split(",")[1])
    assert next(versions := reader.follow()) == 3
    assert len(reader._member.session.links) == 2
assert list(versions) == []
reader.stop()

with pytest.raises(aps.UnavailableError, match="Ray didn't start 1 server"):
    aps.ray.Cluster(device="cuda", timeout=1, actor_options={"num_gpus": 64}).start()
with pytest.raises(aps.UsageError, match="can't load plugin 'nope'"):
    aps.ray.Cluster(plugins="nope").start()
ray.shutdown()
nodes.shutdown()
print("all well")
