"""The recipe that keeps `torch.compile`'s cache. It needs a C++ compiler."""

from tests.support.compiling import launch_on_empty_machine


def test_resume_on_an_empty_machine_compiles_nothing(tmp_path):
    first, _ = launch_on_empty_machine(tmp_path, sigterm_at_batch=5)
    second, log = launch_on_empty_machine(tmp_path, sigterm_at_batch=2)
    assert first["compiled"] > 0
    assert (second["step"], second["compiled"]) == (6, 0)
    assert "from step 5 is verified" in log
