import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support import environment, gemmsmith
from typer.testing import CliRunner

from gemmsmith.service.cli import app
from gemmsmith.tuner.manifest.versions import FORMAT
from gemmsmith.tuner.runtime.driver import attached_gpus

no_gpu = pytest.mark.skipif(bool(attached_gpus()), reason="is about a machine with no GPU")


def output(*words):
    """Of a command that runs in this process."""
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_intrinsics_by_type_architecture_and_workload():
    listed = lines(output("intrinsics", "--json", "--dtype", "int4", "--arch", "sm_75"))
    assert {"wmma_m8n8k32_s4_s4_s32", "mma_m8n8k32_s4_u4_s32"} <= {intrinsic["name"] for intrinsic in listed}
    assert {intrinsic["min_arch"] for intrinsic in listed} == {"sm_75"}
    table = output("intrinsics", "8x8x32", "--dtype", "s4", "--a-layout", "col", "--intrinsic", "wmma_m8n8k32_s4*")
    assert "no: 4-bit wmma needs row-major A and column-major B" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["0x8x8"], "m: should be greater"),
        (["8x8x8", "--dtype", "f17"], "dtype: 'f17'"),
        (["absent.csv"], "absent.csv"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(arguments, message, tmp_path):
    result = gemmsmith("tune", *arguments, "--data-dir", tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


@no_gpu
def test_without_a_gpu_doctor_passes_and_bench_says_why_not(tmp_path):
    checks = {line["check"]: line for line in lines(output("doctor", "--json", "--data-dir", tmp_path))}
    assert "measuring does not" in checks["gpu"]["detail"]
    bench = gemmsmith("bench", "8x8x8", "--data-dir", tmp_path)
    assert (bench.returncode, "bench needs a GPU" in bench.stderr) == (1, True)


@no_gpu
def test_the_wheel_makes_a_draft_outside_the_checkout(tmp_path):
    hatchling = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(hatchling, cwd=Path(__file__).parents[3], check=True, capture_output=True)
    subprocess.run(
        [sys.executable, "-m", "zipfile", "--extract", *tmp_path.glob("*.whl"), tmp_path / "site"], check=True
    )
    installed = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    where = [sys.executable, "-c", "import gemmsmith; print(gemmsmith.__file__)"]
    assert str(tmp_path) in subprocess.check_output(
        where, text=True, env=environment(PYTHONPATH=installed["PYTHONPATH"])
    )

    result = gemmsmith("tune", "16x64x64", "--json", "--data-dir", tmp_path / "data", **installed)
    assert result.returncode == 0, result.stderr
    (manifest,) = lines(result.stdout)
    assert (manifest["status"], manifest["arch"], manifest["time_us"]) == ("draft", "sm_90", None)
    assert "drafts" in result.stderr
    assert [path.name for path in (tmp_path / "data").glob("*.db*")] == ["gemmsmith.db"]  # whole, so it can be moved


def test_version_names_the_release_and_its_formats():
    text = output("--version")
    assert text.startswith(f"gemmsmith {version('gemmsmith')}\n") and f"1 to {FORMAT}" in text
