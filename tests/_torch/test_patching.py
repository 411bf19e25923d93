"""The one patcher: its users come and go in any order, and leave the object as it was."""

import copy
from contextlib import ExitStack
from itertools import permutations

import pytest

from lightning_nnlab._torch.patching import patched


class Speaker:
    def say(self):
        return "."


def prefix(letter):
    return lambda method: letter + method()


@pytest.mark.parametrize("leaving", list(permutations("abc")))
@pytest.mark.parametrize("own", [{}, {"say": lambda: "."}])
def test_users_leave_in_any_order(leaving, own):
    vars(speaker := Speaker()).update(own)
    stacks = {letter: ExitStack() for letter in "abc"}
    for letter, stack in stacks.items():
        stack.enter_context(patched(speaker, "say", prefix(letter)))
    for letter in leaving:
        assert speaker.say() == "".join(stacks) + "."
        stacks.pop(letter).close()
    assert vars(speaker) == own


def test_a_wrapper_that_other_code_put_on_top_stays():
    speaker = Speaker()
    with patched(speaker, "say", prefix("a")):
        speaker.say = lambda inner=speaker.say: "!" + inner()
        assert speaker.say() == "!a."
    assert speaker.say() == "!."
    with patched(speaker, "say", prefix("b")):
        assert speaker.say() == "b!."


def test_a_copy_is_not_patched():
    with patched(speaker := Speaker(), "say", prefix("a")):
        twin = copy.deepcopy(speaker)
        assert (speaker.say(), twin.say()) == ("a.", ".")
