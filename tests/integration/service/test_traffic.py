"""What the service costs Redis."""

from tests.support import traffic
from tests.support.puppet import PUPPET
from tests.support.servers import cluster


def test_an_act_and_a_live_walk_send_few_commands(tmp_path):
    with cluster(tmp_path) as pool:
        server, _ = pool.ready(models=[PUPPET])
        walk = pool.redis, server, server.create()
        # Heartbeats are counted too, and a busy machine fits more of them into each act.
        assert any(traffic.per_act(*walk) <= 13 for _ in range(3))
        assert traffic.per_live_second(*walk) <= 80
