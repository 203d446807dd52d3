"""The block under `tim:`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from tim_plugin.config.plugins import load_plugins
from tim_plugin.corrections.registry import CORRECTIONS, LOSSES, Method, Options
from tim_plugin.errors import TimError, suggest

# The switches that change the update. Each of the first three rewrites the loss from the engine's log-probs.
_LOSS_SWITCHES = ("bypass", "exact", "score_centering")
_ROLLOUT_SWITCHES = ("routing_replay", "sampling_replay", "agent")
_PRECISION_SWITCHES = ("fp32_lm_head", "fp32_router", "match_quantization", "fp16")


def _as_list(given: object, item: type) -> object:
    """null is an empty list, and one `item` needs no brackets."""
    if given is None:
        return []
    return [given] if isinstance(given, item) else given


class _Block(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: object) -> object:
        for key in given if isinstance(given, Mapping) else ():
            if key not in cls.model_fields:
                if key in CORRECTIONS:
                    hint = f"Did you mean corrections.{key}?"
                else:
                    hint = suggest(str(key), cls.model_fields)
                raise TimError(f"unknown key {key!r}. {hint}")
        return given


class CaptureConfig(_Block):
    """Write `sequences` trajectories to a file in `dir` at every step that is a multiple of `every`.

    Less is written where a file would pass `step_bytes`, or the folder `total_bytes`.
    """

    dir: str | None = Field(None, min_length=1)
    every: PositiveInt = 1
    sequences: PositiveInt = 16
    step_bytes: PositiveInt | None = 128 * 10**6
    total_bytes: PositiveInt | None = 20 * 10**9

    @field_validator("step_bytes", "total_bytes", mode="before")
    @classmethod
    def _read_size(cls, given: object) -> object:
        """Returns a number of bytes, or text such as 64MB or 1GiB."""
        if given is None:
            return None
        try:
            return int(TypeAdapter(ByteSize).validate_python(str(given) if isinstance(given, bool) else given))
        except (ValidationError, OverflowError):
            raise ValueError("Give a number of bytes, a size such as 64MB or 20GB, or null for no limit") from None


class DiagnoseConfig(_Block):
    """The live diagnosis, of so many `rows` up to `max_length` tokens, for at most so many `seconds`."""

    on_anomaly: bool | Literal["before_stop"] = "before_stop"
    steps: list[PositiveInt] = []
    rows: int = Field(8, ge=1, le=64)
    max_length: PositiveInt = 8192
    seconds: float = Field(120.0, gt=0, allow_inf_nan=False)

    @field_validator("on_anomaly", mode="wrap")
    @classmethod
    def _read_on_anomaly(cls, given: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(given)
        except ValidationError:
            raise TimError(f"tim.diagnose.on_anomaly is {given!r}; expected before_stop, true or false") from None

    @field_validator("steps", mode="before")
    @classmethod
    def _read_steps(cls, given: object) -> object:
        return _as_list(given, int)


class AgentConfig(_Block):
    """A user's `async def agent(client, sample)` as veRL's agent loop. docs/agents.md describes each key."""

    function: str | None = None
    keep_reasoning: bool = False
    overflow_reward: float = Field(0.0, allow_inf_nan=False)
    on_error: Literal["stop", "skip"] = "stop"


class CenteringConfig(_Block):
    """Score centering, estimated from the engine's `top_k` likeliest tokens at each position."""

    top_k: int = Field(128, ge=1, strict=True)


class TimConfig(_Block):
    """docs/configuration.md describes each key. Validating a config imports its plugins."""

    token_passthrough: bool = True
    routing_replay: bool = False
    fp32_lm_head: bool = False
    fp32_router: bool = False
    sampling_replay: bool | Literal["kept_set"] = False
    match_quantization: bool = False
    fp16: bool = False
    exact: bool = False
    bypass: bool = False
    denominator: Literal["all", "kept"] = "all"
    corrections: dict[str, dict[str, Any]] = {}
    score_centering: CenteringConfig | None = None
    losses: dict[str, dict[str, Any]] = {}
    plugins: list[str] = []
    agent: AgentConfig | None = None
    capture: CaptureConfig = Field(default_factory=lambda: CaptureConfig.model_validate({}))
    guard: Literal["none", "warn", "stop"] = "warn"
    repair: bool = True
    on_incident: str | None = None
    diagnose: DiagnoseConfig = Field(default_factory=lambda: DiagnoseConfig.model_validate({}))
    # The switches and corrections that the user did not name. `auto` fills this in.
    implied: list[str] = []

    @field_validator("corrections", "losses", mode="before")
    @classmethod
    def _read_switches(cls, given: object) -> object:
        """null and false are off; true is on with the defaults."""
        if not isinstance(given, Mapping):
            return {} if given is None else given
        return {
            name: {} if options is True else options
            for name, options in given.items()
            if options is not None and options is not False
        }

    @field_validator("score_centering", mode="before")
    @classmethod
    def _read_switch(cls, given: object) -> object:
        if isinstance(given, bool):
            return {} if given else None
        return given

    @field_validator("sampling_replay", mode="wrap")
    @classmethod
    def _read_sampling_replay(cls, given: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(given)
        except ValidationError:
            raise TimError(f"tim.sampling_replay is {given!r}; expected true, false or kept_set") from None

    @field_validator("plugins", mode="before")
    @classmethod
    def _read_plugins(cls, given: object) -> object:
        return _as_list(given, str)

    @field_validator("capture", "diagnose", mode="before")
    @classmethod
    def _read_capture(cls, given: object) -> object:
        return {} if given is None else given

    @model_validator(mode="after")
    def _check_methods(self) -> "TimConfig":
        load_plugins(self.plugins)
        self.corrections = _validated(self.corrections, CORRECTIONS, "tim.corrections")
        self.losses = _validated(self.losses, LOSSES, "tim.losses")
        if self.on_incident and self.guard == "none":
            raise TimError("tim.on_incident would never be called, since tim.guard is none. Set ++tim.guard=warn")
        if self.score_centering and (level := self.corrections.get("tis", {}).get("level", "token")) != "token":
            raise TimError(
                f"tim.score_centering centres a weight on each token, and tis has level={level}. "
                "Set ++tim.corrections.tis.level=token"
            )
        if self.bypass:
            blind = [method for method, _ in self.active_corrections(needs_policy=False)]
            if self.corrections.get("divergence_gate", {}).get("policy") == "old":
                blind.append(CORRECTIONS["divergence_gate"])
            for method in blind:
                raise TimError(
                    f"bypass skips the recompute, so {method.name} would see no mismatch and do nothing. "
                    f"Turn bypass off, or set ++tim.corrections.{method.name}=null. Corrections that need the policy "
                    "work under bypass: opsm, m2po with variant=paper, sequence_rejection with ratio=ppo, and "
                    "divergence_gate with policy=current."
                )
        return self

    @property
    def features(self) -> list[str]:
        """Returns the switches, corrections and losses that are on."""
        switches = (*_LOSS_SWITCHES, *_ROLLOUT_SWITCHES, *_PRECISION_SWITCHES)
        return [*(switch for switch in switches if getattr(self, switch)), *self.corrections, *self.losses]

    @property
    def rewrites_loss(self) -> bool:
        """Returns whether the user has named a feature that computes the loss from the engine's log-probs.

        Only then are unusable tokens dropped. Otherwise they reach the framework's loss as they would without us.
        """
        in_loss = (*_LOSS_SWITCHES, *self.corrections, *self.losses)
        return any(feature in in_loss and feature not in self.implied for feature in self.features)

    @property
    def needs_sound_rollouts(self) -> bool:
        """Returns whether a rollout that fails a check ends the run: under `stop`, or where a named feature relies on
        it.
        """
        named = (feature for feature in self.features if feature not in self.implied)
        return self.guard == "stop" or any(feature not in _PRECISION_SWITCHES for feature in named)

    @property
    def weighs_loss(self) -> bool:
        """Returns whether the loss takes the plugin's weights."""
        return bool(self.corrections) or self.rewrites_loss

    def falls_back(self, feature: str) -> bool:
        """Returns whether a failure of this switch or correction only turns it off. Otherwise it ends the run."""
        return feature in self.implied and self.guard != "stop"

    def active_corrections(self, needs_policy: bool) -> list[tuple[Method, Options]]:
        """Returns the corrections that run in each forward pass, or those that run once before the update.

        Under score centering `tis` is in neither, since that loss applies it.
        """
        names = (name for name in self.corrections if name != "tis" or not self.score_centering)
        active = ((CORRECTIONS[name], self.corrections[name]) for name in names)
        return [(method, options) for method, options in active if method.uses_policy(options) == needs_policy]


def parse_config(block: object) -> TimConfig:
    """Validate a config, with errors that name keys as they are typed on a command line."""
    try:
        return TimConfig.model_validate(block)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, ("tim", *problem["loc"])))
            cause = problem.get("ctx", {}).get("error")
            if cause is None:
                problems.append(f"{key} is {problem['input']!r}. {problem['msg']}.")
            else:
                problems.append(str(cause) if str(cause).startswith("tim.") else f"{key}: {cause}")
        raise TimError("\n".join(problems)) from None


def _validated(given: Mapping[str, Options], registry: Mapping[str, Method], key: str) -> dict[str, dict[str, Any]]:
    for name in given:
        if name not in registry:
            raise TimError(
                f"{key}.{name} is not registered. {suggest(name, registry)} Name your own module in tim.plugins."
            )
    return {name: registry[name].validate(options, f"{key}.{name}") for name, options in given.items()}
