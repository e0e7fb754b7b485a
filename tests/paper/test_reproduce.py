"""A campaign, on an experiment small enough to be stuck in seconds."""

import json
import shutil

import pytest
from helpers import STUCK, TINY, TINY_TASKS, contents, launch, stop_at

import plateau_jax as pj
from plateau_jax.engine.stopping import Stopper
from plateau_jax.paper.campaign import Campaign, sized
from plateau_jax.paper.evidence import Reads
from plateau_jax.paper.graded_fixes import MUON_ALONE
from plateau_jax.paper.post import JOBS, STUDIES
from plateau_jax.report.calls import setting_flags
from plateau_jax.store.run_folder import RunFolder

SETTINGS = TINY | TINY_TASKS["mqar"] | STUCK | {"baseline.updates": 500}


def reproduce(studies, out):
    return pj.reproduce(studies, settings=SETTINGS, out=out)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """One claim, stopped once inside a job and once between two."""
    out = tmp_path_factory.mktemp("campaign")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(pj.Stopped, match="at update 470"):
        stop_at(patch, 470)
        reproduce("repeats.sooner", out)
    assert pj.load(out)._digests["mqar_seeds"].list_takeoffs() == ">450; >450"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(pj.Stopped, match="before the job"):
        stop_at(patch, 500)
        reproduce("repeats.sooner", out)
    return reproduce("repeats.sooner", out)


def test_every_claim_is_listed_and_a_test_that_could_not_tell_decides_none(first):
    claims = json.loads((first.path / "claims.json").read_text())["claims"]
    assert {claim["study"] for claim in claims} == set(STUDIES) and len(STUDIES) == 14
    assert all(claim.keys() >= {"claim", "published", "ours", "outcome"} for claim in claims)
    frame = first.to_frame().set_index(["study", "claim"])
    assert frame.outcome["repeats", "sooner"] == "undecided"
    assert frame.reason["repeats", "sooner"].startswith("cannot tell")
    assert frame.reason["noise", "no_help"] == "the job noise has not been run"
    assert frame.outcome["lottery", "copy_level"] == "agrees"  # the shared baseline settles it
    page = (first.path / "report.html").read_text()
    assert "Repeated keys (repeats)" in page and "(noise)" not in page
    assert frame.reason["lottery", "spread"] == "it needs 3 seeds"
    assert all(digest["is_shortened"] for digest in first._digests.values())
    drawn = {path.name for path in first.path.glob("figures/*")}
    assert {"lottery.png", "branches.pdf"} <= drawn and "screen.png" not in drawn


def test_a_finished_campaign_is_printed_again_and_a_changed_one_is_refused(first, capsys):
    before = contents(first.path)
    assert reproduce("repeats.gain", first.path).claims == first.claims
    with pytest.raises(pj.UsageError, match=r"test\.cap is 120 there and 7 here"):
        pj.reproduce("repeats.gain", settings=SETTINGS | {"test.cap": 7}, out=first.path)
    assert contents(first.path) == before and "compiling" not in capsys.readouterr().err


def test_campaigns_join_and_extend_and_no_run_is_lost(first, tmp_path, monkeypatch):
    def reproduce_seeds(seeds, out):
        settings = SETTINGS | {"baseline.seeds": seeds}
        return pj.reproduce("lottery.spread", settings=settings, out=out)

    def takeoffs(folder):
        return pj.load(folder)._digests["mqar_seeds"].list_takeoffs()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(pj.Stopped):
        stop_at(patch, 270)
        reproduce_seeds([3, 4], tmp_path / "lost")
    out = shutil.copytree(first.path, tmp_path / "all")
    flags = [f"--join={tmp_path / 'lost'}", f"--out={out}", *setting_flags(SETTINGS)]
    launch(monkeypatch, "reproduce", flags)
    pj.reproduce(settings=SETTINGS, join=[tmp_path / "lost"], out=out)  # which adds nothing
    assert takeoffs(out) == ">500; >500; >250; >250"
    assert len(list(out.glob("evidence/mqar_seeds.*"))) == 2

    # Started again, its early saves do not displace the longer run, and its later ones do.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(pj.Stopped):
        stop_at(patch, 120)
        reproduce_seeds([1, 2, 3, 4], out)
    assert (
        takeoffs(out) == ">500; >500; >250; >250"
        and "ran seed 3, 4 again" in pj.load(out)._repr_html_()
    )
    extended = reproduce_seeds([1, 2, 3, 4], out)
    assert takeoffs(out) == ">500; >500; >500; >500" and "ran seed" not in str(extended)
    assert len(extended.config["command"].splitlines()) == 3
    assert "test.cap=120" in extended.config["title"] and "(3, 4)" not in extended.config["title"]

    with pytest.raises(pj.UsageError, match="cannot be joined, since preset is 'small' there"):
        pj.reproduce(preset="paper", join=[out], out=tmp_path / "paper")


@pytest.mark.slow
def test_it_goes_on_elsewhere_without_its_work_and_shares_its_baseline(first, tmp_path, capsys):
    out = shutil.copytree(first.path, tmp_path / "carried", ignore=shutil.ignore_patterns("work"))
    frame = reproduce("halves.swaps", out).to_frame().set_index(["study", "claim"])
    assert "Training:" not in capsys.readouterr().err
    assert frame.reason["halves", "swaps"].startswith("void")
    starts = [
        pj.load(path).result["branch_point"]
        for path in (first.path / "work/repeats", out / "work/swaps")
    ]
    assert starts[0]["checksum"] == starts[1]["checksum"]
    assert "--study=repeats.sooner,halves.swaps" in pj.load(out).config["command"]


def test_a_damaged_start_is_taken_from_its_baseline_again(first, tmp_path, capsys):
    out = shutil.copytree(first.path, tmp_path / "copy")
    shutil.rmtree(out / "starts/mqar/checkpoints")
    (out / "evidence/repeats.json").unlink()
    assert reproduce("repeats.sooner", out).claims == first.claims
    said = capsys.readouterr().err
    assert "the start will be made again" in said and "compiling" not in said


def test_a_dry_run_counts_only_what_is_left(first, monkeypatch, capsys):
    flags = ["--study=repeats.sooner,noise", "--dry_run", f"--out={first.path}"]
    launch(monkeypatch, "reproduce", [*flags, *setting_flags(SETTINGS)])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[1][:4] == ["repeats.sooner", "0", "0", "0"]
    assert rows[2][:4] == ["noise", "1", "24", f"{24 * 180:,}"]


def test_at_paper_size_the_jobs_have_the_posts_settings(tmp_path):
    campaign = Campaign(sized("paper", {}, 2), None, RunFolder(tmp_path))
    jobs = {job.name: job for job in JOBS if not isinstance(job, Reads)}
    arms = {name: job.arms_at(campaign.scale(job)) for name, job in jobs.items()}
    of = {name: campaign.experiment(job) for name, job in jobs.items()}
    rates = ["muon:lr=0.0001", "muon:lr=0.0003", "muon:lr=0.001", "fresh_adamw:lr=0.0003"]
    assert arms["optimizers"] == rates and arms["curricula"][1] == "length_ramp:every=1500"
    assert (arms["muon_timing"], arms["ramp_timing"]) == (["muon:lr=0.0003"], ["length_ramp"])
    assert arms["graded_fast_muon"] == ["muon:lr=0.001", "muon:lr=0.003"]
    assert (of["graded_rescue"].test.cap, of["wide_repeats"].model.width) == (12_000, 256)
    near = of["few_properties_half_rank"]
    assert (near.task.properties, near.task.words_per_property, near.model.qk_rank) == (4, 1728, 16)
    assert (near.task.verbatim_until, near.baseline.updates) == (10_000, 24_000)
    assert of["mqar_seeds"].baseline.seeds == (1, 2, 3, 4, 5, 6, 7, 8)


@pytest.mark.slow
def test_the_job_with_muon_alone_trains_as_the_arm_does(tmp_path):
    settings = TINY | TINY_TASKS["graded"] | {"baseline.updates": 20, "baseline.seeds": [1]}
    campaign = Campaign(sized("small", settings, None), None, RunFolder(tmp_path))
    campaign.run(MUON_ALONE, Stopper(None))
    alone = pj.load(tmp_path / "work/graded_muon").to_frame().loss.tolist()
    both = pj.train(campaign.bases["graded"], arms="muon", out=tmp_path / "both").to_frame()
    assert alone == pytest.approx(both[both.arm == "muon"].loss.tolist(), rel=1e-5)
    assert alone != pytest.approx(both[both.arm == "control"].loss.tolist(), rel=1e-4)
