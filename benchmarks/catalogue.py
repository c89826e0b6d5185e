"""CPU time and memory to catalogue and split a tree of DomainNet's size.

Run `python benchmarks/catalogue.py`. It writes about 2.5 GB of tiny files to a temporary folder.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from ovdu.config import SplitSettings
from ovdu.data.source import Source, read_catalogue
from ovdu.data.split.drawing import draw_split

DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
CLASSES = 345
PER_CELL = 290


def write_data(root: Path) -> None:
    """One-pixel pictures, all different, with a list and a manifest that name them."""
    with (root / "all.txt").open("w") as listing, (root / "manifest.csv").open("w") as manifest:
        print("path,class,domain", file=manifest)
        for cell, (domain, label) in enumerate(product(DOMAINS, range(CLASSES))):
            folder = f"{domain}/class_{label}"
            (root / folder).mkdir(parents=True)
            for index in range(PER_CELL):
                name = f"{folder}/{domain}_{label:03}_{index:06}.ppm"
                (root / name).write_bytes(b"P6 1 1 255\n" + (cell * PER_CELL + index).to_bytes(3))
                print(name, label, file=listing)
                print(f"{name},class_{label},{domain}", file=manifest)


def measure(source: Source) -> str:
    """CPU time of all threads, which other work on the machine hardly changes."""
    start = time.process_time()
    catalogue = read_catalogue(source, forget=["sketch"])
    catalogued = time.process_time()
    split = draw_split(catalogue, SplitSettings(forget=("sketch",)))
    finished = time.process_time()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    drawn = len(split.train) + len(split.validation) + len(split.test)
    return (
        f"{len(catalogue.pictures):,} pictures catalogued in {catalogued - start:.1f} CPU s, "
        f"{drawn:,} drawn in {finished - catalogued:.1f} CPU s, peak memory {peak_bytes / 1e6:.0f} MB"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_data(root)
        sources = {
            "folders": Source.of(root, layout="domain/class"),
            "list": Source.of(root / "all.txt"),
            "manifest": Source.of(root / "manifest.csv"),
        }
        for kind, source in sources.items():
            # A process each, since the peak memory of a process never falls.
            with ProcessPoolExecutor(max_workers=1) as process:
                print(f"{kind}: {process.submit(measure, source).result()}", flush=True)


if __name__ == "__main__":
    main()
