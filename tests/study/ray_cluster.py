"""Two Ray nodes on loopback, with a CPU each. Prints the address; a line of input kills a node."""

import os
import sys
import tempfile

from ray._private.node import Node
from ray.cluster_utils import Cluster

# With the dashboard and usage statistics off, this server still asks cloud providers' metadata
# addresses where it is, and reports that statistics are off. Tasks do not need it.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *_, **__: None

node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20}
node["node_ip_address"] = "127.0.0.1"
cluster = Cluster(shutdown_at_exit=True)
cluster.add_node(**node, include_dashboard=False, no_monitor=True)
os.environ["TMPDIR"] = tempfile.mkdtemp("-second")  # so that its runs can be told apart
second = cluster.add_node(**node)
print("ready", cluster.address, flush=True)
for _ in sys.stdin:
    cluster.remove_node(second, allow_graceful=False)
    print("removed", flush=True)
cluster.shutdown()
