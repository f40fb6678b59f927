"""Every Trainer calls this as it is made. Without the variable, nothing further is imported."""

import os

PREFIX = "LIGHTNING_PREEMPT_"


def callbacks() -> list[object]:
    if os.environ.get(f"{PREFIX}DIRPATH", "").strip():
        from lightning_preempt._unattended import PreemptCheckpointFromEnvironment

        return [PreemptCheckpointFromEnvironment()]
    for name in os.environ:
        if name.upper().startswith((f"{PREFIX}DIR", f"{PREFIX}PATH")) and name != f"{PREFIX}DIRPATH":
            from lightning_preempt._log import log, printable

            log.warning(f"{printable(name)} protects nothing. Did you mean {PREFIX}DIRPATH?")
    return []
