"""Each notebook runs top to bottom. They are also the tests of whole `small` presets."""

import pathlib

import nbclient
import nbformat
import pytest

import plateau_jax as pj

CHECKOUT = pathlib.Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture
def execute(tmp_path, monkeypatch, optimised):
    def run(name):
        monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
        notebook = nbformat.read(CHECKOUT / "notebooks" / f"{name}.ipynb", as_version=4)
        nbclient.execute(notebook, cwd=tmp_path, timeout=900)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return {kind for output in outputs for kind in output.get("data", ())}

    return run


def test_the_diagnosis_reads_a_real_plateau(execute, tmp_path):
    assert execute("diagnosing_a_plateau") >= {"image/png", "text/html"}
    diagnosis = pj.load(tmp_path / "runs" / "two_seeds_diagnosis")
    assert [each["trusted"] for each in diagnosis.diagnoses] == [True, True]
    reads = diagnosis.to_frame().query("update == 750")
    assert (reads.forced_lead > 2 * reads.ordinary_lead.abs()).all()


def test_a_task_and_a_lever_from_cells_reach_a_verdict(execute, tmp_path):
    assert "text/html" in execute("your_own_task_and_lever")
    result = pj.load(tmp_path / "runs" / "longer_steps").result
    assert result["branch_point"]["state"] == "on_plateau"
    assert [check["delivered"] for check in result["checks"]] == [True]
    assert any(branch["takeoff"] for branch in result["branches"])


def test_the_first_finds_a_real_plateau_and_reaches_a_verdict(execute, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # one whole test is compiled exactly as a user's is
    assert execute("first_branch_test") >= {"image/png", "text/html"}
    test = pj.load(tmp_path / "runs" / "first_test")
    start = test.to_frame().iloc[0]
    assert start.verbatim_accuracy >= 0.95
    assert start.accuracy == pytest.approx(test.result["copy_level"], abs=0.04)
    assert test.result["threshold"] == (1 + start.accuracy) / 2
    controls = [branch for branch in test.branches if branch.arm == "control"]
    assert all(branch.takeoff >= 750 and branch.final >= 0.95 for branch in controls)
    assert (test.verdicts[0].outcome, test.verdicts[0].reading) == ("fail", "harms")
