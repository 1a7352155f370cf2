"""What the experiment's and the profile's models share: field types and the wording of errors."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError
from pydantic import model_validator as validator

from hpc_tune.config import values
from hpc_tune.config.document import Document, Where
from hpc_tune.core.errors import InputError, suggest

Text = Annotated[str, BeforeValidator(values.text)]
Whole = Annotated[int, BeforeValidator(values.integer), Field(ge=0)]
Count = Annotated[int, BeforeValidator(values.integer), Field(ge=1)]
Number = Annotated[float, BeforeValidator(values.number)]
Seconds = Annotated[float, BeforeValidator(lambda value: values.duration(value))]
Mebibytes = Annotated[int, BeforeValidator(values.mebibytes)]


class MisfitError(ValueError):
    """A fault somewhere below the field that is being validated."""

    def __init__(self, where: Where, message: str) -> None:
        super().__init__(message)
        self.where = where


def one_of(*options: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in options:
            raise ValueError(f"{values.show(value)} is not known; {suggest(word, options)}")
        return word

    return parse


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    @validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                hint = suggest(key, cls.model_fields)
                if ":" in key:
                    hint = "put a space after the colon"
                raise MisfitError((key,), f"unknown key; {hint}")
        # An empty key means its default, unless null has a meaning of its own there.
        nullable = {name for name, f in cls.model_fields.items() if f.json_schema_extra}
        return {key: value for key, value in data.items() if value is not None or key in nullable}


class File(Settings):
    """The top of a file."""

    _document: Document = PrivateAttr(default_factory=lambda: Document("settings"))

    @classmethod
    def parse(cls, document: Document) -> Self:
        try:
            settings = cls.model_validate(document.data)
        except ValidationError as errors:
            raise document.error(*_explain(errors)) from None
        settings._document = document
        return settings

    def error(self, where: Where, message: str, named: bool = True) -> InputError:
        """For faults that only show later, such as a partition that the cluster lacks."""
        return self._document.error(where, message, named)

    def dump(self) -> dict[str, Any]:
        """JSON that `model_validate` turns back into equal settings."""
        return self.model_dump()


def _explain(errors: ValidationError) -> tuple[Where, str]:
    error = errors.errors()[0]
    where, context = error["loc"], error.get("ctx", {})
    if isinstance(cause := context.get("error"), ValueError):
        return (*where, *getattr(cause, "where", ())), str(cause)
    if error["type"] == "missing":
        return where, "is missing; add it (docs/configuration.md describes every key)"
    expected = {
        "model_type": "keys and values, such as {key: value}",
        "dict_type": "keys and values, such as {key: value}",
        "list_type": "a list",
        "greater_than_equal": f"at least {context.get('ge')}",
        "greater_than": f"more than {context.get('gt')}",
        "less_than_equal": f"at most {context.get('le')}",
        "too_short": "at least one value",
    }.get(error["type"])
    message = f"expected {expected}" if expected else error["msg"]
    return where, f"{message}, got {values.show(error['input'])}"
