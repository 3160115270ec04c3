"""`setup` and `doctor`. The first test downloads CRIU through the machine's apt."""

import json
import subprocess

import pytest

from jupyter_gpusnap.cli import apt, setup
from jupyter_gpusnap.errors import GpuSnapError

from support.site import Site


@pytest.mark.timeout(600)
def test_an_ordinary_user_gets_a_working_criu_into_their_own_folder(criu):
    site = Site(criu, "ordinary")
    try:
        site.env |= {"JUPYTER_GPUSNAP_CRIU": "", "PATH": "/usr/bin:/bin"}
        result = site.cli("setup", "--force", "--json")
        if not apt.available():
            assert result.returncode == 1 and "Run `" in result.stderr
            return
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)["criu"] == str(site.data / "gpusnap-criu" / "criu")
        again = site.cli("setup")
        assert "works here" in again.stdout and "Fetching" not in again.stderr
    finally:
        site.close()


def test_a_suite_that_is_not_used_is_remarked_on(site):
    result = site.cli("setup", "--suite", "testing")
    assert result.returncode == 0 and "nothing was fetched" in result.stderr and "--force" in result.stderr


def test_an_unsigned_mirror_is_refused(tmp_path):
    suite = tmp_path / "mirror" / "dists" / "testing"
    suite.mkdir(parents=True)
    (suite / "Release").write_text("Suite: testing\nComponents: main\n")
    source = apt.Source("Debian", f"file:{tmp_path}/mirror", "testing")
    with pytest.raises((GpuSnapError, FileNotFoundError), match=r"not signed|apt-get'"):
        apt.fetch(source, tmp_path / "scratch", tmp_path / "criu")
    assert not (tmp_path / "criu").exists()


@pytest.mark.parametrize(
    ("family", "command"),
    [("rocky rhel centos fedora", "sudo dnf install criu"), ("manjaro arch", "pacman -S criu"), ("void", "git clone")],
)
def test_without_apt_the_install_command_is_printed(family, command):
    assert command in setup.install_advice(family)


def test_doctor_gives_the_remedy_for_a_missing_or_broken_criu(site):
    result = site.cli("doctor", env={"JUPYTER_GPUSNAP_CRIU": "/nonexistent"})
    assert result.returncode == 1 and "FAILED CRIU" in result.stdout and "jupyter gpusnap setup" in result.stdout
    false = subprocess.check_output(["which", "false"], text=True).strip()
    result = site.cli("doctor", env={"JUPYTER_GPUSNAP_CRIU": false})
    assert result.returncode == 1 and "FAILED Save and load" in result.stdout
    (log,) = (site.store.root / "logs").iterdir()
    assert str(log) in result.stdout
