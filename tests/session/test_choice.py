"""Which of a job's trainings a fit is."""

from dataclasses import dataclass

import pytest

from lightning_preempt._platforms.job_ids import Source
from lightning_preempt._session.choice import Kind, choose

FIRST = {"after": None, "checkpoint": None}
USUAL = {
    "parameters": {"w": "[2]"},
    "hyperparameters": {"lr": "1", "epochs": "3"},
    "seed": 1,
    "is_seeded": True,
    "starting_weights": [1.0, 1.0],
    "ranks": 1,
    "settings": {},
    "data": {},
    "method": {"the code of x": "a"},
    "limits": {"max_epochs": 3},
    "trial": None,
    "place": FIRST,
    "command": "a",
    "allocation": None,
}
FACTS = {
    "same": {},
    "rate": {"hyperparameters": {"lr": "2", "epochs": "3"}},
    "seed": {"seed": 2},
    "code": {"method": {"the code of x": "b"}},
    "command": {"command": "b"},
    "weights": {"starting_weights": [2.0, 2.0]},
    "longer": {"limits": {"max_epochs": 5}, "hyperparameters": {"lr": "1", "epochs": "5"}},
    "shorter": {"limits": {"max_epochs": 2}},
    "resized": {"ranks": 2},
    "allocated": {"allocation": "7"},
    "retried": {"allocation": "7 1"},
    "trial": {"trial": {"lr": "1"}},
    "other trial": {"trial": {"lr": "2"}},
    "second": {"place": {"after": 5, "checkpoint": None}},
    "finished": {"reached": {"max_epochs": 3}},
    "stopped early": {"reached": {"max_epochs": 1}},
    "running": {"runs": True},
}
# The stored trainings; this fit; who has named the job; and the choice, with the stored one that it falls on.
TABLE = """
    same                        | same                      | USER      | SAME 0
    same                        | weights                   | USER      | SAME 0
    same                        | code, longer, command     | USER      | SAME 0
    running                     | same                      | USER      | SAME 0
    same                        | rate                      | USER      | EDIT 0
    same                        | seed                      | COMMAND   | EDIT 0
    running                     | rate                      | USER      | NEW
    running                     | command                   | USER      | NEW
    allocated                   | allocated, code           | PLATFORM  | SAME 0
    allocated                   | allocated, rate           | PLATFORM  | NEW
    allocated                   | allocated, command        | PLATFORM  | NEW
    allocated                   | allocated, rate, resized  | PLATFORM  | EDIT 0
    allocated                   | retried, rate, command    | PLATFORM  | EDIT 0
    same; rate, command         | rate, command             | PLATFORM  | SAME 1
    same; rate, command         | seed, command             | PLATFORM  | EDIT 1
    command; rate, command      | seed                      | PLATFORM  | NEW
    finished                    | weights, command          | USER      | SAME 0
    finished                    | longer                    | USER      | SAME 0
    stopped early               | shorter                   | USER      | SAME 0
    finished                    | shorter                   | USER      | REFUSED
    finished                    | seed, longer              | USER      | REFUSED
    finished                    | code                      | USER      | REFUSED
    finished                    | code                      | COMMAND   | NEW
    finished                    | command                   | PLATFORM  | NEW
    finished; finished, seed    | rate                      | USER      | NEW
    finished; seed              | rate                      | USER      | EDIT 1
    seed; finished              | same                      | USER      | SAME 1
    second                      | rate                      | USER      | NEW
    second                      | same                      | USER      | MOVED 0
    second                      | weights                   | USER      | NEW
    trial                       | other trial               | USER      | NEW
    trial, finished             | other trial               | USER      | NEW
    trial, second               | trial, weights            | USER      | SAME 0
"""


@dataclass
class Stored:
    number: int
    identity: dict

    def finished_at(self):
        return self.identity.get("reached")

    def is_running(self):
        return self.identity.get("runs", False)


def identity(facts):
    return {**USUAL, **{key: value for fact in facts.split(",") for key, value in FACTS[fact.strip()].items()}}


@pytest.mark.parametrize("row", [" ".join(line.split()) for line in TABLE.strip().splitlines()])
def test_choice(row):
    held, now, named_by, expected = row.split(" | ")
    stored = [Stored(100 + at, identity(each)) for at, each in enumerate(held.split(";"))]
    choice = choose(identity(now), stored, [], Source[named_by], is_same_module=False)
    found = [
        f" {at}" for at, each in enumerate(stored) if each.number == choice.number and choice.kind.name != "REFUSED"
    ]
    assert choice.kind.name + "".join(found) == expected


def test_launches_that_race_take_one_number_only_if_they_are_the_same():
    choices = [
        choose(identity(each), [], [], Source.USER, is_same_module=False) for each in ("same", "weights", "rate")
    ]
    assert choices[0].kind is Kind.NEW
    assert choices[0].number == choices[1].number != choices[2].number
