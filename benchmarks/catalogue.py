"""CPU time to list pictures and to find their near copies, at two sizes of data.

Run `python benchmarks/catalogue.py`. It writes about 450 MB of tiny files to a temporary folder.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from PIL import Image

from ovdu.data.copies import copy_groups
from ovdu.data.pictures import verify
from ovdu.data.source import Source, read_catalogue

DOMAINS = ("clipart", "painting", "real", "sketch")
CLASSES = 25
COPY_EVERY = 10


def write_data(root: Path, count: int) -> None:
    """Blotches, of which each tenth is a larger JPEG of the one before, with a list and a manifest."""
    root.mkdir()
    with (root / "all.txt").open("w") as listing, (root / "manifest.csv").open("w") as manifest:
        print("path,class,domain", file=manifest)
        for index in range(count):
            is_copy = index % COPY_EVERY == 1
            blotches = Image.frombytes("L", (6, 6), random.Random(f"{count}/{index - is_copy}").randbytes(36))
            domain, label = DOMAINS[index % len(DOMAINS)], index % CLASSES
            name = f"{domain}/class_{label}/{index:07}.{'jpg' if is_copy else 'bmp'}"
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            blotches.resize((48, 48) if is_copy else (32, 32)).save(root / name)
            print(name, label, file=listing)
            print(f"{name},class_{label},{domain}", file=manifest)


def measure(root: Path, count: int) -> dict[str, float]:
    """CPU time of all threads, which other work on the machine hardly changes."""
    write_data(root, count)
    seconds = {}
    for step, source in {
        "Listing folders": Source.of(root, layout="domain/class"),
        "Reading a list": Source.of(root / "all.txt"),
        "Reading a manifest": Source.of(root / "manifest.csv"),
    }.items():
        start = time.process_time()
        catalogue = read_catalogue(source)
        seconds[step] = time.process_time() - start
    samples, _ = verify(catalogue.pictures)  # in the manifest's order
    start = time.process_time()
    groups = copy_groups(samples)
    seconds["Finding near copies"] = time.process_time() - start
    found = sum(groups[index] == groups[index - 1] for index in range(1, count, COPY_EVERY))
    wrong = count - len(set(groups)) - found
    print(f"{count:,} pictures: {found:,} of {count // COPY_EVERY:,} copies found, {wrong} wrongly")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=(10_000, 100_000))
    with tempfile.TemporaryDirectory() as folder:
        few, many = (measure(Path(folder, str(size)), size) for size in parser.parse_args().sizes)
    for step in few:
        print(f"{step}: {few[step]:.2f} and {many[step]:.2f} CPU s, {many[step] / few[step]:.1f} times")


if __name__ == "__main__":
    main()
