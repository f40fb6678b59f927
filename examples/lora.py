"""python lora.py distilbert/distilgpt2 text.txt s3://my-bucket/runs adapter/

Fine-tunes a language model with LoRA on the lines of a file, and writes the adapter.
"""

import sys
from pathlib import Path

import lightning as L
import peft
import torch
import transformers

from lightning_preempt import PreemptCheckpoint


def drop_frozen(module, state_dict, prefix, metadata):
    """The script loads the base by itself, so checkpoints need only the adapter."""
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            state_dict.pop(prefix + name, None)


class FineTune(L.LightningModule):
    def __init__(self, base: str) -> None:
        super().__init__()
        model = transformers.AutoModelForCausalLM.from_pretrained(base).train()
        self.model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05))
        self.register_state_dict_post_hook(drop_frozen)
        self.strict_loading = False

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=1e-3)


def main(base: str, text: str, dirpath: str, out: str) -> None:
    L.seed_everything(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = [tokenizer(line, truncation=True, max_length=256) for line in Path(text).read_text().splitlines() if line]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    data, module = torch.utils.data.DataLoader(lines, 4, shuffle=True, collate_fn=collate), FineTune(base)
    L.Trainer(max_epochs=3, callbacks=[PreemptCheckpoint(dirpath)], enable_checkpointing=False).fit(module, data)
    module.model.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
