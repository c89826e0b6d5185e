"""The data sets that can be given by name."""

from pathlib import Path

from ovdu.errors import OvduError
from ovdu.names import name_key

_HUB_IDS = {"pacs": "flwrlabs/pacs", "office-home": "flwrlabs/office-home", "cifar-100": "uoft-cs/cifar100"}
_MINI_DOMAINNET = "mini-domainnet"
_MINI_LISTS = Path("domainnet/splits_mini")

BENCHMARKS = (*_HUB_IDS, _MINI_DOMAINNET)


def locate_benchmark(name: str) -> str | None:
    """The hub id or folder of the benchmark that `name` spells, if it spells one."""
    if _key(name) != _key(_MINI_DOMAINNET):
        return next((hub_id for known, hub_id in _HUB_IDS.items() if _key(known) == _key(name)), None)
    # Its lists cut across DomainNet's own split, so no filter of a hub copy reproduces it.
    if not _MINI_LISTS.is_dir():
        raise OvduError(
            f"Mini-DomainNet is not downloaded for you, and there is no {_MINI_LISTS.absolute()}. Unpack "
            "DomainNet's clipart, painting, real and sketch (http://ai.bu.edu/M3SDA/; non-commercial "
            f"research and education only) into ./{_MINI_LISTS.parent}, and the lists that DATASETS.md "
            f"of https://github.com/KaiyangZhou/Dassl.pytorch links to into ./{_MINI_LISTS}. "
            "If you have them elsewhere, give that splits_mini folder as DATA."
        )
    return str(_MINI_LISTS)


def _key(name: str) -> str:
    return name_key(name.replace("-", ""))
