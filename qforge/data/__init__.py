"""Calibration and evaluation data: archives of images or arrays, streamed as samples."""

from qforge.data.calibration import open_calibration, open_spare
from qforge.data.evaluation import open_evaluation
from qforge.data.fitting import Geometry
from qforge.data.objects.truth import GroundTruth
from qforge.data.sample_dir import open_sample_dir
from qforge.data.samples import SampleSet

__all__ = [
    "Geometry",
    "GroundTruth",
    "SampleSet",
    "open_calibration",
    "open_evaluation",
    "open_sample_dir",
    "open_spare",
]
