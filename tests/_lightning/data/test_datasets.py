"""A sample keeps its key however the data is split, joined, moved or extended."""

from torch.utils.data import ConcatDataset, Subset

from lightning_nnlab._lightning.data import datasets


class Folder(list):
    def __init__(self, root, names):
        super().__init__(names)
        self.root, self.samples = root, [(f"{root}/{name}", 0) for name in names]


def keys_by_sample(dataset):
    table = datasets.SampleKeys().table(dataset, datasets.leaves(dataset))
    return {dataset[at]: key for at, key in enumerate(table.tolist())}


def test_splitting_and_joining():
    first, second = list("abcd"), list("wxyz")
    whole = keys_by_sample(ConcatDataset([first, second]))
    parts = [Subset(Subset(first, [3, 2, 0]), [2, 0]), Subset(second, [1]), Subset(first, [1])]
    assert len(set(whole.values())) == 8
    assert keys_by_sample(ConcatDataset(parts)) == {name: whole[name] for name in "adxb"}


def test_a_file_is_known_by_its_path_within_the_folder():
    before = keys_by_sample(Folder("/old", ["cat/2.png", "dog/2.png"]))
    after = keys_by_sample(Folder("/new/place", ["cat/1.png", "cat/2.png", "dog/2.png"]))
    assert before.items() < after.items() and len(set(after.values())) == 3
