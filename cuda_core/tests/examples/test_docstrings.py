"""Every `>>>` example in a public docstring runs, with `np`, `device`, `stream` and the names of `cuda.core`.

Its output is compared, with one exception. The fake driver runs no kernels, so there the rest of a docstring is run
without comparing once it has launched a kernel or a graph. On a GPU everything is compared.
"""

import doctest
import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest

import cuda.core
from support import FakeDriver

pytestmark = pytest.mark.extension
pytest.importorskip("cuda.core.system", exc_type=ImportError)  # The search for examples imports every module.


def documented_objects():
    """The public modules and their exports, and all our classes, because methods return some that are not exported."""
    package = Path(cuda.core.__file__).parent
    for path in sorted(package.rglob("*.py*")):
        parts = path.relative_to(package).with_suffix("").parts
        is_own = not parts[-1].startswith(("_torch", "_jax"))  # These import their frameworks.
        if path.suffix in (".py", ".pyx") and parts[0] not in ("experimental", "__main__") and is_own:
            module = importlib.import_module(".".join(["cuda.core", *parts]).removesuffix(".__init__"))
            yield module.__name__, module
            yield from ((name, getattr(module, name)) for name in getattr(module, "__all__", ()))
            for name, value in vars(module).copy().items():
                if inspect.isclass(value) and value.__module__.startswith("cuda.core"):
                    yield name, value


def examples():
    """Map each docstring with an example to a name for it. `doctest`'s own finder passes over Cython's members."""
    names = {}
    for name, value in documented_objects():
        members = [key for key in vars(value) if key[0] != "_" or key[1] == "_"] if inspect.isclass(value) else []
        for label, each in [(name, value), *((f"{name}.{key}", getattr(value, key, None)) for key in members)]:
            text = getattr(each, "__doc__", None)
            # A constant has only the docstring of its type, such as `int`.
            if isinstance(text, str) and ">>>" in text and text != type(each).__doc__:
                names.setdefault(text, label)
    return names


class Checker(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        skipped_work = FakeDriver.is_loaded() and any("Launch" in call for call in FakeDriver().calls())
        return skipped_work or super().check_output(want, got, optionflags)


def run(text, name, device, stream):
    """Return the report of a docstring's failures, which is empty if there are none."""
    scope = {name: getattr(cuda.core, name) for name in cuda.core.__all__}
    scope |= {"np": np, "device": device, "stream": stream}
    test = doctest.DocTestParser().get_doctest(text, scope, name, None, 0)
    report = []
    runner = doctest.DocTestRunner(Checker(), verbose=False, optionflags=doctest.ELLIPSIS)
    assert runner.run(test, out=report.append).attempted
    return "".join(report)


EXAMPLES = examples() if hasattr(cuda.core, "implementation") else {}


@pytest.mark.keeps("library")  # The kernels that fill and copy arrays stay loaded.
@pytest.mark.parametrize("text", EXAMPLES, ids=EXAMPLES.values())
def test_an_example_does_what_it_shows(text, device, stream):
    report = run(text, EXAMPLES[text], device, stream)
    assert not report, report


def test_the_examples_of_python_and_cython_classes_methods_and_functions_are_found():
    assert {"Program", "Program.from_file", "DeviceArray", "Device.zeros", "benchmark"} <= set(EXAMPLES.values())


@pytest.mark.parametrize(("text", "complaint"), [(">>> 1 + 1\n3", "Expected"), (">>> device.reboot()", "Exception")])
def test_a_wrong_example_is_reported(text, complaint, device, stream):
    assert complaint in run(text, "wrong", device, stream)
