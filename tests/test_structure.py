import ast
import subprocess
import sys
from pathlib import Path

import lightning_preempt

PACKAGE = Path(lightning_preempt.__file__).parent
# Imports point down this list only.
LAYERS = [
    {"_cli"},
    {"__init__"},
    {"callback", "checkpoint_io", "_functions"},
    {"_fit", "_bases"},
    {"_resume"},
    {"_transfer"},
    {"_tensors"},
    {"_platforms", "_store"},
    {"_durations"},
    {"_errors", "_log"},
]


def imports():
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield place, node.module
            elif isinstance(node, ast.Import):
                yield from ((place, alias.name) for alias in node.names)


def test_imports_point_down():
    depth = {place: number for number, layer in enumerate(LAYERS) for place in layer}
    for place, module in imports():
        root, target, *_ = [*module.split("."), "__init__"]
        if root == "lightning_preempt" and target != place:
            assert depth[target] > depth[place], f"{place} imports {module}"


def test_lower_layers_know_no_more_than_they_need():
    for place, module in imports():
        root = module.partition(".")[0]
        assert place != "_platforms" or root in (*sys.stdlib_module_names, "lightning_preempt"), module
        assert place != "_store" or root != "torch"
        assert place not in ("_store", "_tensors", "_transfer") or root not in ("lightning", "pytorch_lightning")


def test_looking_at_a_store_does_not_import_torch(tmp_path):
    code = "import sys, lightning_preempt as p, lightning_preempt._cli.main; p.list_checkpoints('.'); p.job_id()"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"], check=True, cwd=tmp_path)


def test_every_public_name_exists():
    assert all(hasattr(lightning_preempt, name) for name in lightning_preempt.__all__)
