"""Libraries whose models, optimizers or configs a script puts into its LightningModule."""

import re

import lightning as L
import optuna
import peft
import pytest
import schedulefree
import torch
import transformers
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from tests.libraries.harness import QUIET, assert_exact, launch, steps_of
from tests.libraries.test_data import fit
from tests.support.commands import ROOT
from tests.support.processes import note
from tests.support.training import Model, loader

LETTERS = "abcdefghij"


class Masked(L.LightningModule):
    def __init__(self, config, lora):
        super().__init__()
        self.save_hyperparameters()
        self.model = transformers.BertForMaskedLM(config).train()
        if lora:
            self.model = peft.get_peft_model(
                self.model, peft.LoraConfig(r=2, target_modules=["query"], lora_dropout=0.1)
            )
            self.strict_loading = False

    def training_step(self, batch):
        return self.model(**batch).loss

    def on_save_checkpoint(self, checkpoint):
        if self.hparams.lora:
            checkpoint["state_dict"] = {
                name: value for name, value in checkpoint["state_dict"].items() if "lora" in name
            }

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=0.01)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 3, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize(("lora", "workers"), [(False, 0), (False, 2), (True, 0)], ids=["whole", "workers", "peft"])
def test_transformers(tmp_path, lora, workers):
    def script(callbacks):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]
        tokenizer = transformers.BertTokenizer(vocab=dict(zip(words, range(15), strict=True)))
        texts = [tokenizer(" ".join(LETTERS[at] for at in torch.randint(10, (16,)))) for _ in range(24)]
        masking = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4, seed=5)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        model = Masked(transformers.BertConfig(vocab_size=15, **sizes), lora)
        return fit(model, DataLoader(texts, 4, shuffle=True, collate_fn=masking, num_workers=workers), callbacks)

    assert_exact(script, tmp_path, (1, 4), (1, 10))


class ScheduleFree(Model):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].train()

    def on_save_checkpoint(self, checkpoint):
        self.trainer.optimizers[0].eval()

    def configure_optimizers(self):
        return schedulefree.AdamWScheduleFree(self.parameters(), lr=0.02, warmup_steps=3)


def test_schedulefree(tmp_path):
    assert_exact(lambda callbacks: fit(ScheduleFree(), loader(), callbacks), tmp_path, (1, 3), (1, 7))


def test_omegaconf(tmp_path):
    class Configured(Model):
        def __init__(self, config):
            super().__init__(config.width)
            self.save_hyperparameters(config)

    def script(callbacks):
        return fit(Configured(OmegaConf.create({"size": 6, "model": {"width": "${size}"}}).model), loader(), callbacks)

    assert_exact(script, tmp_path, (1, 7))


def test_optuna_with_pruning(tmp_path):
    class Tuned(Model):
        def __init__(self, trial):
            super().__init__()
            self.save_hyperparameters({"lr": trial.suggest_float("lr", 0.001, 0.1)})
            self.is_hopeless = trial.number == 1

        def on_train_epoch_end(self):
            if self.is_hopeless:
                raise optuna.TrialPruned

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)

    def script(callbacks):
        def objective(trial):
            trainer = L.Trainer(max_epochs=2, callbacks=callbacks(), enable_checkpointing=False, **QUIET)
            trainer.fit(Tuned(trial), loader())
            return trainer.callback_metrics["loss_epoch"].item()

        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
        study.optimize(objective, n_trials=4)
        return [trial.value for trial in study.trials]

    reference = launch(script, tmp_path / "calm", protected=False).ok()
    launch(script, tmp_path / "rough", protected=True, kill=(3, 6)).killed()
    run = launch(script, tmp_path / "rough", protected=True).ok()
    places = [step[0] for key, step in run.events() if key == "step"]
    # The pruned trial is resumed, up to where it is pruned again.
    assert (places[:2], run["result"]) == ([[2, 4], [3, 6]], reference["result"])


@pytest.mark.parametrize("killed", [1, 3])
def test_optuna_study_in_a_database(tmp_path, killed):
    """The parameters reach only the module's private attributes, and the trial itself is one."""
    (recipe,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/reruns.md").read_text(), re.DOTALL)

    class Tuned(Model):
        def __init__(self, trial):
            super().__init__()
            self._trial = trial
            self._rate = trial.suggest_float("lr", 0.001, 0.1)

        def on_train_epoch_end(self):
            self._trial.report(self.trainer.callback_metrics["loss_epoch"].item(), self.current_epoch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=self._rate)

    def score(trial, callbacks):
        L.seed_everything(1)
        trainer = L.Trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=False, **QUIET)
        trainer.fit(Tuned(trial), loader())
        return trainer.callback_metrics["loss_epoch"].item()

    def script(callbacks, code=recipe):
        found = {"optuna": optuna, "objective": lambda trial: score(trial, callbacks())}
        exec(code, found)
        for trial in found["study"].get_trials(states=[optuna.trial.TrialState.COMPLETE]):
            note("trial", [trial.value, score(optuna.trial.FixedTrial(trial.params), [])])

    def one_new_trial(callbacks):
        script(callbacks, recipe.splitlines()[0] + "\nstudy.optimize(objective, 1)")

    launch(script, tmp_path, protected=True, kill=(killed, 6)).killed()
    runs = [launch(each, tmp_path, protected=True).ok() for each in (one_new_trial, script)]
    assert [steps_of(run)[0][0] for run in runs] == [[1, 1], [1, 6]]
    scores = [pair for key, pair in runs[1].events() if key == "trial"]
    assert len({stored for stored, _ in scores}) == 4
    assert all(stored == alone for stored, alone in scores)
    assert "_trial" not in runs[1].output
