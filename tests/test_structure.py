import ast
import inspect
import subprocess
import sys
from pathlib import Path

import lightning_preempt

PACKAGE = Path(lightning_preempt.__file__).parent
# Imports point down this list only.
LAYERS = [
    {"_cli"},
    {"__init__"},
    {"callback", "_functions"},
    {"_fit"},
    {"_artifacts"},
    {"_lightning"},
    {"_state"},
    {"_manager"},
    {"checkpoint_io"},
    {"_io"},
    {"_settings"},
    {"_checks"},
    {"_platforms", "_store"},
    {"_durations"},
    {"_bases", "_collector", "_errors", "_log", "_patches"},
]
# A plugin is given no hook, so it has to ask for this one patch by itself.
UPWARD = ("checkpoint_io", "lightning_preempt._lightning.last_checkpoint.patch_last_lookup")


def imports():
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((place, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((place, alias.name) for alias in node.names)


def test_imports_point_down():
    depth = {place: number for number, layer in enumerate(LAYERS) for place in layer}
    for place, module in imports():
        root, target, *_ = [*module.split("."), "__init__"]
        if root == "lightning_preempt" and target != place and (place, module) != UPWARD:
            assert depth.get(target, depth["__init__"]) > depth[place], f"{place} imports {module}"


def test_lower_layers_know_no_more_than_they_need():
    for place, module in imports():
        root = module.partition(".")[0]
        assert place != "_platforms" or root in (*sys.stdlib_module_names, "lightning_preempt"), module
        assert place not in ("_store", "_checks") or root != "torch"
        assert place not in ("_store", "_io", "_manager", "_state") or root not in ("lightning", "pytorch_lightning")
        assert place in ("callback", "_fit", "_artifacts", "_lightning") or not module.endswith(".Trainer")


def test_looking_at_a_store_does_not_import_torch(tmp_path):
    code = "import sys, lightning_preempt as p, lightning_preempt._cli.main; p.list_checkpoints('.'); p.job_id()"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"], check=True, cwd=tmp_path)


def test_deepspeed_is_never_imported():
    assert [module for _, module in imports() if module.partition(".")[0] == "deepspeed"] == []


def test_every_public_name_exists():
    assert all(hasattr(lightning_preempt, name) for name in lightning_preempt.__all__)


def test_every_public_name_has_a_docstring_that_gives_its_arguments():
    public = [getattr(lightning_preempt, name) for name in lightning_preempt.__all__]
    plugin = lightning_preempt.ShardedCheckpointIO
    for thing in [*public, *(value for name, value in vars(plugin).items() if not name.startswith("_"))]:
        assert thing.__doc__, thing
        if not (inspect.isclass(thing) and issubclass(thing, Exception)):
            for argument in inspect.signature(thing).parameters.keys() - {"self"}:
                assert f"{argument}: " in thing.__doc__ or f"`{argument}`" in thing.__doc__, (thing, argument)


def test_every_class_says_what_its_job_is():
    for path in PACKAGE.rglob("*.py"):
        classes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)]
        assert [node.name for node in classes if not ast.get_docstring(node)] == [], path
