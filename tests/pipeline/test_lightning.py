"""The loader under Lightning's trainer, which is killed and resumed."""

import importlib
import json
import multiprocessing
import os
import signal

import pytest
import torch

from pipeline import Loader

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:.*LeafSpec")

EPOCH_COUNT = 3


def fit_with_lightning(pack, directory, batch_limit, checkpoint_options, kill_step):
    import lightning  # here, because it takes seconds and other tests' workers do not need it

    class BatchRecorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16 * 8 * 8, 8)

        def training_step(self, batch):
            if self.global_step == kill_step:
                os.kill(os.getpid(), signal.SIGKILL)
            (directory / f"{self.global_step:02}.json").write_text(json.dumps(batch.indices.tolist()))
            return torch.nn.functional.cross_entropy(self.layer(batch.panels.flatten(1) / 255), batch.targets)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCH_COUNT,
        limit_train_batches=batch_limit,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(directory, **checkpoint_options),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with Loader(pack, batch_size=8, image_size=8, labels=True) as loader:
        next(iter(loader))
        trainer.fit(BatchRecorder(), loader, ckpt_path=next(directory.glob("*.ckpt"), None))


@pytest.mark.parametrize(
    ("batch_limit", "checkpoint_options"),
    [(5, {}), (3, {}), (5, {"every_n_train_steps": 3}), (5, {"every_n_train_steps": 5})],
    ids=["end of epoch", "limited epochs", "mid-epoch", "last batch of epoch"],
)
def test_killed_run_resumes_with_the_batches_of_an_uninterrupted_one(
    raven_pack, tmp_path, batch_limit, checkpoint_options
):
    importlib.import_module("lightning")  # before the fork, so that it is imported once
    arguments = (raven_pack, tmp_path, batch_limit, checkpoint_options)
    process = multiprocessing.get_context("fork").Process(target=fit_with_lightning, args=(*arguments, 7))
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    first_record = (tmp_path / "00.json").stat().st_mtime_ns
    fit_with_lightning(*arguments, None)
    assert (tmp_path / "00.json").stat().st_mtime_ns == first_record

    with Loader(raven_pack, batch_size=8, image_size=8) as loader:
        expected = [batch.indices.tolist() for _ in range(EPOCH_COUNT) for batch in list(loader)[:batch_limit]]
    assert [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))] == expected
