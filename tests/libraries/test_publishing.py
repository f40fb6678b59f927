"""From a Hugging Face model to a published one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from lightning_preempt import PreemptCheckpoint, load_checkpoint
from tests.libraries.harness import QUIET
from tests.support.commands import ROOT
from tests.support.examples import launch_example
from tests.support.processes import Launch, note
from tests.support.training import digest

WORDS = ["<end>", *"abcdefghijk"]
CONFIG = transformers.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)


class Language(L.LightningModule):
    def __init__(self, is_compiled):
        super().__init__()
        self.extra, model = torch.nn.Linear(1, 1), transformers.GPT2LMHeadModel(CONFIG)
        self.model = torch.compile(model, backend="eager", disable=False) if is_compiled else model

    def training_step(self, batch):
        return getattr(self.model, "_orig_mod", self.model)(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def save_base(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(12), strict=True)), "<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    transformers.GPT2LMHeadModel(CONFIG).save_pretrained(folder)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_recipe_gives_a_complete_folder_with_tied_weights(tmp_path, is_compiled):
    def main():
        module, callbacks = Language(is_compiled), [PreemptCheckpoint(tmp_path, job_id="job")]
        trainer = L.Trainer(max_steps=3, callbacks=callbacks, enable_checkpointing=False, **QUIET)
        trainer.fit(module, torch.utils.data.DataLoader(torch.randint(12, (8, 5)), 2))
        note("weights", digest(module.model.state_dict()))

    trained = Launch(main).ok()["weights"]
    save_base(tmp_path / "base")
    recipe = re.search(r"## A Hugging Face folder\n.*?```sh\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)[1]
    recipe = recipe.replace("s3://my-bucket/runs/8841", "job").replace("distilbert/distilgpt2", "base")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", recipe], cwd=tmp_path, env={**os.environ, "PATH": path}, check=True)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "published")("a c")["input_ids"] == [1, 3]
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "published", output_loading_info=True)
    assert not any(report.values())
    assert digest(model.state_dict()) == trained
    assert model.lm_head.weight is model.transformer.wte.weight


def test_lora_recipe(tmp_path):
    save_base(tmp_path / "base")
    (tmp_path / "text").write_text("\n".join(" ".join(WORDS[1 + at % 5 : 12 - at % 3]) for at in range(16)))

    def launch(name, **options):
        return launch_example("lora.py", "base", "text", f"{name}-store", name, cwd=tmp_path, **options)

    launch("calm").ok()
    launch("rough", sigterm_at_batch=6).ends_with(143)
    output = launch("rough").ok().output
    assert "from step 6 is verified" in output
    calm, rough = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("calm", "rough"))
    assert digest(calm) == digest(rough)
    (job,) = (tmp_path / "rough-store").iterdir()
    assert len(load_checkpoint(job)["state_dict"]) == len(rough), "it stores more than the adapter"
