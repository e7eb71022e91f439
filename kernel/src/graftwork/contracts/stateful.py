"""State that a task, an optimizer or a schedule keeps outside the model."""

from __future__ import annotations

from typing import Any


class Stateful:
    def checkpoint_state(self) -> Any:
        """Return any extra state that a resumed run needs: tensors, numbers, text, and lists and dicts of them."""
        return None

    def restore_state(self, state: Any) -> None:
        """Restore what `checkpoint_state` returned, once the weights and the optimizer's state are loaded."""
