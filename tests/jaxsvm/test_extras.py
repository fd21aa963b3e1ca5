import os.path

import pytest

from jaxsvm.extras import require


def test_an_installed_module_is_returned():
    assert require("os.path", "plot") is os.path


def test_a_missing_module_names_its_install_command():
    with pytest.raises(ImportError, match=r'absent_package is not.*pip install "\.\[plot\]"'):
        require("absent_package.pyplot", "plot")


def test_a_broken_module_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "broken_package.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="absent_dependency"):
        require("broken_package", "plot")
