"""The callback, in a real `Trainer` that resumes from a checkpoint."""

import pytest

import plateau_jax as pj

pytestmark = pytest.mark.guarantee
transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
huggingface = pytest.importorskip("plateau_jax.huggingface")

RATE, STEPS, STUCK = 0.01, 40, 10
LIMITS = {"every": 3, "cap": 6, "retention": 3, "orders": 2, "copy_level": 0.1}


def make_trainer(folder, **changes):
    transformers.set_seed(0)
    tokens = torch.randint(16, (56, 4))  # so that a branch crosses the end of an epoch
    rows = torch.utils.data.StackDataset(input_ids=tokens, labels=tokens)
    config = transformers.GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    settings = {"max_steps": STEPS, "learning_rate": RATE, "per_device_train_batch_size": 4}
    settings |= {"gradient_accumulation_steps": 2, "save_steps": STUCK, "use_cpu": True}
    return transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(folder, **settings | changes),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda _: {"accuracy": 0.1, "by_class": [0.1, 0.1]},
    )


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    make_trainer(folder).train()
    return folder


def resume(branch, trainer, baseline, rate_factors=None):
    trainer.add_callback(huggingface.BranchCallback(branch, trainer, rate_factors))
    trainer.train(resume_from_checkpoint=str(baseline / f"checkpoint-{STUCK}"))


def test_each_step_gets_its_rate_and_rows_and_the_baseline_is_left_alone(baseline, tmp_path):
    def files():
        return {path: path.read_bytes() for path in baseline.rglob("*") if path.is_file()}

    def run(branch):
        def note_rate(optimizer, *_):
            own_rates.append(optimizer.param_groups[0]["lr"])

        def note_rows(model, _, inputs):
            if model.training:
                own_rows.append(inputs["input_ids"].tolist())

        own_rates, own_rows = [], []
        keeps_one = {"save_steps": 2, "save_total_limit": 1, "load_best_model_at_end": True}
        trainer = make_trainer(baseline, eval_strategy="steps", eval_steps=2, **keeps_one)
        trainer.add_callback(transformers.EarlyStoppingCallback(early_stopping_threshold=9.0))
        trainer.model.register_forward_pre_hook(note_rows, with_kwargs=True)
        trainer.create_optimizer().register_step_pre_hook(note_rate)
        resume(branch, trainer, baseline, {"high": 3})
        rates[branch.arm, branch.order], rows[branch.arm, branch.order] = own_rates, own_rows

    before, rates, rows = files(), {}, {}
    test = pj.branch_loop(run, ["high"], out=tmp_path, **LIMITS)
    schedule = [RATE * (1 - step / STEPS) for step in range(STUCK, STUCK + 9)]
    assert rates["control", 1] == pytest.approx(schedule)
    assert rates["high", 2] == pytest.approx([3 * rate for rate in schedule[:6]] + schedule[6:])
    assert rows["high", 1] == rows["control", 1] != rows["control", 2] == rows["high", 2]
    assert test.to_frame()["update"].tolist() == [0, 3, 6, 9] * 4
    assert files() == before
    used = test.to_frame().query("arm == 'high' and order == 1").learning_rate.tolist()[1:]
    assert used == pytest.approx([3 * schedule[2], 3 * schedule[5], schedule[8]])


def test_a_rate_that_resuming_overrides_is_caught(baseline, tmp_path):
    def run(branch):
        trainer = make_trainer(baseline, learning_rate=RATE * (3 if branch.is_on("high") else 1))
        resume(branch, trainer, baseline)

    with pytest.raises(pj.UsageError, match="equals its control"):
        pj.branch_loop(run, ["high"], out=tmp_path / "first", **LIMITS)


def test_a_start_with_no_optimizer_state_must_be_accepted_and_a_trainer_serves_once(tmp_path):
    def run(branch):
        trainer.add_callback(huggingface.BranchCallback(branch, trainer, {"high": 3}, **accepted))
        trainer.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{STUCK}"))

    make_trainer(tmp_path, save_only_model=True, save_steps=STUCK).train()
    for accepted, message in [
        ({}, "no optimizer state"),
        ({"fresh_optimizer": True}, "Build a new"),
    ]:
        trainer = make_trainer(tmp_path)
        with pytest.raises(pj.UsageError, match=message):
            pj.branch_loop(run, ["high"], out=tmp_path / str(len(accepted)), **LIMITS)


def test_orders_differ_under_group_by_length(baseline, tmp_path):
    def run(branch):
        resume(
            branch,
            make_trainer(baseline, train_sampling_strategy="group_by_length"),
            baseline,
            {"high": 3},
        )

    last = pj.branch_loop(run, ["high"], out=tmp_path, **LIMITS).to_frame().query("update == 9")
    assert last.loss.nunique() == 4


def test_a_schedule_that_ends_too_soon_is_refused(baseline, tmp_path):
    def run(branch):
        resume(branch, make_trainer(baseline, max_steps=20), baseline, {"high": 3})

    with pytest.raises(pj.UsageError, match="stops at step 20, and a branch may need 25"):
        pj.branch_loop(run, ["high"], out=tmp_path, **LIMITS)
