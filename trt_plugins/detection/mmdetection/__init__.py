"""MMDetection's models. Nothing here imports MMDetection but `loading.py`."""
