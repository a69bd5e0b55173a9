"""Code that only asserts a tensor's truth is told from code that uses it. Running it with each answer is the oracle."""

import contextlib
import linecache
import sys
import types

import pytest

from snugfit.capture.assertion_sites import Expectation, expected_truth


class Asked:
    """Stands for a boolean tensor, and notes what is expected of it."""

    def __init__(self, answer):
        self.answer, self.expectations = answer, []

    def __bool__(self):
        self.expectations.append(expected_truth(sys._getframe(1)))
        return self.answer

    item = __bool__

    def all(self, *_):
        return self

    __gt__ = __lt__ = __eq__ = all


class ShapeError(Exception):
    pass


def function_of(body, **scope):
    source = "def function(t, yes=True, no=False):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    file = f"<{body}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope |= {"contextlib": contextlib, "errors": types.SimpleNamespace(ShapeError=ShapeError)}
    exec(compile(source, file, "exec"), scope)
    return scope["function"]


def check_assertion(function, expected):
    passing = Asked(expected.truth)
    for _ in range(100):  # until the interpreter has specialised the code
        function(passing)
    assert set(passing.expectations) == {expected}
    with pytest.raises(expected.error):
        function(Asked(not expected.truth))


# Without a message, the first line that has `t` in it is expected.
ASSERTIONS = [
    ("assert t", True, AssertionError, None),
    ("assert not t", False, AssertionError, None),
    ("assert t, 'text'", True, AssertionError, "text"),
    ("assert t, f'{yes} {1 if no else 2}'", True, AssertionError, None),
    ("assert t, ', '.join([str(each) for each in (1, 2)])", True, AssertionError, None),
    ("assert t and yes", True, AssertionError, None),
    ("assert yes and t", True, AssertionError, None),
    ("assert no or t", True, AssertionError, None),
    ("assert not (t or no)", False, AssertionError, None),
    ("assert t > 0", True, AssertionError, None),
    ("assert 0 < t < 1", True, AssertionError, None),
    ("assert t.item()", True, AssertionError, None),
    ("assert not (t > 0).all().item()", False, AssertionError, None),
    ("assert bool(t)", True, AssertionError, None),
    ("assert bool(t.item())", True, AssertionError, None),
    ("assert t\nkept = t\nreturn kept", True, AssertionError, None),
    ("if t: raise ValueError('text')", False, ValueError, "text"),
    ("if not t: raise KeyError", True, KeyError, None),
    ("if t or no: raise errors.ShapeError('a' 'b') from None", False, ShapeError, "ab"),
    ("if no or t.item(): raise ValueError(f'{t}')", False, ValueError, None),
    ("if yes and t: raise ValueError(1, 2)", False, ValueError, None),
    ("if t:\n  text = 'text'\n  str(t)\n  raise ValueError(text)", False, ValueError, "text"),
    ("if t:\n  return 1\nraise TypeError('text')", True, TypeError, "text"),
    ("if t: raise [RuntimeError][0]('text')", False, RuntimeError, "text"),
    ("for _ in range(2):\n  if t: raise ValueError('text')", False, ValueError, "text"),
    ("with contextlib.nullcontext(), contextlib.nullcontext():\n  assert t, 'text'", True, AssertionError, "text"),
    ("try:\n  assert t, 'text'\nfinally:\n  str(no)", True, AssertionError, "text"),
    ("try:\n  1 / 0\nexcept Exception as error:\n  assert t, 'text'", True, AssertionError, "text"),
    ("def steps():\n  assert t, 'text'\n  yield\nlist(steps())", True, AssertionError, "text"),
    ("if t:\n" + "  str(no)\n" * 200 + "  raise ValueError('text')", False, ValueError, "text"),
]
CHECKS = [
    ("torch._check(t.item())", True, RuntimeError, None),
    ("torch._check(not t)", False, RuntimeError, None),
    ("torch._check((0 < t).all([]).item(), message=lambda: 'text')", True, RuntimeError, "text"),
    ("torch._check(bool(t), lambda: f'{yes}')", True, RuntimeError, None),
    ("torch._check(yes and t.item())", True, RuntimeError, None),
    ("torch._check(t.item() and yes)", True, RuntimeError, None),
    ("torch._check_value(t.item(), lambda: 'text')", True, ValueError, "text"),
    ("torch._check_with(KeyError, t.item(), lambda: 'text')", True, KeyError, "text"),
    ("torch._assert(t.item(), 'text')", True, AssertionError, "text"),
    ("torch._assert(t, 'text')", True, AssertionError, "text"),
]
USES = [
    "return t.item()",
    "return not t",
    "return 1 if t else 2",
    "if t: str(t)",
    "ok = t.item()\nstr(ok)\nassert ok",
    "assert (ok := t.item())\nreturn ok",
    "ok = t and yes\nreturn ok",
    "assert t or yes",
    "if t and no: raise ValueError",
    "if t:\n  if no: raise ValueError",
    "if t: raise ValueError\nelse: raise KeyError",
    "assert any([t, yes])",
    "assert not all([t, no])",
    "assert 1 not in [t]",
    "assert [t] != [1]",
    "items = [t]\nassert items != [1]",
    "assert str(t.item())",
    "assert t.item() + 1",
    "while t: break",
    "for _ in range(2):\n  if t: return\nraise ValueError",
    "try:\n  assert t\nexcept AssertionError:\n  pass",
    "try:\n  assert t\nexcept:\n  raise KeyError",
    "try:\n  assert t\nexcept* AssertionError:\n  pass",
    "try:\n  with contextlib.nullcontext():\n    assert t\nexcept Exception:\n  pass",
    "try:\n  try:\n    assert t\n  finally:\n    str(no)\nexcept Exception:\n  pass",
    "def _check(value): pass\n_check(t.item())",
    "errors._check = str\nerrors._check(t.item())",
]


@pytest.mark.parametrize(("body", "truth", "error", "message"), ASSERTIONS, ids=lambda each: str(each)[:50])
def test_assertions_are_recognised(body, truth, error, message):
    check_assertion(function_of(body), Expectation(truth, error, message or body.splitlines()[0]))


@pytest.mark.parametrize(("body", "truth", "error", "message"), CHECKS)
def test_torchs_checks_are_recognised(body, truth, error, message):
    function = function_of(body, torch=pytest.importorskip("torch"))
    check_assertion(function, Expectation(truth, error, message or body))


@pytest.mark.parametrize("body", USES)
@pytest.mark.parametrize("answer", [False, True])
def test_other_uses_are_not(body, answer):
    asked = Asked(answer)
    with contextlib.suppress(AssertionError, ValueError, KeyError):
        function_of(body)(asked)
    assert set(asked.expectations) == {None}


def test_asserts_that_pytest_has_rewritten():
    def plain(t):
        assert t

    def negated(t):
        assert not t.item(), "text"

    def both(t):
        assert t and t.all().item() and t > 0, "text"

    def either(t, yes=True):
        assert t or yes

    assert "@pytest_ar" in plain.__code__.co_names
    check_assertion(plain, Expectation(True, AssertionError, "assert t"))
    check_assertion(negated, Expectation(False, AssertionError, "text"))
    check_assertion(both, Expectation(True, AssertionError, "text"))
    either(asked := Asked(False))
    assert set(asked.expectations) == {None}


def test_the_error_and_the_message_are_those_of_each_call():
    def require(t, error, text):
        if not t:
            raise error(text)

    asked = Asked(True)
    require(asked, KeyError, "first")
    require(asked, ValueError, "second")
    assert asked.expectations == [Expectation(True, KeyError, "first"), Expectation(True, ValueError, "second")]


def test_the_validation_in_libraries():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    expectations = []

    class Watched(torch.Tensor):
        def __bool__(self):
            expectations.append(expected_truth(sys._getframe(1)))
            return True

        item = __bool__

    ones = torch.ones(2).as_subclass(Watched)
    torch.distributions.Normal(ones, ones, validate_args=True).log_prob(ones)
    assert [(each.truth, each.error) for each in expectations] == [(True, ValueError)] * 3
    transformers.utils.torch_compilable_check(ones > 0, "text")
    assert expectations[3:] == [Expectation(True, ValueError, "text")]
