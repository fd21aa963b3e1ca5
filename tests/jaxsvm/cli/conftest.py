from types import SimpleNamespace

import pytest

from jaxsvm.cli.main import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command in this process, in an empty folder, and check its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        report = dict(line.partition(":")[::2] for line in out.splitlines())
        return SimpleNamespace(out=out, err=err, report={k: v.strip() for k, v in report.items()})

    return run
