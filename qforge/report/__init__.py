"""Shows builds to people: the console, TensorBoard, `report.html` and `qforge compare`."""
