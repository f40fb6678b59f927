"""Every way to save, wait, cancel or stop."""

import itertools

import pytest

from lightning_preempt._platforms.monitor import PreemptionLevel
from lightning_preempt._session.decision import Action, Agreement, Occasion, decide

FACTS = {
    "unsaved": {"is_unsaved": True},
    "step due": {"is_step_due": True},
    "time due": {"is_time_due": True},
    "notice": {"level": PreemptionLevel.SAVE},
    "warning": {"level": PreemptionLevel.REQUEUE},
    "sigterm": {"level": PreemptionLevel.STOP},
    "overdue": {"level": PreemptionLevel.STOP, "is_overdue": True},
    "long": {"validation_ms": 60_000},
    "uploading": {"is_saving": True},
    "just begun": {"is_saving": True, "is_far_from_durable": True},
    "outage": {"is_saving": True, "is_far_from_durable": True, "is_store_failing": True},
    "failed": {"has_failed": True},
    "store failed": {"has_failed": True, "is_outage": True},
    "retry due": {"is_retry_due": True},
    "ctrl+c": {"level": PreemptionLevel.INTERRUPT},
    "end hook": {"can_end_again": True},
    "sending files": {"is_sending_files": True},
    "pruning": {"is_pruning": True},
    "fatal": {"is_fatal": True},
    "waited 5 s": {"waited_ms": 5000},
    "waited 7 s": {"waited_ms": 7000},
    "saved last": {"has_made_last_save": True},
}
TABLE = """
    STEP        unsaved                                     GO_ON
    STEP        unsaved, step due                           SAVE
    STEP        unsaved, time due                           SAVE
    STEP        unsaved, notice                             SAVE
    STEP        step due                                    GO_ON
    STEP        time due, failed                            SAVE
    STEP        unsaved, step due, uploading                WAIT
    STEP        unsaved, step due, outage                   GO_ON
    STEP        unsaved, time due, uploading                GO_ON
    STEP        unsaved, notice, uploading                  GO_ON
    STEP        unsaved, sigterm                            SAVE_LAST
    STEP        unsaved, warning                            SAVE_LAST
    STEP        sigterm                                     STOP
    STEP        sigterm, failed                             SAVE_LAST
    STEP        unsaved, sigterm, uploading                 WAIT
    STEP        unsaved, sigterm, just begun                CANCEL
    STEP        unsaved, sigterm, step due, outage          CANCEL
    STEP        sigterm, just begun                         WAIT
    STEP        sigterm, saved last, outage                 WAIT
    STEP        sigterm, saved last                         STOP
    STEP        sigterm, saved last, failed, fatal          STOP
    STEP        unsaved, sigterm, pruning                   SAVE_LAST
    STEP        unsaved, sigterm, sending files             SAVE_LAST
    STEP        sigterm, saved last, pruning                STOP
    STEP        sigterm, saved last, sending files          WAIT
    STEP        unsaved, step due, pruning                  SAVE
    END         saved last, pruning                         WAIT
    STEP        unsaved, fatal                              FAIL
    STEP        unsaved, fatal, sigterm                     FAIL
    STEP        unsaved, fatal, uploading                   WAIT
    STEP        unsaved, fatal, outage                      FAIL
    WINDOW      unsaved, step due                           GO_ON
    WINDOW      unsaved, sigterm                            GO_ON
    WINDOW      unsaved, overdue                            SAVE_LAST
    WINDOW      overdue, saved last                         STOP
    VALIDATION  unsaved, step due                           GO_ON
    VALIDATION  unsaved, sigterm                            GO_ON
    VALIDATION  unsaved, long                               STAND_BY
    VALIDATION  unsaved, long, notice                       STAND_BY
    VALIDATION  unsaved, long, sigterm                      SAVE_LAST
    VALIDATION  unsaved, long, uploading, waited 5 s        WAIT
    VALIDATION  unsaved, long, uploading, waited 7 s        STAND_BY
    VALIDATION  unsaved, long, outage                       STAND_BY
    END         unsaved                                     SAVE_LAST
    END         unsaved, just begun                         WAIT
    END         unsaved, outage                             CANCEL
    END         unsaved, sigterm, just begun                CANCEL
    END         unsaved, fatal                              FAIL
    END         saved last, uploading                       WAIT
    END         saved last                                  FINISH
    END         saved last, failed                          FAIL
    END         saved last, sigterm                         STOP
    END         saved last, store failed                    WAIT
    END         saved last, store failed, retry due         SAVE_LAST
    END         saved last, store failed, fatal             FAIL
    END         saved last, store failed, sigterm           STOP
    STEP        unsaved, ctrl+c                             SAVE_LAST
    LAST        unsaved                                     SAVE
    LAST        unsaved, uploading                          WAIT
    LAST        unsaved, outage                             GO_ON
    LAST        unsaved, sigterm                            SAVE_LAST
    END         unsaved, end hook                           SAVE_LAST
    END         unsaved, end hook, sigterm                  STOP
    END         unsaved, end hook, sigterm, just begun      WAIT
    END         unsaved, end hook, sigterm, failed          SAVE_LAST
    END         saved last, end hook, sigterm, uploading    CANCEL
"""


@pytest.mark.parametrize("row", [" ".join(line.split()) for line in TABLE.strip().splitlines()])
def test_decision(row):
    occasion, *words, action = row.split()
    fields = {name: value for fact in " ".join(words).split(", ") for name, value in FACTS[fact].items()}
    assert decide(Agreement(Occasion[occasion], **fields)) is Action[action]


def test_no_state_leaves_unsaved_work_or_starts_a_second_save():
    flags = [name for name in Agreement._fields if name.startswith(("is_", "has_")) and name != "is_time_due"]
    for occasion, level, *values in itertools.product(Occasion, PreemptionLevel, *[(False, True)] * len(flags)):
        agreed = Agreement(occasion, level=level, validation_ms=60_000, **dict(zip(flags, values, strict=True)))
        action = decide(agreed)
        if agreed.is_saving:
            assert action not in (Action.SAVE, Action.SAVE_LAST, Action.STOP, Action.FINISH), agreed
        else:
            assert action is not Action.CANCEL, agreed
            awaited = agreed.is_sending_files if agreed.must_stop else agreed.is_outage or agreed.is_pruning
            assert action is not Action.WAIT or awaited, agreed
        if agreed.is_unsaved and not agreed.has_made_last_save:
            assert action not in (Action.STOP, Action.FINISH), agreed
