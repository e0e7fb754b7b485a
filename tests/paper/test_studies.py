"""The claims' rules, on takeoffs that are made up or are the post's, and the committed results."""

import dataclasses
import json
import shutil

import pytest
from endings import judge, side

import plateau_jax as pj
from plateau_jax.paper import figures, pieces, post
from plateau_jax.paper.evidence import Digest
from plateau_jax.paper.mqar_fixes import FIRST_TEST
from plateau_jax.store.run_folder import RunFolder
from scripts import write_reproduction

NEVER = [None] * 3


def decided(name, fields):
    study, _, claim = name.partition(".")
    (chosen,) = (each for each in post.STUDIES[study].claims if each.name == claim)
    return chosen.decide({job.name: Digest(fields) for job in chosen.rule.jobs}, "paper")["outcome"]


def outcome(name, arm, treated, control, **options):
    """How a claim about one arm comes out, through the real judge."""
    branches = [dataclasses.asdict(b) for b in side(arm, treated) + side("control", control)]
    verdicts = {arm: dataclasses.asdict(judge(treated, control, **options))}
    fields = json.loads(json.dumps({"branches": branches, "verdicts": verdicts, "copy_level": 0.1}))
    return decided(name, fields)


# For each claim: its arm, and takeoffs within the post's figures for that arm and its controls.
PUBLISHED = {
    "repeats.sooner": ("repeats", [750, 1000, 2500], [9000, 9250, 13_500]),
    "repeats.gain": ("repeats", [750, 1000, 2500], [9000, 9250, 13_500]),
    "optimizers.muon": ("Muon 3x", [3750, 5000, 4250], [11_000, 8500, 15_250]),
    "optimizers.muon_sooner": ("Muon 3x", [3750, 5000, 4250], [11_000, 8500, 15_250]),
    "curricula.ramp_sooner": ("ramp", [6500, 7000, 7250], [10_250, 10_500, 18_000]),
    "curricula.ramp": ("ramp", [6500, 7000, 7250], [10_250, 10_500, 18_000]),
    "easy_batches.few_short_rows": ("short rows 10%", [6000, 9250, 9500], [9000, 9250, 13_500]),
    "graded_repetition.reuse_harms": ("reused words", NEVER, [15_000, 14_000, 14_000]),
    "graded_repetition.denser": ("denser", [13_000, 13_000, 15_000], [15_000, 14_000, 14_000]),
    "noise.shrinking_delays": (
        "shrink and perturb",
        [18_250, 13_500, 22_250],
        [11_250, 11_750, 16_000],
    ),
}
SAY_IT_HELPS = ("repeats.sooner", "repeats.gain", "optimizers.muon", "curricula.ramp")
SAY_IT_HELPS += ("optimizers.muon_sooner", "curricula.ramp_sooner")
# The post's own branches overlap here, and leave room for a gain or for no harm.
UNDECIDED = ("easy_batches.few_short_rows", "noise.shrinking_delays")


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_posts_own_figures_never_disagree_and_the_opposite_effect_does(name):
    arm, treated, control = PUBLISHED[name]
    expected = "undecided" if name in UNDECIDED else "agrees"
    assert outcome(name, arm, treated, control) == expected
    opposite = [19_000] * 3 if name in SAY_IT_HELPS else [250] * 3
    assert outcome(name, arm, opposite, control) == "disagrees"


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_test_that_could_not_tell_decides_nothing(name):
    arm, treated, control = PUBLISHED[name]
    assert outcome(name, arm, NEVER, NEVER) == "undecided"
    assert outcome(name, arm, [1000, 5000, 9000], [2000, 6000, 8000]) == "undecided"
    assert outcome(name, arm, treated, control, undelivered="no dose") == "undecided"
    assert outcome(name, arm, treated, ["diverged", *control[1:]]) == "undecided"


def test_a_run_that_is_joined_at_several_moments_counts_once_at_its_latest(tmp_path):
    def save(name, losses, **fields):
        records = [{"update": update, "loss": loss} for update, loss in enumerate(losses)]
        pieces.store(RunFolder(tmp_path / name), FIRST_TEST, fields, records)

    def join(name):
        pieces.take_in(RunFolder(tmp_path / "all"), RunFolder(tmp_path / name), [FIRST_TEST])
        kept = [json.loads(path.read_text()) for path in tmp_path.glob("all/evidence/*")]
        return sorted((piece["reached"], "is_cut_short" in piece) for piece in kept)

    save("there", [5, 4], is_cut_short=True)
    shutil.copytree(tmp_path / "there", tmp_path / "stale")
    assert join("there") == [(1, True)]
    save("there", [5, 4, 3], is_cut_short=True)
    save("there", [5, 4, 3, 2], is_cut_short=True)
    assert join("there") == [(3, True)]
    save("there", [5, 4, 3, 2])
    assert join("there") == join("stale") == [(3, False)]
    save("elsewhere", [5, 4.1], is_cut_short=True)  # another run, which rounded otherwise
    assert join("elsewhere") == [(1, True), (3, False)]


def test_sooner_with_no_retention_check_is_no_pass_and_a_lost_skill_disagrees():
    arm, treated, control = PUBLISHED["optimizers.muon"]
    assert outcome("optimizers.muon", arm, treated, control, floor=None) == "undecided"
    assert outcome("optimizers.muon", arm, [(t, 0.3) for t in treated], control) == "disagrees"
    assert outcome("repeats.sooner", "repeats", treated, control, floor=None) == "agrees"


@pytest.mark.parametrize(
    ("name", "control", "nudged", "expected"),
    [
        ("spread", [1200, 1300, 1400], [], "disagrees"),
        ("spread", [1200, 1300, None], [], "undecided"),
        ("spread", [1000, 1300, None], [], "agrees"),
        ("reruns", [1400, 1000], [1500, 1000], "disagrees"),
        ("reruns", [1400, 1000], [None, 1000], "undecided"),
        ("reruns", [1400, 1000], [1400, None], "agrees"),
    ],
)
def test_a_wait_that_was_cut_off_counts_only_as_a_bound(name, control, nudged, expected):
    branches = [
        {"arm": arm, "takeoff": takeoff, "waited": 1500, "status": ""}
        for arm, takeoffs in (("control", control), ("nudge", nudged))
        for takeoff in takeoffs
    ]
    assert decided(f"lottery.{name}", {"branches": branches, "scale": {}}) == expected


def test_a_seed_that_was_cut_short_early_is_no_sign_that_waits_differ():
    seeds = [
        {"arm": "control", "takeoff": t, "waited": 750, "status": ""} for t in (2000, 2100, None)
    ]
    assert decided("lottery.spread", {"branches": seeds, "scale": {}}) == "undecided"


@pytest.mark.parametrize(
    ("takeoffs", "waited", "expected"),
    [
        ([12_000, 20_000, None], 30_000, "agrees"),
        ([12_000, 20_000, None], 2000, "agrees"),
        ([9000, 20_000, None], 2000, "undecided"),
        ([13_000, 14_000, None, None], 15_000, "undecided"),
        ([13_000, None, None], 30_000, "disagrees"),
        ([5000, 6000, None], 2000, "disagrees"),
    ],
)
def test_the_median_takeoff_decides_only_if_longer_runs_could_not_change_it(
    takeoffs, waited, expected
):
    branches = [{"arm": "control", "takeoff": t, "waited": waited, "status": ""} for t in takeoffs]
    assert decided("lottery.takeoff", {"branches": branches}) == expected


@pytest.mark.parametrize("plateau_start", [None, 0])  # it had not settled, or had only just
def test_a_seed_that_was_cut_short_refutes_nothing_on_its_own(plateau_start):
    fields = pj.load(write_reproduction.RESULTS / "small")._digests["mqar_seeds"].fields
    early = fields["branches"][0] | {"plateau_start": plateau_start, "takeoff": None, "waited": 1}
    cut_short = early | {"is_shortened": True}

    def beside(*seeds):
        return decided("lottery.copy_level", fields | {"branches": [*fields["branches"], *seeds]})

    assert (beside(), beside(early), beside(cut_short)) == ("agrees", "disagrees", "undecided")
    assert beside(early, cut_short) == "disagrees"


def test_nor_do_its_reads():
    fields = pj.load(write_reproduction.RESULTS / "small")._digests["mqar_reads"].fields
    seeds = [seed | {"takeoff": None, "is_shortened": True} for seed in fields["branches"]]
    assert decided("reads.lead_is_large", fields) == "disagrees"
    assert decided("reads.lead_is_large", fields | {"branches": seeds}) == "undecided"


def test_an_arm_is_not_shown_to_stay_stuck_beside_controls_that_stay_stuck_too():
    fields = pj.load(write_reproduction.RESULTS / "small")._digests["graded_fast_muon"].fields
    assert decided("graded_rescue.fast_muon", fields) == "undecided"
    branches = [b | {"takeoff": 500} if b["arm"] == "control" else b for b in fields["branches"]]
    assert decided("graded_rescue.fast_muon", fields | {"branches": branches}) == "agrees"


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ([0, 0.97], "agrees"),
        ([0, 0.5, 0.96], "agrees"),
        ([0, 0.5], "undecided"),
        ([0, 0.5, 0.95, 0.99], "disagrees"),
    ],
)
def test_verbatim_counts_as_early_only_by_the_posts_update(accuracies, expected):
    updates = [4000 * index for index in range(len(accuracies))]
    curve = {"update": updates, "verbatim_accuracy": accuracies}
    seed = {"arm": "control", "curve": curve, "waited": updates[-1], "status": "censored"}
    fields = {"branches": [seed], "scale": {"verbatim": 20_000}}
    assert decided("adoption.verbatim_early", fields) == expected


@pytest.mark.parametrize(
    ("verbatim", "restatement", "expected"),
    [(0.85, 0.09, "agrees"), (0.85, 0.39, "disagrees"), (0.7, 0.09, "undecided")],
)
def test_the_dip_is_read_once_verbatim_has_passed_its_mark(verbatim, restatement, expected):
    curve = {"update": [0, 4000], "verbatim_accuracy": [0, verbatim], "accuracy": [0, restatement]}
    fields = {"branches": [{"arm": "control", "curve": curve}], "scale": {"verbatim": 20_000}}
    assert decided("adoption.dip", fields) == expected


@pytest.mark.parametrize(
    ("losses", "size", "expected"),
    [([5.546, 5.544, 4.899], 0.0194, "agrees"), ([4.95, 4.92, 4.88], 0.0205, "disagrees")],
)
def test_the_early_loss_and_the_hidden_size_tell_the_two_recipes_apart(losses, size, expected):
    curve = {"update": [300, 450, 850], "loss": losses}
    fields = {"branches": [{"arm": "control", "curve": curve, "waited": 850, "hidden_rms": size}]}
    assert decided("lottery.early_loss", fields) == expected
    assert decided("lottery.hidden_size", fields) == expected


@pytest.mark.parametrize("name", ["adoption.adamw_stalls", "halves.copy_breaks"])
def test_what_a_shortened_run_did_not_do_decides_nothing(name):
    job = {"adoption": "adoption", "halves": "half_rates"}[name.partition(".")[0]]
    fields = pj.load(write_reproduction.RESULTS / "small")._digests[job].fields
    assert decided(name, fields) != "undecided"
    assert decided(name, fields | {"is_shortened": True}) == "undecided"


def test_a_report_draws_only_the_figures_of_studies_that_ran():
    drawn = pj.load(write_reproduction.RESULTS / "paper")._figures()
    assert "two_factors" not in drawn
    ours, post_goal, _ = drawn["verbatim"].axes[0].lines
    assert ours.get_ydata()[0] < 0.01  # an untrained model, among 256 names
    assert post_goal.get_xydata().tolist() == [[8000, 0.96]]


def test_a_figure_with_no_seed_to_show_is_left_out():
    fields = pj.load(write_reproduction.RESULTS / "small")._digests["mqar_reads"].fields
    stuck = [seed for seed in fields["branches"] if not seed["takeoff"]]
    shown = figures.available({"mqar_reads": Digest(fields | {"branches": stuck})})
    assert "forced_read" in shown and "inside" not in shown


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_claims_that_an_older_release_stored_show_the_same(preset, tmp_path):
    derived = shutil.ignore_patterns("claims.json", "result.json")  # which a join leaves there
    folder = shutil.copytree(write_reproduction.RESULTS / preset, tmp_path / preset, ignore=derived)
    (folder / "evidence/mqar_seeds.json").unlink()
    expected = str(pj.load(folder))
    claims = post.decide(pj.load(folder)._digests, preset)
    for claim in claims:
        del claim["skipped"]
    RunFolder(folder).write_json("claims.json", {"claims": claims})
    assert str(pj.load(folder)) == expected


def test_the_page_and_the_readme_say_what_the_committed_evidence_does():
    assert write_reproduction.PAGE.read_text() == write_reproduction.page()
    assert write_reproduction.README.read_text() == write_reproduction.readme()
    assert "\n| `small` | " in write_reproduction.readme()
