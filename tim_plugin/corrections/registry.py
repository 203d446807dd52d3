"""The registries of corrections and losses. A function's keyword parameters are its options."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from torch import Tensor

from tim_plugin.data.batch import Batch
from tim_plugin.errors import TimError, suggest

Options = Mapping[str, Any]
Function = TypeVar("Function", bound=Callable[..., Tensor])


@dataclass(frozen=True)
class Method:
    """A registered correction or loss."""

    name: str
    function: Callable[..., Tensor]
    schema: type[BaseModel]
    needs_policy: bool | Callable[[Options], bool] = False
    rowwise: bool = False
    check: Callable[[Options], None] | None = None

    def uses_policy(self, options: Options) -> bool:
        if callable(self.needs_policy):
            return self.needs_policy(options)
        return self.needs_policy

    def __call__(self, batch: Batch, options: Options) -> Tensor:
        """Returns the function's result, shaped [batch, tokens] or [batch, 1]."""
        result = self.function(batch, **options)
        rows, tokens = batch.log_ratio.shape
        if isinstance(result, Tensor):
            found = list(result.shape)
        else:
            found = type(result).__name__
        if found in ([], [1, 1]):
            return result.expand(rows, 1)
        if found == [1, tokens]:
            return result.expand(rows, tokens)
        if found not in ([rows, tokens], [rows, 1]):
            raise TimError(
                f"{self.name!r} returned {found}; expected a tensor shaped [{rows}, {tokens}], "
                f"or [{rows}, 1] for one value a sequence (use keepdim=True)"
            )
        return result

    def validate(self, given: Options, key: str) -> dict[str, Any]:
        """Returns all options, with defaults filled in. `key` is where they stand in the config."""
        fields = {str(field.alias): field for field in self.schema.model_fields.values()}
        for option, value in given.items():
            if option not in fields:
                raise TimError(f"{key}.{option} is not an option of {self.name}. {suggest(str(option), fields)}")
            if value is None and fields[option].is_required():
                raise TimError(f"{key}.{option} has no default. Set it: ++{key}.{option}=VALUE")
        try:
            options = dict(zip(fields, dict(self.schema.model_validate(given)).values(), strict=True))
        except ValidationError as error:
            first = error.errors()[0]
            where = f"{key}.{first['loc'][0]}"
            if first["type"] == "missing":
                raise TimError(f"{where} has no default. Set it: ++{where}=VALUE") from None
            raise TimError(f"{where} is {first['input']!r}. {first['msg']}.") from None
        for option, value in given.items():
            if isinstance(value, bool) and not isinstance(options[option], bool):
                raise TimError(f"{key}.{option} is {value}. Input should be a number.")
        if self.check:
            try:
                self.check(options)
            except ValueError as error:
                raise TimError(f"{key}: {error}") from None
        return options


CORRECTIONS: dict[str, Method] = {}
LOSSES: dict[str, Method] = {}


def register_correction(
    name: str,
    *,
    needs_policy: bool | Callable[[Options], bool] = False,
    rowwise: bool = False,
    check: Callable[[Options], None] | None = None,
) -> Callable[[Function], Function]:
    """Register `function(batch, **options)`, which returns float weights or a bool mask of the tokens to keep.

    Args:
        name: switches it on as `tim.corrections.NAME`.
        needs_policy: it reads `batch.log_probs` or `batch.advantages`, and so runs in each forward pass.
            May be a function of the options.
        rowwise: a row's result depends on that row alone, so it may be given a few rows at a time, which is faster.
        check: raises ValueError for options that are valid alone but not together.
    """

    def register(function: Function) -> Function:
        _add(CORRECTIONS, Method(name, function, _schema(function), needs_policy, rowwise, check))
        return function

    return register


def register_loss(name: str) -> Callable[[Function], Function]:
    """Register `function(batch, **options)`, which returns the loss of each token.

    veRL's `policy_loss.loss_mode=NAME` selects it, and `tim.losses.NAME` holds its options.
    """

    def register(function: Function) -> Function:
        _add(LOSSES, Method(name, function, _schema(function), needs_policy=True))
        return function

    return register


def _origin(function: Callable[..., Tensor]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def _add(registry: dict[str, Method], method: Method) -> None:
    if not isinstance(method.name, str) or not method.name.replace("-", "_").isidentifier():
        raise TimError(f"{method.name!r} cannot be a config key: use letters, digits, '_' and '-'")
    taken = registry.get(method.name)
    if taken and _origin(taken.function) != _origin(method.function):
        raise TimError(f"{method.name!r} is already registered by {_origin(taken.function)}: choose another name")
    registry[method.name] = method


def _schema(function: Callable[..., Tensor]) -> type[BaseModel]:
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters[1:]):
        raise TimError(f"{_origin(function)} must take the batch, then its options as named parameters")
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(parameters[1:]):
        default = ... if parameter.default is parameter.empty else parameter.default
        # Aliases let an option have any name, including those that pydantic keeps for itself.
        fields[f"option_{index}"] = (_annotation(function, parameter), Field(default, alias=parameter.name))
    return create_model(function.__name__, __config__=ConfigDict(allow_inf_nan=False), **fields)


def _annotation(function: Callable[..., Tensor], parameter: inspect.Parameter) -> Any:
    """Returns one option's type. The others are left unresolved, since they may be imported only for type checkers."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"option": parameter.annotation}})
    return get_type_hints(holder, inspect.unwrap(function).__globals__, include_extras=True)["option"]
