"""The sets of pictures of the takedown benchmarks, each in a part to give and a part to test on.

DATA holds `pacs/<domain>/<class>/`, `photoart/{art,photo}/<class>/`, `medical/{diagram,scan}/`, `imagenet/`,
`cifar100/` and `kinds/{photos,scenes,products,screenshots}/`. Where there are classes, some are never given.
"""

from pathlib import Path
from typing import NamedTuple


class PictureSet(NamedTuple):
    given: list[Path]
    test: list[Path]
    is_photo: bool


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def picture_sets(data: Path) -> dict[str, PictureSet]:
    def pacs(domain: str) -> PictureSet:
        cells = [files(cell) for cell in sorted((data / "pacs" / domain).iterdir())]
        given = [path for cell in cells[::2] for path in cell[:20]]
        return PictureSet(given, [path for cell in cells for path in cell[20:30]], domain == "photo")

    def photo_art(domain: str) -> PictureSet:
        cells = [files(cell) for cell in sorted((data / "photoart" / domain).iterdir())]
        given, test = ([path for cell in half for path in cell[:3]] for half in (cells[:25], cells[25:]))
        return PictureSet(given, test, domain == "photo")

    def halves(folder: str, step: int = 2, *, is_photo: bool = False) -> PictureSet:
        paths = files(data / folder)
        return PictureSet(paths[::step], paths[1::step], is_photo)

    def test_only(folder: str, step: int) -> PictureSet:
        return PictureSet([], files(data / folder)[::step], is_photo=True)

    return {
        "cartoons": pacs("cartoon"),
        "sketches": pacs("sketch"),
        "paintings": pacs("art_painting"),
        "PACS photos": pacs("photo"),
        "artworks": photo_art("art"),
        "Photo-Art photos": photo_art("photo"),
        "diagrams": halves("medical/diagram"),
        "scans": halves("medical/scan"),
        "screenshots": halves("kinds/screenshots"),
        "ImageNet": halves("imagenet", 6, is_photo=True),
        "CIFAR-100": test_only("cifar100", 10),
        "everyday photos": test_only("kinds/photos", 4),
        "scenes": test_only("kinds/scenes", 2),
        "products": test_only("kinds/products", 1),
    }
