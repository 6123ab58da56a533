"""Checks each `*_program.py` with mypy and pyright. Neither reads third-party packages, to stay quick."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent
PROJECT = DIRECTORY.parents[1]
LIBRARY = PROJECT / "layers" / "python"
PROGRAMS = [DIRECTORY / "shop.py", *sorted(DIRECTORY.glob("*_program.py"))]


def run_checker(*command, **environment):
    process = subprocess.run(
        command, cwd=DIRECTORY, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 1, process.stdout + process.stderr
    return process.stdout


def list_mypy_errors(tmp_path):
    output = run_checker(
        *(sys.executable, "-m", "mypy", "--config-file=", "--strict", "--output=json", "--no-site-packages"),
        *("--ignore-missing-imports", "--follow-imports=silent", f"--cache-dir={os.devnull}", *PROGRAMS),
        MYPYPATH=str(LIBRARY),
    )
    return [
        (Path(error["file"]).name, error["line"], error["message"])
        for error in map(json.loads, output.splitlines())
        if error["severity"] == "error"
    ]


def list_pyright_errors(tmp_path):
    config = tmp_path / "pyrightconfig.json"
    config.write_text(json.dumps({"extraPaths": [str(LIBRARY), str(DIRECTORY)], "pythonVersion": "3.14"}))
    output = run_checker(
        PROJECT / "node_modules" / ".bin" / "pyright", "--outputjson", "-p", config, *PROGRAMS
    )
    return [
        (Path(error["file"]).name, error["range"]["start"]["line"] + 1, error["message"])
        for error in json.loads(output)["generalDiagnostics"]
    ]


@pytest.mark.parametrize("list_errors", [list_mypy_errors, list_pyright_errors], ids=["mypy", "pyright"])
def test_type_checker_rejects_only_marked_lines(list_errors, tmp_path):
    expected = {
        (program.name, number)
        for program in PROGRAMS
        for number, line in enumerate(program.read_text(encoding="utf-8").splitlines(), 1)
        if line.endswith("# rejected")
    }

    errors = list_errors(tmp_path)

    assert [error for error in errors if error[:2] not in expected] == []
    assert {error[:2] for error in errors} == expected
