"""The names, inside an output folder, that more than one stage needs."""

CONTEXT_FILE = "build_context.json"
LOG_FILE = "details.log"
"""Not "build.log", which users often send the console's output to."""
FLOAT_FILE = "frontend/optimized.onnx"
DUMP_FILE = "frontend/optimized_quant.onnx"
QDQ_FILE = "quant/model.qdq.onnx"
CHECKPOINT_FOLDER = ".checkpoint"
CURVES_FOLDER = "tensorboard"
STAGING_FOLDER = ".qforge-staging"
PUBLISHING_FOLDER = ".qforge-publishing"
"""The staging folder's name from the moment that its build has succeeded until all of it has moved."""
PHOTOS_FOLDER = "report_photos"
MOST_PHOTOS = 8


def photo_files(rank: int) -> tuple[str, str]:
    """The file of a photo that the report shows, and that of its overlay."""
    return f"{PHOTOS_FOLDER}/{rank + 1}.jpg", f"{PHOTOS_FOLDER}/{rank + 1}.overlay.png"
