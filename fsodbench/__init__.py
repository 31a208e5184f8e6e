"""Benchmark and analyse few-shot object detection.

Public functions load on first use, so scoring and reporting never import torch. `__lazy_modules__`
is unsuitable: before Python 3.15, every submodule would then import the entire package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

_PUBLIC = {
    "fit": "fsodbench.bench.fitting.fit",
    "load_detector": "fsodbench.bench.fitting.detector",
    "export_model": "fsodbench.bench.fitting.export",
    "new_study": "fsodbench.bench.config.new_study",
    "plan_study": "fsodbench.bench.planning.plan",
    "run_plan": "fsodbench.bench.run",
    "run_suite": "fsodbench.bench.suite",
    "forecast": "fsodbench.bench.forecast",
    "run_papers": "fsodbench.bench.papers",
    "study_status": "fsodbench.bench.monitoring.status",
    "disk_use": "fsodbench.bench.monitoring.disk",
    "heatmap": "fsodbench.bench.heatmap",
    "check_method": "fsodbench.methods.conformance",
    "predict_mmdet": "fsodbench.bench.profiling.mmdetection",
    "profile_mmdet": "fsodbench.bench.profiling.mmdetection",
    "convert": "fsodbench.methods.io.convert",
    "profile": "fsodbench.bench.profiling.profile",
    "write_cost_table": "fsodbench.bench.profiling.cost_table",
    "compare": "fsodbench.analysis.compare",
    "compare_files": "fsodbench.analysis.compare",
    "import_detections": "fsodbench.analysis.importing",
    "rescore": "fsodbench.analysis.rescoring",
    "rescore_files": "fsodbench.analysis.rescoring",
    "score": "fsodbench.analysis.scoring",
    "analyse_errors": "fsodbench.analysis.failures.analysis",
    "analyse_study_errors": "fsodbench.bench.diagnosis.study_errors",
    "write_explorer": "fsodbench.reports.explorer.build",
    "check_dataset": "fsodbench.data.check",
    "fetch_dataset": "fsodbench.data.fetch",
    "open_dataset": "fsodbench.data.datasets",
    "read_labels": "fsodbench.data.datasets",
    "load_results": "fsodbench.analysis.storage.results",
    "write_report": "fsodbench.reports.build",
    "export_scores": "fsodbench.reports.export",
    "plot_ap_by_cost": "fsodbench.reports.plots.public",
    "plot_ap_by_setting": "fsodbench.reports.plots.public",
    "plot_ap_by_shots": "fsodbench.reports.plots.public",
    "plot_ap_by_size": "fsodbench.reports.plots.public",
    "plot_error_types": "fsodbench.reports.plots.public",
    "plot_paired_gains": "fsodbench.reports.plots.public",
}
__all__ = list(_PUBLIC)

if TYPE_CHECKING:
    from fsodbench.analysis.compare import compare as compare
    from fsodbench.analysis.compare import compare_files as compare_files
    from fsodbench.analysis.failures.analysis import analyse_errors as analyse_errors
    from fsodbench.analysis.importing import import_detections as import_detections
    from fsodbench.analysis.rescoring import rescore as rescore
    from fsodbench.analysis.rescoring import rescore_files as rescore_files
    from fsodbench.analysis.scoring import score as score
    from fsodbench.analysis.storage.results import load_results as load_results
    from fsodbench.bench.config.new_study import new_study as new_study
    from fsodbench.bench.diagnosis.study_errors import analyse_study_errors as analyse_study_errors
    from fsodbench.bench.fitting.detector import load_detector as load_detector
    from fsodbench.bench.fitting.export import export_model as export_model
    from fsodbench.bench.fitting.fit import fit as fit
    from fsodbench.bench.forecast import forecast as forecast
    from fsodbench.bench.heatmap import heatmap as heatmap
    from fsodbench.bench.monitoring.disk import disk_use as disk_use
    from fsodbench.bench.monitoring.status import study_status as study_status
    from fsodbench.bench.papers import run_papers as run_papers
    from fsodbench.bench.planning.plan import plan_study as plan_study
    from fsodbench.bench.profiling.cost_table import write_cost_table as write_cost_table
    from fsodbench.bench.profiling.mmdetection import predict_mmdet as predict_mmdet
    from fsodbench.bench.profiling.mmdetection import profile_mmdet as profile_mmdet
    from fsodbench.bench.profiling.profile import profile as profile
    from fsodbench.bench.run import run_plan as run_plan
    from fsodbench.bench.suite import run_suite as run_suite
    from fsodbench.data.check import check_dataset as check_dataset
    from fsodbench.data.datasets import open_dataset as open_dataset
    from fsodbench.data.datasets import read_labels as read_labels
    from fsodbench.data.fetch import fetch_dataset as fetch_dataset
    from fsodbench.methods.conformance import check_method as check_method
    from fsodbench.methods.io.convert import convert as convert
    from fsodbench.reports.build import write_report as write_report
    from fsodbench.reports.explorer.build import write_explorer as write_explorer
    from fsodbench.reports.export import export_scores as export_scores
    from fsodbench.reports.plots.public import plot_ap_by_cost as plot_ap_by_cost
    from fsodbench.reports.plots.public import plot_ap_by_setting as plot_ap_by_setting
    from fsodbench.reports.plots.public import plot_ap_by_shots as plot_ap_by_shots
    from fsodbench.reports.plots.public import plot_ap_by_size as plot_ap_by_size
    from fsodbench.reports.plots.public import plot_error_types as plot_error_types
    from fsodbench.reports.plots.public import plot_paired_gains as plot_paired_gains
else:

    def __getattr__(name: str) -> Any:
        if name not in _PUBLIC:
            raise AttributeError(f"module 'fsodbench' has no attribute {name!r}")
        return getattr(import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_PUBLIC})
