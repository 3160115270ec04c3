from support.api import post
from support.ports import quiet_port

GROUP = """
import os, torch, torch.distributed as dist
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{}", GLOO_SOCKET_IFNAME="lo")
dist.init_process_group("gloo", rank=0, world_size=1)
store, tensor = dist.distributed_c10d._get_default_store(), torch.rand(3)
store.set("secret", os.urandom(4))
"""
GO_ON = """
dist.all_reduce(tensor); dist.barrier(); dist.all_reduce(tensor, group=dist.new_group([0]))
store.queue_push("queue", "only libuv's store has queues")
print(tensor, store.get("secret"), store.queue_pop("queue"))
"""


def test_one_rank_on_its_default_store_goes_on_in_two_notebooks(any_site):
    server = any_site.start()
    first, second = server.open("a.ipynb"), server.open("b.ipynb")
    first.run(GROUP.format(quiet_port()))
    assert post(first, "snapshot", name="one")["warnings"] == []
    expected = first.run(GO_ON)
    assert post(first, "restore", name="one")["warnings"] == []
    post(second, "restore", name="one", force=True)  # the first has the store's port
    assert first.run(GO_ON, timeout=60) == second.run(GO_ON, timeout=60) == expected
