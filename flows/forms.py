"""A flow's parameters as Prefect's form shows them: the common ones first, with their choices."""

import inspect
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import Field, WithJsonSchema

from mood.flows.catalog import FLOWS, SECTIONS
from mood.flows.parameters import Parameter, parameters
from ood_models.settings import Options
from ood_models.settings.methods import METHODS
from ood_models.settings.recipes import SCHEDULES

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
ACRONYMS = {"ood": "OOD", "tpr": "TPR", "lr": "Learning rate", "imagenet": "ImageNet"}


def signature(kind: type[Options]) -> inspect.Signature:
    """One flat parameter for each setting, as Prefect's command line cannot set a nested one."""
    left, listed = {each.name: each for each in parameters(kind)}, []
    common = " ".join([*kind.ARGUMENTS, FLOWS[kind.COMMAND].common])
    for section, names in ({"": common} | SECTIONS | {"Other": " ".join(left)}).items():
        for each in (left.pop(name) for name in names.split() if name in left):
            words = ACRONYMS.get(each.name, each.name.replace("_", " ").capitalize())
            title = f"More · {section} · {words}" if section else words
            about = Field(description=each.help, json_schema_extra={"title": title})
            annotation = Annotated[Any, WithJsonSchema(_schema(each, kind)), about]
            either = inspect.Parameter.POSITIONAL_OR_KEYWORD
            listed.append(inspect.Parameter(each.name, either, default=None, annotation=annotation))
    return inspect.Signature(listed)


def _schema(parameter: Parameter, kind: type[Options]) -> dict[str, Any]:
    """The JSON schema of its field. Left empty, a field is not set."""
    if get_origin(parameter.type) is Literal:
        types, choices = (str,), list(get_args(parameter.type))
    elif literal := [t for t in get_args(parameter.type) if get_origin(t) is Literal]:
        types, choices = (str,), list(get_args(literal[0]))
    else:
        types = get_args(parameter.type) or (parameter.type,)
        named: dict[str, Any] = {"preset": kind.PRESETS, "method": METHODS, "schedule": SCHEDULES}
        # A switch could not be left unset.
        choices = [True, False] if bool in types else list(named.get(parameter.name, ()))
    one = {"type": JSON_TYPES[str if str in types else types[0]]}
    one |= {"enum": choices} if choices else {}  # type: ignore[dict-item]
    return {"type": "array", "items": one} if parameter.repeats else one
