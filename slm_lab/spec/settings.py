"""The base of every settings model, and the value types that they share."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    WrapValidator,
    model_validator,
)

from slm_lab.spec.errors import Key, SpecError, show, suggest
from slm_lab.spec.other_names import lab_key_advice
from slm_lab.spec.values import encode


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {show(value)}")
    return value


def either(expected: str) -> WrapValidator:
    """For a union: one message that says what is `expected`, in place of one for each member."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise SpecError(f"should be {expected}, got {show(value)}") from None

    return WrapValidator(validate)


AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
_NUMBER = BeforeValidator(_not_bool)
Whole = Annotated[int, Field(ge=0, lt=2**63), _NUMBER]
Count = Annotated[int, Field(ge=1, lt=2**63), _NUMBER]
Real = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
# For the user's own code, which must get each value back in the type that it had.
Arguments = Annotated[dict[str, Any], PlainSerializer(encode)]


class Settings(BaseModel):
    """One frozen block of a spec. A field's docstring is its entry in the spec reference."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, block: Any) -> Any:
        block = cls.shorthand(block)
        if not isinstance(block, Mapping):
            return block
        block = cls.rewrite(dict(block))
        if cls.model_config["extra"] == "forbid":
            for key in block:
                if key not in cls.model_fields:
                    raise SpecError(f"unknown key. {lab_key_advice(key) or suggest(str(key), cls.model_fields)}", key)
        return block

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        """Turn a bare value that stands for the whole block into that block."""
        return value

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        """Turn other spellings into fields, before the keys are checked. `block` is a shallow copy."""
        return block

    @classmethod
    def parse(cls, block: Any) -> Self:
        """Validate a block, and report all that is wrong with it as one SpecError."""
        try:
            return cls.model_validate(block)
        except ValidationError as invalid:
            error = SpecError("invalid spec")
            error.problems = [problem for detail in invalid.errors() for problem in _explain(detail)]
            raise error from None

    def to_plain(self, exclude: set[str] | None = None) -> dict[str, Any]:
        """The block as JSON. Validation makes a field's tuples again, so those are written as lists."""
        return encode(_listed(self.model_dump(exclude=exclude)))

    def changed(self, *keys: str) -> list[str]:
        """Those of the keys that differ from their defaults."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return self.model_copy(update=changes)


class NamedCall(Settings):
    """A name alone, or an object with the name and arguments."""

    name: str
    """What to build."""
    kwargs: Arguments = {}
    """Its arguments. They may also stand beside `name`."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        if "kwargs" in block:
            return block
        named = {"name": block.pop("name")} if "name" in block else {}
        return named | {"kwargs": block}


def _listed(value: Any) -> Any:
    if type(value) is dict:
        return {key: _listed(item) for key, item in value.items()}
    return [_listed(item) for item in value] if type(value) in (list, tuple) else value


def _explain(detail: Any) -> list[tuple[tuple[Key, ...], str]]:
    path, value, cause = detail["loc"], detail["input"], detail.get("ctx", {}).get("error")
    if isinstance(cause, SpecError):
        return [((*path, *rest), text) for rest, text in cause.problems]
    if cause is not None:
        return [(path, str(cause))]
    if detail["type"] == "missing":
        return [(path, "this key is required")]
    expected = "should be an object" if detail["type"] == "model_type" else detail["msg"].removeprefix("Input ")
    return [(path, f"{expected}, got {show(value)}")]


def with_defaults(defaults: Mapping[str, Any], block: Any) -> Any:
    """Lay a block over its defaults. One that names another component takes none of them."""
    if not isinstance(block, Mapping):
        return block
    if "name" in defaults and block.get("name", defaults["name"]) != defaults["name"]:
        return block
    nested = {key: with_defaults(defaults[key], block[key]) for key in block if isinstance(defaults.get(key), Mapping)}
    return {**defaults, **block, **nested}
