"""Choosing the class that saves and restores a table, by what the table holds."""

from replay_core.checkpoint.items import SavedItems
from replay_core.checkpoint.tables import SavedTable


def saved_class(holds_steps: bool, is_before_format_5: bool = False) -> type[SavedTable]:
    """The class for such a table. Call it without the lock, since a program's first steps may compile their kernels."""
    if not holds_steps:
        return SavedItems
    if is_before_format_5:
        from replay_core.checkpoint.step_migration import OldSteps

        return OldSteps
    from replay_core.checkpoint.steps import SavedSteps

    return SavedSteps
