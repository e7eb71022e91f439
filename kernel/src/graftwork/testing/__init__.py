"""The conformance kit. One line in a test checks a component against its contract:

    def test_keeps_the_contract():
        check_task("my-task")

A component is given by its name, or as a class. A failure is an `AssertionError` that says which rule
broke, what was seen, and the usual cause.
"""

from graftwork.testing.components import check_adapter, check_device, check_optimizer
from graftwork.testing.tasks import check_task

__all__ = ["check_adapter", "check_device", "check_optimizer", "check_task"]
