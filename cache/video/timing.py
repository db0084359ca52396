"""Recovering a video's frame rate and capture times from timestamps that containers and remuxing have rounded.

A frame's period index is the index that it would have if no frame had been dropped.
"""

from dataclasses import dataclass

import numpy as np

MILLISECOND = 1e-3  # Matroska and FLV round to it, and a remux keeps their rounding in a finer time base
EPSILON_SECONDS = 1e-9  # covers floating-point error in comparisons of times
EXACT_RATE_ERROR_SECONDS = 1e-7  # a rate with a smaller error reproduces the timestamps exactly
MAX_JITTER_PERIODS = 0.6  # the spread between the earliest and the latest frame of a constant-rate capture
MAX_PAUSE_SECONDS = 3.0  # a longer interval between two frames is a gap, which starts a new scene
MAX_RATE_DEVIATION = 0.05  # of a candidate rate, relative to the measured rate
REGULAR_INTERVAL_TOLERANCE = 0.4  # relative to the median interval
MAX_SINGLE_DROP_PERIODS = 2 + REGULAR_INTERVAL_TOLERANCE  # the interval that one dropped frame leaves
MAX_MEAN_INTERVAL_DEVIATION = 0.01  # of the regular intervals' mean, relative to the mean of all intervals
WHOLE_PERIOD_TOLERANCE = 0.3  # periods by which an interval may differ from an integer count
MIN_CONFORMING_FRACTION = 0.95  # of the intervals


@dataclass(frozen=True)
class Timing:
    times: np.ndarray  # [frames] seconds since the first frame
    rate: float  # frames per second
    is_steady: bool = True  # the rate is constant, apart from gaps and rare dropped frames
    rounding: float = 0.0  # seconds by which `times` may be late
    period_indices: np.ndarray | None = None  # [frames] period indices, or None if they cannot be determined
    has_jitter: bool = False  # the rate is constant, but each frame is slightly early or late

    @property
    def scheduled_times(self) -> np.ndarray:
        """The times [frames] without jitter, which would otherwise affect which frames resampling selects."""
        if self.has_jitter and self.period_indices is not None:
            return self.period_indices / self.rate
        return self.times


def measure_timing(timestamps: np.ndarray, time_base: float, nominal_rate: float) -> Timing:
    """Classify a video as constant-rate, constant-rate with jitter, or variable-rate, and return its timing.

    `timestamps` ascend, in units of `time_base` seconds. `nominal_rate` is the header's rate, or 0 if it has none.
    """
    times = (timestamps - timestamps[0]) * time_base
    intervals = np.diff(times)
    if len(intervals) == 0:
        return Timing(times, nominal_rate or 1.0)

    median_interval = np.sort(intervals)[len(intervals) // 2]
    is_regular = np.abs(intervals - median_interval) < REGULAR_INTERVAL_TOLERANCE * median_interval
    regular_intervals = intervals[is_regular]
    non_gap_intervals = intervals[intervals <= max(MAX_PAUSE_SECONDS, median_interval)]
    is_steady = _is_rate_steady(regular_intervals, non_gap_intervals, median_interval)

    periods_per_interval = intervals / regular_intervals.mean()
    period_indices = np.append(0, np.rint(periods_per_interval).astype(np.int64).cumsum())
    # A remux from milliseconds to a finer time base rounds a second time.
    remux_rounding = time_base if time_base < MILLISECOND else 0.0

    constant_rate = _find_constant_rate(times, period_indices, nominal_rate, MILLISECOND + remux_rounding)
    if constant_rate:
        period_indices = np.rint(times * constant_rate).astype(np.int64)
        return Timing(period_indices / constant_rate, constant_rate, is_steady, period_indices=period_indices)

    jittered_rate = _find_jittered_rate(times, period_indices)
    if jittered_rate is not None:
        return Timing(times, jittered_rate, is_steady, period_indices=period_indices, has_jitter=True)

    distance_to_milliseconds = np.abs(times - times.round(3)).max()
    is_rounded = time_base <= MILLISECOND and distance_to_milliseconds <= remux_rounding + EPSILON_SECONDS
    return Timing(
        times,
        rate=float(1 / non_gap_intervals.mean()),
        is_steady=is_steady,
        rounding=MILLISECOND / 2 + remux_rounding if is_rounded else 0.0,
        period_indices=period_indices if _are_whole_periods(periods_per_interval) else None,
    )


def _is_rate_steady(regular_intervals: np.ndarray, non_gap_intervals: np.ndarray, median_interval: float) -> bool:
    """Return whether nearly all intervals are regular, or at most one frame was dropped."""
    is_mostly_regular = len(regular_intervals) >= MIN_CONFORMING_FRACTION * len(non_gap_intervals)
    mean_deviation = abs(regular_intervals.mean() / non_gap_intervals.mean() - 1)
    if is_mostly_regular and mean_deviation <= MAX_MEAN_INTERVAL_DEVIATION:
        return True
    irregular_count = len(non_gap_intervals) - len(regular_intervals)
    return bool(irregular_count <= 1 and non_gap_intervals.max() < MAX_SINGLE_DROP_PERIODS * median_interval)


def _are_whole_periods(periods_per_interval: np.ndarray) -> bool:
    """Return whether nearly every interval lasts a positive integer number of periods."""
    is_near_integer = np.abs(periods_per_interval - np.rint(periods_per_interval)) < WHOLE_PERIOD_TOLERANCE
    is_whole = is_near_integer & (periods_per_interval > 0.5)
    return bool(is_whole.mean() >= MIN_CONFORMING_FRACTION)


def _find_constant_rate(
    times: np.ndarray, period_indices: np.ndarray, nominal_rate: float, tolerance_seconds: float
) -> float | None:
    """Return a rate whose frame times equal `times` up to rounding, or None. Frames may have been dropped."""
    measured_rate = period_indices[-1] / times[-1]

    def compute_error_seconds(rate: float) -> float:
        indices = np.rint(times * rate)  # `period_indices`, a running sum, may miscount a long gap
        is_plausible = abs(rate / measured_rate - 1) < MAX_RATE_DEVIATION and np.diff(indices).min() > 0
        if not is_plausible:
            return np.inf
        return float(np.ptp(times - indices / rate))

    if compute_error_seconds(nominal_rate) < EXACT_RATE_ERROR_SECONDS:
        return nominal_rate
    # A remuxed file's nominal rate may itself be estimated from rounded times, so standard rates come first.
    standard_rates = sorted(_list_standard_rates(times, period_indices, measured_rate), key=compute_error_seconds)
    for rate in [*standard_rates, nominal_rate]:
        if compute_error_seconds(rate) <= tolerance_seconds + EPSILON_SECONDS:
            return rate
    return None


def _find_jittered_rate(times: np.ndarray, period_indices: np.ndarray) -> float | None:
    """Return a rate whose frame times equal `times` up to MAX_JITTER_PERIODS, or None."""
    fitted_period = np.polyfit(period_indices, times, 1)[0]
    fitted_rate = 1 / fitted_period
    has_distinct_periods = np.diff(period_indices).min() > 0
    for rate in [*_list_standard_rates(times, period_indices, fitted_rate), fitted_rate]:
        if has_distinct_periods and _measure_jitter(times, period_indices, rate) < MAX_JITTER_PERIODS:
            return float(rate)
    return None


def _list_standard_rates(times: np.ndarray, period_indices: np.ndarray, measured_rate: float) -> list[float]:
    """Return the integer rate and the NTSC rate nearest to `measured_rate`, the one with less jitter first."""
    integer_rate = float(round(measured_rate))
    ntsc_rate = round(measured_rate * 1.001) * 1000 / 1001
    rates = [rate for rate in (integer_rate, ntsc_rate) if rate != 0]
    return sorted(rates, key=lambda rate: _measure_jitter(times, period_indices, rate))


def _measure_jitter(times: np.ndarray, period_indices: np.ndarray, rate: float) -> float:
    """Return the spread of the frames' offsets from a constant `rate`, in periods."""
    return float(np.ptp(times * rate - period_indices))
