import gc
import os

import pytest

from lightning_preempt._collector import gc_paused


def test_collector_resumes_after_the_outermost_pause_even_on_an_error():
    @gc_paused()
    def fail():
        with gc_paused():
            pass
        assert not gc.isenabled()
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert gc.isenabled()


def test_collector_that_the_script_has_switched_off_stays_off():
    gc.disable()
    try:
        with gc_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_process_that_is_forked_during_a_pause_collects():
    with gc_paused():
        if not (child := os.fork()):
            os._exit(not gc.isenabled())
    assert os.waitpid(child, 0)[1] == 0
