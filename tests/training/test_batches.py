from collections import Counter
from itertools import chain, product

import pytest

from ovdu.data.catalogue import Picture, Sample
from ovdu.examples import Examples
from ovdu.methods.training.batches import draw_batches, shuffled_epochs


def examples(classes, shots, domains="abcd", forget="a", seed=0):
    names = tuple(map(str, range(classes)))
    cells = product(domains, names, range(shots))
    samples = tuple(Sample(Picture("", domain, label, None, None), "") for domain, label, _ in cells)
    return Examples(samples, tuple(forget), names, names, (), seed)


@pytest.mark.parametrize("classes", [2, 3, 7, 65, 300])
@pytest.mark.parametrize(("domains", "forget"), [("ab", "a"), ("abcd", "a"), ("abcd", "abc")])
def test_every_batch_has_the_pairs_of_equations_5_and_6(classes, domains, forget):
    for shots, size in product([1, 2, 4, 16], [6, 32, 64]):
        train = examples(classes, shots, domains, forget)
        retained = shots * (len(domains) - len(forget))
        for batch in draw_batches(train, size, steps=5):
            counts = Counter(zip(train.labels[batch].tolist(), train.is_forget[batch].tolist(), strict=True))
            labels = {label for label, _ in counts}
            assert len(set(batch)) == len(batch) <= size
            assert len(labels) >= 2
            assert all(counts[label, True] and counts[label, False] >= min(2, retained) for label in labels)


@pytest.mark.parametrize(("classes", "shots"), [(2, 16), (7, 8), (300, 1)])
def test_two_epochs_reach_every_picture(classes, shots):
    train = examples(classes, shots)
    batches = draw_batches(train, 32, steps=2 * len(train) // 32)
    assert set(chain.from_iterable(batches)) == set(range(len(train)))


def test_each_shuffled_epoch_holds_every_picture_once_in_an_order_of_its_own():
    batches = shuffled_epochs(examples(7, 1), batch_size=10, steps=7)
    assert list(map(len, batches)) == [10, 9, 9, 10, 9, 9, 10]
    first, second = (list(chain.from_iterable(batches[start : start + 3])) for start in (0, 3))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(28))


def test_the_seed_decides_the_batches():
    first, again, other = (draw_batches(examples(7, 8, seed=seed), 32, steps=3) for seed in (0, 0, 1))
    assert first == again != other
