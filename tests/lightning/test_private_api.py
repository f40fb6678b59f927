"""The list of Lightning's private names is complete, and `setup` checks it."""

import ast
import re

import lightning as L
import pytest

from lightning_preempt import ConfigurationError
from lightning_preempt._lightning import private_api
from tests.support.commands import ROOT
from tests.support.training import Script

PACKAGE = ROOT / "lightning_preempt"
LISTED = set(re.findall(r"\b_\w+", str(private_api.PRIVATE_NAMES)))
TORCH_OR_OURS = {
    "_prctl_pr_set_pdeathsig",
    *("_find_last", "_holds", "_link"),
    "_before_setup",
    "_config",
    "_create_experiment",
    "_buffers",
    "_parameters",
    "_extra_state",
    "_dataloader",
    "_load_from_state_dict",
    *("_cache", "_enable_compute_groups", "_enable_grad", "_is_synced", "_should_unsync", "_to_sync"),
    "_version",
    "_groups",
    "_groups_checked",
    "_state_is_copy",
    "_dl",
    "_last_",
    "_should_reload_",
    "_dl_reload_epoch",
}


ADAPTERS_OF_OTHERS = ("fsdp.py", "deepspeed.py")  # Their private names are torch's and DeepSpeed's.


def private_names(path):
    """Attributes of anything but `self`, and text that could name one."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            name = node.attr
        else:
            name = node.value if isinstance(node, ast.Constant) else None
        if re.fullmatch(r"_[A-Za-z]\w*", str(name)):
            yield name


def test_every_private_name_is_listed_and_used_in_one_place():
    paths = [path for path in (PACKAGE / "_lightning").rglob("*.py") if path.name not in ADAPTERS_OF_OTHERS]
    inside = {name for path in paths for name in private_names(path)}
    assert inside - LISTED - TORCH_OR_OURS == set()
    for path in PACKAGE.rglob("*.py"):
        if "_lightning" not in path.relative_to(PACKAGE).parts:
            assert LISTED & set(private_names(path)) <= {"_iterator"}, path  # A DataLoader has one too.


@pytest.mark.core
@pytest.mark.parametrize("owner", private_api.PRIVATE_NAMES)
def test_missing_name_is_found_on_each_owner(owner, monkeypatch):
    trainer = L.Trainer(logger=False, accelerator="cpu")
    private_api.check_lightning(trainer)
    monkeypatch.setitem(private_api.PRIVATE_NAMES, owner, "_optional? _gone")
    with pytest.raises(ConfigurationError, match=f"has no {owner}._gone"):
        private_api.check_lightning(trainer)


def test_lightning_without_what_we_need_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(private_api.PRIVATE_NAMES, "Trainer.fit_loop", "gone")
    Script().launch(tmp_path).refused("has no Trainer.fit_loop.gone", "Upgrade lightning-preempt")
