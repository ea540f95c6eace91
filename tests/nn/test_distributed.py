"""DDP and FSDP, in two CPU processes. Each runs this file, with its rank and a rendezvous file."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cutlass_fuse as cf


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = cf.nn.Linear(16, 16, activation="relu")
        self.gated, self.mlp = cf.nn.GatedMLP(16, 24), cf.nn.MLP(16, 24)
        self.swapped = cf.nn.fuse_model(nn.Sequential(nn.Linear(16, 16), nn.GELU()), report=None)
        self.loss = cf.nn.LinearCrossEntropy(16, 300)

    def forward(self, x, target):
        x = self.linear(x)
        return self.loss(self.swapped(x + self.mlp(x + self.gated(x))), target)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for unit in (model.gated, model.mlp.fc1, model.swapped, model.loss, model):
        fully_shard(unit, mesh=mesh)
    return model


def trained(model, x, target, rate=0.5):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for _ in range(3):
        optimizer.zero_grad()
        model(x, target).backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def refuses_a_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor

    x, mesh = torch.ones(4, 4), dist.device_mesh.init_device_mesh("cpu", (2,))
    shards = distribute_tensor(x, mesh, [Shard(0)])
    for call in (
        lambda: cf.fuse(lambda x, weight: x @ weight.T)(x, shards),
        lambda: cf.fuse(lambda x, weight: x @ weight[0].T)(x, weight=(shards,)),
        lambda: (lambda weight: cf.fuse(lambda x: x @ weight.T))(shards)(x),
    ):
        with pytest.raises(cf.FusionError, match="`weight` is a DTensor"):
            call()


def worker(rank, rendezvous):
    dist.init_process_group("gloo", rendezvous, timedelta(seconds=300), 2, rank)
    torch.manual_seed(0)
    model, x, target = Model(), torch.randn(12, 16), torch.randint(300, (12,))
    expected = trained(copy.deepcopy(model), x, target)
    for wrap in (nn.parallel.DistributedDataParallel, sharded):
        # On CPUs, torch 2.8's FSDP adds the ranks' gradients and does not divide them.
        rate = 0.25 if wrap is sharded and torch.__version__ < "2.9" else 0.5
        found = trained(wrap(copy.deepcopy(model)), x[rank::2], target[rank::2], rate)
        torch.testing.assert_close(found, expected)
        print(wrap.__name__)
    refuses_a_dtensor()
    dist.destroy_process_group()


def test_two_processes_learn_what_one_does(tmp_path):
    path = os.pathsep.join([str(Path(cf.__file__).parents[1]), *sys.path])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    commands = [[sys.executable, __file__, rank, (tmp_path / "store").as_uri()] for rank in "01"]
    workers = [
        subprocess.Popen(c, env=environment, stdout=subprocess.PIPE, text=True) for c in commands
    ]
    try:
        for process in workers:
            lines = process.communicate(timeout=400)[0].splitlines()
            ours = [line for line in lines if not line.startswith("[Gloo]")]
            assert ours == ["DistributedDataParallel", "sharded"]
            assert process.returncode == 0
    finally:
        for process in workers:
            process.kill()


if __name__ == "__main__":
    worker(int(sys.argv[1]), sys.argv[2])
