import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_preempt

PACKAGE = Path(lightning_preempt.__file__).parent
# Imports point down this list only.
LAYERS = [
    {"_cli"},
    {"__init__", "_entry_point"},
    {"_unattended"},
    {"callback", "loop", "_functions"},
    {"checkpoint_io"},
    {"_lightning", "_loop"},
    {"_session"},
    {"_state", "_artifacts"},
    {"_manager"},
    {"_io"},
    {"_ranks", "_values"},
    {"_arguments"},
    {"_settings", "_variables"},
    {"_visits"},
    {"_checks"},
    {"_platforms", "_store"},
    {"_waits"},
    {"_durations"},
    {"_activity", "_bases", "_collector", "_errors", "_log", "_patches", "_processes", "_secrets"},
]
# What importing all modules of a layer must not bring in, in the order in which one process can try them.
WITHOUT = {
    "torch": ["_platforms", "_store", "_checks", "_settings"],
    "lightning": ["_values", "_ranks", "_io", "_manager", "_artifacts", "_state", "_session", "_loop", "loop"],
}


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
        if root == "lightning_preempt" and target != place:
            assert depth.get(target, depth["__init__"]) > depth[place], f"{place} imports {module}"


def test_platforms_need_only_the_standard_library_and_psutil():
    roots = {module.partition(".")[0] for place, module in imports() if place == "_platforms"}
    assert roots <= {*sys.stdlib_module_names, "lightning_preempt", "psutil"}


@pytest.mark.parametrize("library", WITHOUT)
def test_lower_layers_do_not_import(library):
    files = [
        path for layer in WITHOUT[library] for path in (*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py"))
    ]
    modules = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in files]
    assert {module.split(".")[1] for module in modules} == set(WITHOUT[library])
    code = f"""
import importlib, sys
for module in {modules}:
    importlib.import_module(module)
    assert not {{"{library}", "pytorch_lightning", "lightning_fabric"}} & set(sys.modules), module
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_there_is_one_forced_exit():
    exits = [path.name for path in PACKAGE.rglob("*.py") if "os._exit" in path.read_text() and "_cli" not in path.parts]
    # The first gives a status to a process that is exiting anyway. The second ends a rehearsal whose command has gone.
    assert sorted(exits) == ["checkpoint_io.py", "plan.py", "supervisor.py"]


def test_looking_at_a_store_does_not_import_torch(tmp_path):
    code = "import sys, lightning_preempt as p, lightning_preempt._cli.main; p.list_checkpoints('.'); p.job_id()"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"], check=True, cwd=tmp_path)


def test_import_needs_nothing_that_only_unix_has():
    code = "import os, lightning; del os.register_at_fork, os.fork, os.pread; from lightning_preempt import *"
    subprocess.run([sys.executable, "-c", code], check=True)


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
