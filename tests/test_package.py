import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ("agents", "app", "bus", "lab", "policies", "replay", "scenarios")


def test_wheel_contains_every_source_file_and_runs_outside_the_checkout(tmp_path, monkeypatch):
    for directory in SOURCE_DIRECTORIES:
        shutil.copytree(ROOT / directory, tmp_path / "source" / directory, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        str("fabula" / path.relative_to(tmp_path / "source")).replace("/app/", "/")
        for path in (tmp_path / "source").rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./source"], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("fabula/")} == expected
        wheel.extractall("installed")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"))
    program = "import fabula; print(fabula.run(turns=1).status, fabula.__file__)"
    stdout = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert stdout.split() == ["completed", str(tmp_path / "installed" / "fabula" / "__init__.py")]


def test_make_prints_one_line_error_on_unsupported_python(tmp_path):
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for directory in SOURCE_DIRECTORIES:
        (tmp_path / directory).mkdir()
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 14, 0)")
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)}
    process = subprocess.run(
        ["make", "run", f"PYTHON={sys.executable}"], env=environment, capture_output=True, text=True
    )
    (line,) = (process.stdout + process.stderr).splitlines()
    assert process.returncode and "needs Python 3.15 or newer: install it" in line
    assert not (tmp_path / ".venv").exists()
