"""Running each measurement in its own process, and printing it with its speedup over the DiffSynth reference."""

import multiprocessing
import pkgutil
import sys
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from benchmarks.jobs import AGREEMENT, JOBS
from benchmarks.measurement import BenchmarkConfig, Measurement

Result = dict[str, Any]  # a job's entry in the JSON report
MAX_PRINTED_KERNELS = 12


def run_jobs(
    bench: BenchmarkConfig, job_names: list[str], matmul_flops: float, profile: bool
) -> Iterator[tuple[str, Result]]:
    """Yield the name and result of each reference measurement that the jobs need, and then of each job.

    A failure, such as running out of memory, gives a result with an "error" key, and the other jobs still run.
    """
    print(f"\n{bench.label}, batch {bench.batch_size}.")
    print("Seconds per clip, solver step (sample), frame (interactive) or stall (checkpoint).")
    print(f"{'':26}{'seconds':>9}{'peak GiB':>10}{'MFU':>11}{'1st step':>10}  times as fast as DiffSynth's")

    references: dict[str, Measurement] = {}
    for name, outcome in _measure_references(bench, job_names).items():
        if isinstance(outcome, Measurement):
            references[name] = outcome
            result = _report_measurement(f"DiffSynth {name}", outcome, matmul_flops, speedups={})
        else:
            result = _report_failure(f"DiffSynth {name}", outcome)
        yield f"diffsynth_{name}", result

    for name in job_names:
        try:
            if name == AGREEMENT:
                result = _run_agreement_job(bench)
            else:
                result = _run_timed_job(name, bench, references, matmul_flops, profile)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            result = _report_failure(name, repr(error))
        finally:
            bench.checkpoint.unlink(missing_ok=True)  # it is as large as the backbone
        yield name, result


def run_in_subprocess(function_name: str, *arguments: Any) -> Any:
    """Call `module:function` in a new process, which starts cold like a command and frees all its memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call_by_name, function_name, *arguments).result()


def call_by_name(function_name: str, *arguments: Any) -> Any:
    """Call `module:function`. What it prints goes to standard error, which leaves standard output to the report."""
    with redirect_stdout(sys.stderr):
        return pkgutil.resolve_name(function_name)(*arguments)


def _measure_references(bench: BenchmarkConfig, job_names: list[str]) -> dict[str, Measurement | str]:
    """Return each reference measurement that the jobs are compared with, or its error message."""
    jobs = [JOBS[name] for name in job_names if name in JOBS]
    reference_names = list(dict.fromkeys(name for job in jobs for name in job.references))
    if not reference_names:
        return {}
    try:
        return run_in_subprocess("benchmarks.reference:measure_references", bench, reference_names)
    except Exception as error:  # the models did not load, or the process was killed
        traceback.print_exc()
        return dict.fromkeys(reference_names, repr(error))


def _run_timed_job(
    name: str, bench: BenchmarkConfig, references: dict[str, Measurement], matmul_flops: float, profile: bool
) -> Result:
    job = JOBS[name]
    if job.setup_function:
        run_in_subprocess(f"benchmarks.setup:{job.setup_function}", bench)
    function_name = f"benchmarks.ours:{job.function}"
    measurement = run_in_subprocess(function_name, replace(bench, launch_time=time.time()), *job.arguments)
    if job.flops_reference in references:
        measurement.flops = references[job.flops_reference].flops
    speedups = {
        reference_name: references[reference_name].seconds / measurement.seconds
        for reference_name in job.references
        if reference_name in references
    }
    result = _report_measurement(name, measurement, matmul_flops, speedups)

    if profile:  # in a second run, since the profiler slows it
        time_fractions = run_in_subprocess(
            "benchmarks.instrument:profile_kernels", job.profiled_method, function_name, bench, *job.arguments
        )
        _print_profile(time_fractions)
        result["profile"] = time_fractions
    return result


def _run_agreement_job(bench: BenchmarkConfig) -> Result:
    errors = run_in_subprocess("benchmarks.agreement:measure_agreement", bench)
    for quantity, error in errors.items():
        print(f"Error of {quantity} against float32: ours {error['ours']:.4f}, DiffSynth's {error['peer']:.4f}")
    return errors


def _report_measurement(
    label: str, measurement: Measurement, matmul_flops: float, speedups: dict[str, float]
) -> Result:
    """Print a row of the table, and return its entry in the report."""
    mfu = None
    if measurement.flops is not None:
        mfu = measurement.flops / measurement.seconds / matmul_flops
    cells = [
        _format_cell(measurement.seconds, ".4f", width=9),
        _format_cell(measurement.peak_gib, ".1f", width=10),
        _format_cell(mfu, ".0%", width=11),
        _format_cell(measurement.first_step_seconds, ".0f", width=10),
    ]
    notes = [f"{name} {speedup:.2f}x" for name, speedup in speedups.items()]
    notes += [f"{name}={value:.4f}" for name, value in measurement.details.items()]
    print(f"{label:26}{''.join(cells)}  {', '.join(notes)}", flush=True)
    return asdict(measurement) | {"mfu": mfu, "ratios": speedups}


def _report_failure(label: str, cause: str) -> Result:
    print(f"{label:26}failed; the cause is on standard error", flush=True)
    return {"error": cause}


def _print_profile(time_fractions: dict[str, float]) -> None:
    rows = list(islice(time_fractions.items(), MAX_PRINTED_KERNELS))
    rows.append(("no kernel", 1 - sum(time_fractions.values())))
    for kernel, fraction in rows:
        print(f"{fraction:35.1%}  {kernel:.80}")


def _format_cell(value: float | None, format_spec: str, width: int) -> str:
    text = "" if value is None else format(value, format_spec)
    return text.rjust(width)
