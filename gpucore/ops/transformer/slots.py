"""Where the ops with recurrent state read it, and where they save it."""

from typing import Any

import attrs


@attrs.frozen
class Slots:
    """Rows of the state's tensors, each [slots, ...]. Both are int32, and an entry that names no slot counts as -1.

    A sequence may save into the slot that it reads. No two tokens may save into one slot, nor may one save into a
    slot that another sequence reads. Padding saves nothing.
    """

    sources: Any  # [sequences]: the state before each one's first token, or -1 for zeros
    targets: Any  # [tokens]: where the state after each is saved, or -1 for nowhere
