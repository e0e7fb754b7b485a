"""Logs that the real Hugging Face `Trainer` and Lightning write. They are skipped if absent."""

import pytest

import plateau_jax as pj

pytestmark = pytest.mark.guarantee


def accuracy_at(step):
    return (0.1 if step < 80 else 0.98) + step % 7 / 1000


def takeoffs(folder):
    diagnosis = pj.diagnose(folder, out=folder.parent / "diagnosis")
    return [(each["state"], each["takeoff"]) for each in diagnosis.diagnoses]


def test_a_trainer_that_was_resumed_is_one_run(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean(), "logits": x}

    rows = [{"x": torch.tensor([n / 8]), "labels": torch.tensor([n / 4])} for n in range(8)]

    def train(steps, checkpoint):
        arguments = transformers.TrainingArguments(
            tmp_path / "run",
            max_steps=steps,
            eval_strategy="steps",
            eval_steps=10,
            logging_steps=5,
            save_steps=40,
            report_to="tensorboard",
            use_cpu=True,
        )
        trainer = transformers.Trainer(
            Line(1, 1),
            arguments,
            train_dataset=rows,
            eval_dataset=rows,
            compute_metrics=lambda _: {"accuracy": accuracy_at(trainer.state.global_step)},
        )
        trainer.train(resume_from_checkpoint=checkpoint)

    torch.manual_seed(0)
    train(60, None)
    # Its loss never fell, so the log cannot tell a plateau from a dead run.
    assert takeoffs(tmp_path / "run") == [("other", None)]
    train(130, str(tmp_path / "run/checkpoint-40"))
    assert takeoffs(tmp_path / "run") == [("took_off", 80)]


def test_lightning_with_two_loggers_a_restart_and_a_last_test_is_one_run(tmp_path):
    torch, lightning = pytest.importorskip("torch"), pytest.importorskip("lightning.pytorch")

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(1, 1)

        def training_step(self, x):
            loss = (self.line(x) - 2 * x).square().mean()
            self.log("train_loss", loss, on_epoch=True)
            return loss

        def validation_step(self, _):
            self.log("val_acc", accuracy_at(self.global_step))

        def test_step(self, _):
            self.log("test_acc", 0.97)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    rows = torch.utils.data.DataLoader(torch.rand(10, 1) / 10)
    for epochs, checkpoint in ((6, None), (13, tmp_path / "last.ckpt")):
        loggers = [
            lightning.loggers.CSVLogger(tmp_path / "run", "csv"),
            lightning.loggers.TensorBoardLogger(tmp_path / "run", "tb"),
        ]
        trainer = lightning.Trainer(max_epochs=epochs, logger=loggers, log_every_n_steps=5)
        trainer.fit(Line(), rows, rows, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    trainer.test(Line(), rows)
    assert takeoffs(tmp_path / "run") == [("took_off", 79)]
