import pytest

from shared.config import Config
from shared.errors import InputError
from shared.runtime.placement import Placement, place, place_servers_alone


def placed(num_gpus, ranks=None, **inference):
    config = Config(model={"name": "-"}, trainer={"ranks": ranks}, inference=inference)
    return place(config, list("abcdefgh"[:num_gpus]))


@pytest.mark.parametrize(
    ("num_gpus", "settings", "ranks", "servers", "is_colocated"),
    [
        (0, {}, 1, [""], False),
        (1, {}, 1, ["a"], True),
        (2, {}, 1, ["b"], False),
        (8, {}, 4, ["e", "f", "g", "h"], False),
        (8, {"ranks": 2, "tensor_parallel": 2}, 2, ["cd", "ef", "gh"], False),
        (8, {"gpus": 2}, 6, ["g", "h"], False),
        (6, {"tensor_parallel": 4}, 2, ["cdef"], False),
        (4, {"colocate": True, "tensor_parallel": 2}, 4, ["ab", "cd"], True),
        (1, {"urls": ["http://elsewhere"]}, 1, [], False),
    ],
)
def test_the_gpus_are_divided(num_gpus, settings, ranks, servers, is_colocated):
    assert placed(num_gpus, **settings) == Placement(ranks, [list(gpus) for gpus in servers], is_colocated)


@pytest.mark.parametrize(
    ("num_gpus", "settings", "message"),
    [
        (2, {"ranks": 2}, "inference.colocate = true"),
        (1, {"colocate": False}, "do not fit on the 1 visible"),
        (8, {"gpus": 3, "tensor_parallel": 2}, "no multiple"),
        (0, {"tensor_parallel": 2}, "none is visible"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(num_gpus, settings, message):
    with pytest.raises(InputError, match=message):
        placed(num_gpus, **settings)


@pytest.mark.parametrize(("gpus", "servers"), [("", [""]), ("a", ["a"]), ("abcd", ["a", "b", "c", "d"])])
def test_servers_with_no_trainer_get_every_gpu_and_leave_no_room_for_one(gpus, servers):
    config = Config(model={"name": "-"}, trainer={"ranks": 8})
    assert place_servers_alone(config, list(gpus)) == Placement(0, [list(each) for each in servers], False)
