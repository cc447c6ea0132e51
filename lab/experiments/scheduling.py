"""Runs the jobs of an experiment concurrently, and starts only those that its budget is likely to cover."""

from collections.abc import Awaitable, Callable, Sequence

from fabula.agents.measures import Measure
from fabula.bus.concurrency import gather_bounded
from fabula.bus.errors import BadInput
from fabula.engine.batch_runner import BatchRunner
from fabula.engine.forecast import Forecast, forecast_from_usage, sum_forecasts
from fabula.lab.experiments.results import StopReason
from fabula.replay.effect import Arm

OnForecast = Callable[[Forecast], None]
_MAX_JOBS_WITH_ERRORS, _MAX_JOBS_WITHOUT_VALUE = 2, 8


def needs_pilot(forecast: Forecast, measure: Measure) -> bool:
    """Return True if only a run can show the cost of the user's code, or whether the user's measure works."""
    return forecast.calls is None or measure.timeout_s is not None


def _is_startup_failure(arm: Arm) -> bool:
    return arm.has_no_calls and bool(arm.program_error)


class JobScheduler[T]:
    """A job is a pair of runs, or a scenario with all its variants, and `list_arms` returns the runs of its result.

    A run that the budget interrupts has no value, and long runs are interrupted more often, which biases a result.
    With `has_pilot`, the first job runs alone. If `forecast` has no number of calls, `on_forecast` then gets one.
    """

    def __init__(
        self,
        runner: BatchRunner,
        list_arms: Callable[[T], Sequence[Arm]],
        forecast: Forecast,
        *,
        job_count: int,
        concurrency: int,
        has_pilot: bool,
        on_forecast: OnForecast | None,
    ) -> None:
        self.results, self.forecast = list[T](), sum_forecasts([forecast], runner.max_calls)
        self.stop_reason: StopReason | None = None
        self._runner, self._list_arms, self._on_forecast = runner, list_arms, on_forecast
        self._job_count, self._concurrency, self._has_pilot = job_count, concurrency, has_pilot
        self._calls_per_job, self._has_value = (forecast.calls or 0) / job_count, False
        if on_forecast:
            on_forecast(self.forecast)

    async def run_jobs(self, jobs: Sequence[Callable[[], Awaitable[T]]]) -> None:
        """Append the results of `jobs` to `results`, in order, unless the budget or failures end the experiment."""
        while jobs and not self.stop_reason:
            if not (batch_size := self._compute_batch_size(len(jobs))):
                self.stop_reason = "budget"
                return
            batch, jobs, initial_calls = jobs[:batch_size], jobs[batch_size:], self._runner.model_calls
            results = await gather_bounded((self._run_job(job) for job in batch), self._concurrency)
            started = [result for items in results for result in items]
            self.results += started
            if len(started) < len(batch):
                self.stop_reason = "budget"
                return
            self._check_first_results()
            if self._runner.is_exhausted and any(
                arm.utility is None for item in started for arm in self._list_arms(item)
            ):
                self.stop_reason = "budget"
            if calls := self._runner.model_calls - initial_calls:  # a resumed experiment's first jobs cost nothing
                self._calls_per_job = calls / len(batch)
            if self.forecast.calls is None and self._has_value:
                self._update_forecast()

    async def _run_job(self, job: Callable[[], Awaitable[T]]) -> list[T]:
        return [] if self._runner.is_exhausted else [await job()]

    def _compute_batch_size(self, job_count: int) -> int:
        if not self._has_value:
            is_pilot = self._has_pilot and len(self.results) < _MAX_JOBS_WITH_ERRORS
            job_count = min(job_count, 1 if is_pilot else max(self._concurrency, _MAX_JOBS_WITHOUT_VALUE))
        if not (max_calls := self._runner.max_calls):
            return job_count
        affordable_count = int((max_calls - self._runner.model_calls) // max(self._calls_per_job, 1))
        # Spend half of what remains at a time, since the estimate of a job's calls may be too low.
        return min(job_count, max(affordable_count // 2, min(affordable_count, 1), not self.results))

    def _check_first_results(self) -> None:
        if self._has_value:
            return
        arms_by_job = list(map(self._list_arms, self.results))
        arms = [arm for job_arms in arms_by_job for arm in job_arms]
        # An arm has the same position in each job.
        columns = zip(*arms_by_job, strict=False)
        if crashed := next((column for column in columns if all(map(_is_startup_failure, column))), None):
            if len(self.results) >= min(_MAX_JOBS_WITH_ERRORS, self._job_count):
                raise BadInput(
                    f"the program fails before its first model call: {crashed[0].program_error} "
                    f"(`fabula show {crashed[0].episode}` has its output)"
                )
            return
        self._has_value = any(
            sum(arm.utility is not None for arm in items) >= min(len(items), 2) for items in arms_by_job
        )
        if all(arm.has_measure_error for arm in arms) and len(self.results) >= _MAX_JOBS_WITH_ERRORS:
            raise BadInput(
                f"`on=`: on every run so far, {arms[0].failure}; correct it, and run again to reuse the calls "
                f"(`fabula show {arms[0].episode}` has one of the runs)"
            )
        if not self._has_value and len(self.results) >= _MAX_JOBS_WITHOUT_VALUE:
            self.stop_reason = "failures"

    def _update_forecast(self) -> None:
        factor = self._job_count / len(self.results)
        run_count = round(factor * sum(len(self._list_arms(result)) for result in self.results))
        forecast = forecast_from_usage(run_count, self._runner.uncached_usages, factor)
        self._calls_per_job = self._calls_per_job or (forecast.calls or 0) / self._job_count
        self.forecast = sum_forecasts([forecast], self._runner.max_calls)
        if self._on_forecast and len(self.results) < self._job_count:
            self._on_forecast(self.forecast)
