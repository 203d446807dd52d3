"""Finds the step at which one curve left its course."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tim_plugin.doctor.curves import Curve, Mismatch
from tim_plugin.doctor.rows import Array

# Counts of logged steps: a move lasts the first, a level is the median of the second, and a baseline of the third.
LASTING = 3
_LEVEL = 5
_BASELINE = 20
# A move counts if it lasts until this many steps before the turn, and a spike if it comes within the second number.
REACH = 50
_SPIKE_REACH = 20
# Moves are sought in this many logged steps before the turn, and after it.
_LOOK_BACK = 5000
_LOOK_AHEAD = 500
# A slow move shows only against a baseline that ended some steps before.
_LAGS = (0, 5, 20)

# The reward turns when it falls by this share of its peak, and by this many standard errors.
_FALL_SHARE = 0.2
_FALL_ERRORS = 5
# Another curve moves by this many times its noise, and by a share of its level or, for the gradient norm, a factor.
_NOISES = 4
_MOVE_SHARE = 0.3
_GRADIENT_FACTOR = 3
_SPIKE_OVER_LEVEL = 3
# The steps that lead up to a move belong to it if each is this share of the way, and together they come to this many
# standard errors, and this share of the step after them.
_ONSET_SHARE = 0.03
_ONSET_ERRORS = 2.5
_ONSET_OF_NEXT = 0.125
_STEEPER = 1.5  # a trend may steepen by this factor, and still be the same

_MEDIAN_ERROR = 1.25  # of a median, over that of a mean
_STEP_TO_SIGMA = math.sqrt(math.pi) / 2  # of the mean absolute change from step to step
_LARGEST = 1e30  # stands for a value that is not finite
_WINDOWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Move:
    """A curve was on its course at `last_normal`, had likely left it at `step`, and beyond doubt at `clear`."""

    last_normal: int
    step: int
    clear: int

    def precedes(self, other: "Move") -> bool:
        """Returns whether it comes first beyond doubt, whatever the two curves' noise and gaps."""
        return self.clear <= other.last_normal


@dataclass(frozen=True)
class Fall:
    """The reward's move. It came near its peak at the step `learned`, and was three quarters down at `mostly_done`."""

    move: Move
    learned: int
    mostly_done: int


def find_fall(reward: Curve) -> Fall | None:
    """Returns one from which the reward had not recovered by its last step."""
    reward = reward.finite()
    if len(reward) <= LASTING:
        return None
    widest = max(len(reward) // 3, 2)
    # The narrow windows see a crash in the last few steps, and the wide ones a slide beneath the noise.
    for peak_width, end_width in ((_LEVEL, LASTING), (_BASELINE, _BASELINE)):
        if fall := _fall(reward, min(peak_width, widest), min(end_width, widest)):
            return fall
    return None


def _fall(reward: Curve, width: int, end_width: int) -> Fall | None:
    values = reward.values
    levels = rolling_median(values, width)
    top = int(levels.argmax())
    peak = float(levels[top])
    end = float(np.median(values[-end_width:]))
    depth = peak - end
    noise = _noise(values[: max(top + width, REACH)][-10 * _BASELINE :])
    error = _MEDIAN_ERROR * noise * math.sqrt(1 / width + 1 / end_width)
    # A reward from -1 to 1 may peak near 0, so what it has gained counts too.
    size = max(abs(peak), peak - float(levels[0]))
    if depth <= max(_FALL_ERRORS * error, _FALL_SHARE * size):
        return None

    def first_below_for_good(floor: float) -> int:
        """Single steps may be back up by chance, so this goes by where the level last held."""
        last_level = _last_true(levels > floor)
        last_value = last_level + _last_true(values[last_level : last_level + width] > floor)
        return min(last_value + 1, len(values) - 1)

    quarter = first_below_for_good(peak - depth / 4)
    three_quarters = first_below_for_good(end + depth / 4)
    span = max(_BASELINE, 2 * (three_quarters - quarter))
    onset = _onset(-values[: quarter + 1], span, noise, _ONSET_SHARE * depth)
    before = np.median(values[max(onset - span, 0) : onset])
    is_clear = _lasting_low(before - values[onset : quarter + LASTING]) > max(_NOISES * noise, _ONSET_SHARE * depth)
    if is_clear.any():
        clear = min(onset + int(is_clear.argmax()), quarter)
    else:
        clear = quarter
    learned = int((levels >= peak - _FALL_SHARE * size).argmax())
    return Fall(_move_at(reward, onset, clear), int(reward.steps[learned]), int(reward.steps[three_quarters]))


def find_breakdown(curve: Curve) -> Move | None:
    """Returns the step from which no value is finite, if that is more than the last one."""
    is_finite = np.isfinite(curve.values)
    first = _last_true(is_finite) + 1 if is_finite.any() else 0
    return _move_at(curve, first, first) if len(curve) - first > 1 else None


def find_shift(curve: Curve, turn: Move, since: int) -> Move | None:
    """Finds a shift of the entropy or the length, in either direction.

    Both drift in a healthy run, so to go on drifting is no move.
    """
    curve = _around(curve, turn)
    return _departure(Curve(curve.steps, curve.values.clip(-_LARGEST, _LARGEST)), turn, since, is_logarithm=False)


def find_gradient_rise(grad_norm: Curve, turn: Move, since: int) -> Move | None:
    """A batch whose advantages are all 0 has no gradient, and is left out."""
    curve = _around(grad_norm, turn)
    curve = curve.where(curve.values > 0)
    logarithms = Curve(curve.steps, np.log(curve.values.clip(max=_LARGEST)))
    return earliest(
        _departure(logarithms, turn, since, is_logarithm=True), _spike(logarithms, turn, _GRADIENT_FACTOR, -math.inf)
    )


def find_mismatch_rise(mismatch: Mismatch, turn: Move) -> Move | None:
    scale = mismatch.scale
    curve = _around(mismatch.curve, turn)
    # Nothing below the floor matters to training, or shows in a log that rounds.
    floor = max(scale.ordinary / scale.factor**2, mismatch.resolution)
    logarithms = Curve(curve.steps, np.log(curve.values.clip(floor, _LARGEST)))
    # veRL logs NaN for a batch with no valid token, so one such step is no spike.
    spike = _spike(logarithms.where(np.isfinite(curve.values)), turn, scale.factor**2, math.log(scale.alarm))
    return earliest(_lasting_rise(logarithms, mismatch, turn), spike)


def _lasting_rise(logarithms: Curve, mismatch: Mismatch, turn: Move, first: int = 1) -> Move | None:
    """From the index `first` on, each step is held against the lowest level before it, so a creep shows too."""
    scale = mismatch.scale
    values = logarithms.values
    if len(values) < LASTING:
        return None
    at_turn = logarithms.count_before(turn.step)
    recent = logarithms.count_before(turn.step - REACH)
    noise = _noise(values[: max(at_turn, _BASELINE)])
    margin = max(math.log(scale.factor), _NOISES * noise)
    lowest = _lowest_level_before(values)
    # The first steps have few before them, so their baseline is as noisy as they are.
    widened = _NOISES * noise * np.sqrt(1 + 1 / np.arange(len(values)).clip(min=1))
    thresholds = np.maximum(lowest + np.maximum(margin, widened), math.log(scale.ordinary))
    lasting = _lasting_low(values)
    end = first
    for start in np.flatnonzero(lasting[:-1] > thresholds[:-1]).tolist():
        if start < end:
            continue
        is_back = -_lasting_low(-values[start:]) <= thresholds[start]
        end = start + int(is_back.argmax()) if is_back.any() else len(values)
        if end <= recent:
            continue
        has_passed = end < at_turn or end < min(start + _LEVEL, len(values))
        if has_passed and lasting[start:end].max() <= math.log(scale.alarm):
            continue
        # Within the limit, a level that the run has long trained with says nothing of the turn.
        if start < recent - _BASELINE and lasting[start:at_turn].max() <= math.log(scale.limit):
            return _lasting_rise(logarithms[recent - _BASELINE :], mismatch, turn, _BASELINE)
        halfway = _last_true(values[:start] <= lowest[start] + margin / 2)
        span = max(_BASELINE, 2 * (start - halfway))
        last_digit = math.log1p(mismatch.resolution / math.exp(lowest[start]))
        onset = _onset(values[: start + 1], span, noise, max(_ONSET_SHARE * margin, last_digit))
        return _move_at(logarithms, onset, start)
    return None


def _lowest_level_before(values: Array) -> Array:
    """Returns that level for each index. Until there is a whole baseline, it is the median of all before."""
    first = [np.median(values[:index]) for index in range(1, min(len(values), _BASELINE))]
    later = np.minimum.accumulate(rolling_median(values[:-1], _BASELINE))
    return np.concatenate([[math.inf], first, later])


def _departure(curve: Curve, turn: Move, since: int, is_logarithm: bool) -> Move | None:
    """Returns the first step that leaves both its level and its trend, and stays away.

    A logarithm counts only upwards.
    """
    values = curve.values
    at_turn = curve.count_before(turn.step)
    least_baseline = int(np.clip(at_turn // 2, LASTING, _BASELINE // 2))
    for index in range(curve.count_before(since), len(values) - 1):
        until_turn = values[index : max(index + LASTING, at_turn + 1)]
        now = np.array([values[index], np.median(until_turn[:LASTING]), np.median(until_turn)])
        for lag in _LAGS:
            if index - lag < least_baseline:
                break
            baseline = values[max(index - lag - _BASELINE, 0) : index - lag]
            level = float(np.median(baseline[-_LEVEL:]))
            least = math.log(_GRADIENT_FACTOR) if is_logarithm else _MOVE_SHARE * abs(level)
            if abs(now[0] - level) <= least:
                continue
            noise = _noise(baseline)
            margin = max(_NOISES * noise, least)
            trend = level + _STEEPER * _slope(baseline) * (lag + LASTING)
            is_above = now.min() > max(level, trend) + margin
            is_below = now.max() < min(level, trend) - margin and not is_logarithm
            if is_above or is_below:
                sign = 1 if is_above else -1
                # What its trend explains is not part of the move.
                drift = max(sign * _slope(baseline), 0) * np.arange(index + 1)
                away = sign * values[: index + 1] - drift
                onset = _onset(away, _BASELINE, noise, margin / _NOISES)
                return _move_at(curve, max(onset, index - lag - _LEVEL), index)
    return None


def _spike(logarithms: Curve, turn: Move, factor: float, least: float) -> Move | None:
    """One step is enough to spoil the weights.

    Healthy runs have spikes too, so it has to be `factor` times the highest before it, and more again over the level.
    """
    values = logarithms.values
    first = max(logarithms.count_before(turn.step - _SPIKE_REACH), _LEVEL)
    for index in range(first, logarithms.count_before(turn.clear + 1)):
        earlier = values[max(index - 10 * _BASELINE, 0) : index]
        over_level = np.median(earlier[-_BASELINE:]) + math.log(factor * _SPIKE_OVER_LEVEL)
        if values[index] > max(least, over_level, earlier.max() + math.log(factor)):
            return _move_at(logarithms, index, index)
    return None


def _onset(values: Array, span: int, noise: float, least: float) -> int:
    """Returns where the rise began that has reached the last value.

    This is CUSUM's estimate, with a baseline of `span`.
    """
    onset = len(values) - 1
    slack = max(noise, least)
    while onset > 1:
        baseline = values[max(onset - span, 0) : onset]
        level = np.median(baseline)
        backwards = (baseline - level)[:0:-1]
        sums = np.cumsum(backwards - slack)
        count = int(sums.argmax()) + 1
        needed = max(_ONSET_ERRORS * noise * math.sqrt(count), _ONSET_OF_NEXT * (values[onset] - level))
        if sums[count - 1] <= 0 or backwards[:count].sum() <= needed:
            break
        onset -= count
    return onset


def earliest(*moves: Move | None) -> Move | None:
    """Returns the earliest of several signs of one move."""
    found = [move for move in moves if move]
    if not found:
        return None
    first = min(found, key=lambda move: move.step)
    return Move(first.last_normal, first.step, min(move.clear for move in found))


def rolling_median(values: Array, width: int) -> Array:
    if len(values) < width:
        return values[:0]
    windows = sliding_window_view(values, width)
    starts = range(0, len(windows), _WINDOWS_AT_ONCE)
    return np.concatenate([np.median(windows[start : start + _WINDOWS_AT_ONCE], 1) for start in starts])


def _lasting_low(values: Array) -> Array:
    """Returns each value, or the median from it on if that is lower. So a high result is a rise that lasts."""
    padded = np.concatenate([values, np.repeat(values[-1:], LASTING - 1)])
    return np.minimum(values, rolling_median(padded, LASTING))


def _around(curve: Curve, turn: Move) -> Curve:
    at_turn = curve.count_before(turn.step)
    near = curve[max(at_turn - _LOOK_BACK, 0) : at_turn + _LOOK_AHEAD]
    return Curve(near.steps, near.values.astype(float))


def _move_at(curve: Curve, onset: int, clear: int) -> Move:
    last_normal = curve.steps[onset - 1] if onset else curve.steps[0] - 1
    return Move(int(last_normal), int(curve.steps[onset]), int(curve.steps[clear]))


def _last_true(flags: Array) -> int:
    return len(flags) - 1 - int(flags[::-1].argmax())


def _slope(values: Array) -> float:
    half = len(values) // 2
    return float(np.median(values[-half:]) - np.median(values[:half])) / (len(values) - half)


def _noise(values: Array) -> float:
    """Returns the standard deviation of one step about a slow trend.

    The largest changes may be the move, and are left out.
    """
    changes = np.diff(values.astype(float))
    sizes = np.sort(np.abs(changes - np.median(changes)))
    return _STEP_TO_SIGMA * float(sizes[: len(sizes) - 1 - len(sizes) // _BASELINE].mean())
