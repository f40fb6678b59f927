"""The one way to run a part of the script again, with what it could read when it first ran.

    with repeatable(record, epoch=Input(read_epoch, in_epoch), generators=Input(objects.capture, objects.rewound)):
        loader = module.train_dataloader()

The first time, `record` is empty and gets a copy of each input. A resume passes the record that it has loaded.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

Record = dict[str, Any]


class Input(NamedTuple):
    """Something that the script may read. `rewound` shows it an earlier value, and comes forward afterwards."""

    capture: Callable[[], Any]
    rewound: Callable[[Any], AbstractContextManager[Any]]

    @classmethod
    def one_way(cls, capture: Callable[[], Any], restore: Callable[[Any], object]) -> "Input":
        """For where the rest of the resume brings it forward."""
        return cls(capture, lambda saved: nullcontext(restore(saved)))


@contextmanager
def repeatable(record: Any, **inputs: Input) -> Iterator[None]:
    """Takes the inputs in their order. One that the record lacks is captured, and any other is rewound."""
    with ExitStack() as rewound:
        for name, each in inputs.items():
            if name in record:
                rewound.enter_context(each.rewound(record[name]))
            else:
                record[name] = each.capture()
        yield
