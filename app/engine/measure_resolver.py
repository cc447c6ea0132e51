"""Resolves the `on=` argument of an experiment into a `Measure`."""

import re
from collections.abc import Mapping

from fabula.agents.kind import EpisodeKind
from fabula.agents.measures import COMMON_MEASURES, Measure, Utility, get_options, get_signature
from fabula.agents.roles import Role
from fabula.agents.rubric_judge import SCALES, JudgeScale, RubricJudge, judge
from fabula.agents.rubrics import is_rubric_path
from fabula.agents.user_code import get_code_name, import_object, is_code_reference
from fabula.bus.errors import BadInput
from fabula.bus.log.redaction import Redactor
from fabula.bus.log.requests import hash_text
from fabula.engine.config import Config
from fabula.engine.role_resolver import RoleResolver
from fabula.scenarios.errors import suggest_choices

_JUDGE_ROLE = "judge"
_SCALE_BY_PREFIX: Mapping[str, JudgeScale] = {"judge": "pass_fail", "judge5": "1-5"}
_OBJECT_PATTERN = re.compile(r"[a-z_][\w.]*\w|[a-z_]", re.ASCII | re.IGNORECASE)
_MAX_NAME_CHARACTERS = 60


def resolve_measure(on: str | Utility | None, kind: EpisodeKind, config: Config, model: str | None = None) -> Measure:
    """Return the measure `on`: a built-in name, a callable, `module:function`, `judge:RUBRIC`, or None for the default.

    `model` is the command's default model, which a judge uses if it has no other. Raise BadInput if `on` is unknown,
    is not defined for `kind`, or cannot be called with a `Trial`.
    """
    if not (on := kind.default_measure if on in (None, "") else on):
        raise BadInput(
            f"a {kind.name} episode has no default measure; give `on=module:function`, which takes a fabula.Trial, "
            "or `on=judge:RUBRIC`"
        )
    if user_measure := resolve_user_measure(on, config, model):
        return user_measure
    measures = [*kind.list_measures(config.utility), *COMMON_MEASURES]
    key = str(on).lower().replace("_", "").replace("-", "").replace(" ", "")
    for measure in measures:
        if measure.name.replace("_", "") == key:
            return measure
    names = [*(measure.name for measure in measures), "module:function", "judge:RUBRIC"]
    raise BadInput(f"`on=`: unknown measure {on!r} for a {kind.name} episode; {suggest_choices(str(on), names)}")


def resolve_user_measure(on: str | Utility, config: Config, model: str | None = None) -> Measure | None:
    """Like `resolve_measure`, but return None if `on` can only be a built-in name."""
    if isinstance(on, str) and (parsed_judge := _parse_judge(on)):
        return _build_judge_measure(parsed_judge, config, model)
    if not is_code_reference(on):
        return None
    function = import_object(on) if isinstance(on, str) else on
    if isinstance(function, RubricJudge):
        return _build_judge_measure(function, config, model)
    if not callable(function):
        raise BadInput(f"`on=`: {on!r} is not a function; give one that takes a fabula.Trial and returns a number")
    name, options = on if isinstance(on, str) else get_code_name(on), get_options(function)
    try:
        if signature := get_signature(function):
            signature.bind(None)
    except TypeError as error:
        raise BadInput(f"`on=`: {name} cannot be called with a fabula.Trial as its only argument: {error}") from None
    return Measure(name, function, options.scale, timeout_s=options.timeout_s)


def _parse_judge(text: str) -> RubricJudge | None:
    """`judge:score` is not a rubric, since the user may have a module of that name."""
    prefix, separator, rubric = text.partition(":")
    if not (separator and (scale := _SCALE_BY_PREFIX.get(prefix.strip().lower()))):
        return None
    is_reference = prefix == _JUDGE_ROLE and _OBJECT_PATTERN.fullmatch(rubric) and not is_rubric_path(rubric)
    return None if is_reference else judge(rubric, scale=scale)


def _build_judge_measure(rubric_judge: RubricJudge, config: Config, default_model: str | None) -> Measure:
    resolver = RoleResolver(config, default_model)
    model_name = rubric_judge.model or resolver.get_configured_model(_JUDGE_ROLE) or resolver.default_model
    _, endpoint = config.resolve_endpoint(model_name, "the judge's model")
    return Measure(
        _format_judge_name(rubric_judge),
        rubric_judge,
        SCALES[rubric_judge.scale],
        model=resolver.resolve_model(_JUDGE_ROLE, model_name),
        supervision=resolver.resolve_supervision(Role({}), _JUDGE_ROLE, endpoint),
    )


def _format_judge_name(rubric_judge: RubricJudge) -> str:
    """A shortened rubric gets a digest, so that different rubrics have different names."""
    prefix = next(prefix for prefix, scale in _SCALE_BY_PREFIX.items() if scale == rubric_judge.scale)
    text = " ".join(Redactor().redact(rubric_judge.rubric).split())[:_MAX_NAME_CHARACTERS]
    return f"{prefix}:{text}" + f"… #{hash_text(rubric_judge.rubric)[:8]}" * (text != rubric_judge.rubric)
