from gpucore.cli import run

run()
