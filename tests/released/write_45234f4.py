"""Writes data/45234f4/ into the current folder. Run it only with that commit's code: see README.md."""

import torch
from tests.deploy.harness import Net, inputs_of_net, seeded

import stridewise as sw


def layer(x, weight):
    return torch.conv2d(x, weight).relu()


if __name__ == "__main__":
    settings = {"batch_sizes": [2], "targets": ["avx2", "neon"], "threads": 2, "c_name": "net"}
    sw.export(seeded(Net), inputs_of_net(2), "net.stridewise", **settings)
    options = {"fallback": False, "weights": "checked"}
    compiled = torch.compile(layer, fullgraph=True, backend="stridewise", options=options)
    compiled.aot_compile(((torch.ones(2, 3, 8, 9), torch.ones(4, 3, 1, 1)), {})).save_compiled_function("./layer.aot")
