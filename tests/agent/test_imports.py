import importlib
import sys

from jupyter_gpusnap.agent.imports import patch_on_import


def test_a_module_is_patched_once_whether_it_is_imported_before_or_after(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in ("early", "late", "other"):
        (tmp_path / f"gpusnap_{name}.py").write_text(f"value = {name!r}")
    monkeypatch.syspath_prepend(tmp_path)
    patched = []

    importlib.import_module("gpusnap_early")
    patch_on_import(dict.fromkeys(("gpusnap_early", "gpusnap_late"), lambda module: patched.append(module.value)))
    assert patched == ["early"]
    for name in ("early", "other", "late", "late"):
        importlib.import_module(f"gpusnap_{name}")
    assert patched == ["early", "late"]
