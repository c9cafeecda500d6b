import pytest
import torch
from torch import nn

from stridewise.bench import kept
from stridewise.bench.models.fingerprint import fingerprint


class Net(nn.Module):
    def __init__(self, ending=torch.sub, stride=1):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.ending = nn.Conv2d(2, 2, 1, stride), ending
        self.offset = torch.ones(())  # in no state_dict

    def forward(self, x):
        y = self.conv(x)
        return self.ending(y, y.relu()) + self.offset


def test_a_fingerprint_follows_code_weights_and_data():
    x = torch.ones(1, 2, 1, 1)
    weight, offset = Net(), Net()
    weight.conv.weight.data[0, 0] += 1e-3
    offset.offset += 1
    models = [Net(), Net(torch.add), Net(lambda a, b: torch.sub(b, a)), Net(stride=2), weight, offset]
    digests = [fingerprint(model, (x,), []) for model in models]
    digests += [fingerprint(Net(), (x + 1,), []), fingerprint(Net(), (x,), [(x,)]), fingerprint(Net(), (x.neg(),), [])]
    assert len(set(digests)) == len(digests)
    assert fingerprint(Net(), (x.clone(),), []) == digests[0]


def test_a_conversion_is_made_again_only_if_something_changed(tmp_path, monkeypatch):
    made = []

    def get(model="a", source=""):
        return kept.Shelf(tmp_path, model).get("form", lambda folder: made.append(folder), ["torch"], source)

    first = get()
    assert (get(), len(made)) == (first, 1)
    others = {get(model="b"), get(source="other")}
    monkeypatch.setattr(kept, "version_of", lambda package: "99")
    assert len({first, *others, get()}) == len(made) == 4


def test_a_failed_conversion_leaves_nothing(tmp_path):
    def write(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kept.Shelf(tmp_path, "a").get("form", write, [])
    assert not list(tmp_path.iterdir())
