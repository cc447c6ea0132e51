"""Check expressions: arithmetic and comparisons over a plan, the world and the previous plan.

A bare name is an attribute of the plan, `world.NAME` a variable, and `before.NAME` an attribute of the previous plan.
Evaluation is vectorized over all plans. An expression cannot call functions.
"""

import ast
import threading
from collections.abc import Collection, Iterable, Mapping
from functools import cache, lru_cache, partial, reduce
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from simpleeval import SimpleEval

from fabula.scenarios.errors import DocumentError, prefix_errors, suggest_choices

type _Values = Mapping[str, Any]
MAX_CHARACTERS = 300
COST_ALIAS = "budget"  # as an attribute of a plan, it means `cost`
_OPERATORS: dict[type, Any] = {
    ast.Add: partial(np.add, dtype=float),
    ast.Sub: partial(np.subtract, dtype=float),
    ast.Mult: partial(np.multiply, dtype=float),
    ast.Div: np.divide,
    ast.USub: partial(np.negative, dtype=float),
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: lambda left, right: left == right,
    ast.NotEq: lambda left, right: left != right,
}
_NODES = (ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Constant, ast.Name, ast.Attribute, ast.Load, *_OPERATORS)


class Scope(Protocol):
    """The part of a Domain that defines the names which an expression may use."""

    @property
    def attributes(self) -> _Values: ...
    @property
    def variables(self) -> _Values: ...


class _ElementwiseEvaluator(SimpleEval):  # type: ignore[misc]
    def _eval_boolop(self, node: ast.BoolOp) -> Any:
        return reduce(_OPERATORS[type(node.op)], map(self._eval, node.values))

    def _eval_compare(self, node: ast.Compare) -> Any:
        pairs = pairwise(map(self._eval, (node.left, *node.comparators)))
        return reduce(np.logical_and, (_OPERATORS[type(op)](*pair) for op, pair in zip(node.ops, pairs, strict=True)))


@cache  # constructing an evaluator takes as long as evaluating a check
def _get_evaluator(thread_id: int) -> _ElementwiseEvaluator:
    return _ElementwiseEvaluator(_OPERATORS, {}, {})


class Check:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise DocumentError(f"it is over {MAX_CHARACTERS} characters long; split it")
        try:
            self.text, self.tree = text, ast.parse(text.strip(), mode="eval").body
        except SyntaxError, ValueError, MemoryError, RecursionError:
            raise DocumentError(f"{text!r} does not parse; write it like `cost <= 840`") from None
        nodes = list(ast.walk(self.tree))
        owners = {node: getattr(node.value, "id", None) for node in nodes if isinstance(node, ast.Attribute)}
        if not all(isinstance(node, _NODES) for node in nodes) or not set(owners.values()) <= {"world", "before"}:
            raise DocumentError(f"{text!r} may hold only names, numbers, + - * /, comparisons, and, or and not")
        self.variables = tuple(node.attr for node, owner in owners.items() if owner == "world")
        self.before_attributes = tuple(node.attr for node, owner in owners.items() if owner == "before")
        prefixes = [node.value for node in owners]
        self.attributes = tuple(node.id for node in nodes if isinstance(node, ast.Name) and node not in prefixes)
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, int):
                node.value = float(node.value)

    def evaluate(self, plans: _Values, world: _Values, before: _Values) -> Any:
        return self._evaluate_tree(self.tree, plans, world, before)

    def compute_slack(self, plans: _Values, world: _Values) -> Any:
        """Return the margin by which a single inequality holds. For any other condition, return 1 or -1."""
        match self.tree:
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as operator], [right]):
                greater, lesser = (right, left) if isinstance(operator, ast.Lt | ast.LtE) else (left, right)
                return self._evaluate_tree(ast.BinOp(greater, ast.Sub(), lesser), plans, world, {})
        return np.where(self.evaluate(plans, world, {}), 1.0, -1.0)

    def _evaluate_tree(self, tree: ast.expr, plans: _Values, world: _Values, before: _Values) -> Any:
        evaluator = _get_evaluator(threading.get_ident())
        evaluator.names = {**plans, "world": SimpleNamespace(**world), "before": SimpleNamespace(**before)}
        with np.errstate(all="ignore"):
            return evaluator.eval(self.text, previously_parsed=tree)


parse_check = lru_cache(maxsize=4_096)(Check)


def validate_check(text: str, scope: Scope, field: str, *, is_condition: bool, allow_before: bool = False) -> Check:
    """Return `text` parsed. Raise a DocumentError that names `field` if it is invalid in `scope`."""
    with prefix_errors(f"{field}: "):
        check = parse_check(text)
        _validate_names([*check.attributes, *check.before_attributes], [*scope.attributes, COST_ALIAS], "attribute")
        _validate_names(check.variables, scope.variables, "variable")
        if check.before_attributes and not allow_before:
            raise DocumentError("only a metamorphic or an adaptation check can look at the plan `before`")
        if is_condition != _is_condition(check.tree):
            raise DocumentError(f"{text!r} must be {'a comparison' if is_condition else 'a number, not a comparison'}")
        _validate_string_operands(check.tree, scope)
    return check


def _validate_names(names: Iterable[str], choices: Collection[str], kind: str) -> None:
    for name in names:
        if name not in choices:
            raise DocumentError(f"unknown {kind} {name!r}; {suggest_choices(name, choices)}")


def _is_condition(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare | ast.BoolOp) or isinstance(getattr(node, "op", None), ast.Not)


def _validate_string_operands(node: ast.AST, scope: Scope) -> None:
    """Allow a string only in an == or != comparison with a categorical variable that has it as a value."""
    match node:
        case ast.Compare(ast.Attribute(ast.Name("world"), name), [ast.Eq() | ast.NotEq()], [ast.Constant(str(word))]):
            _validate_names([word], scope.variables[name].values, f"value of {name}")
        case ast.Attribute(ast.Name("world"), name) if values := scope.variables[name].values:
            raise DocumentError(f"{name} is a word, so write it like `world.{name} == {values[0]!r}`")
        case ast.Constant(value) if not isinstance(value, float):
            raise DocumentError(f"{value!r} is no number; compare a word like `world.weather == 'rain'`")
        case _:
            for child in ast.iter_child_nodes(node):
                _validate_string_operands(child, scope)
