"""The failures that users are told about in one message, with no traceback."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


class UntrustedCode(UserError):
    """A stored file names Python code, and the user has not agreed to run it."""


class PartialFailure(RuntimeError):
    """Some classes, networks or detectors failed. `summary` holds any others' results."""

    def __init__(
        self, failed: dict[str, str], summary: dict[str, Any] | None, kind: str = "Class"
    ) -> None:
        super().__init__(failed, summary, kind)
        self.failed, self.summary, self.kind = failed, summary, kind

    def __str__(self) -> str:
        return "\n".join(f"{self.kind} {name} failed: {why}" for name, why in self.failed.items())


class ServiceError(RuntimeError):
    """A service stopped or never came up. The message says where its log is."""


class RateExceeded(RuntimeError):
    """A batch failed --fail-above or --fail-on-drift."""


def list_names(names: Iterable[str], limit: int = 12) -> str:
    """List names for a message, cutting a long list short."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def list_with_reasons(reasons: Mapping[str, str]) -> str:
    """Format as `name (reason), ...` for a message, showing at most five."""
    return list_names((f"{name} ({why})" for name, why in reasons.items()), 5)


def unreadable_note(reasons: Mapping[str, str]) -> list[str]:
    """A note that these images are left out, if there are any."""
    return [f"Left out as unreadable: {list_with_reasons(reasons)}."] if reasons else []


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the nearest match if there is one."""
    known = list(known)
    near = get_close_matches(name, known, n=1)
    fix = f"Did you mean {near[0]!r}?" if near else f"Choose from: {list_names(known)}."
    return UserError(f"Unknown {kind} {name!r}. {fix}")
