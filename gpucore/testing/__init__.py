"""The backend contract as tests: `pytest --pyargs gpucore.testing --backend NAME`."""
