import importlib
import pkgutil

import ovdu


def test_no_module_takes_the_place_of_a_public_name():
    for module in pkgutil.iter_modules(ovdu.__path__):
        if module.name != "__main__":
            importlib.import_module(f"ovdu.{module.name}")
    assert "audit_model" in ovdu.__all__
    for name in ovdu.__all__:
        assert callable(getattr(ovdu, name)), name
        assert getattr(ovdu, name).__name__ == name
