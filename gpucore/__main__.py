from gpucore.cli import main

main(prog_name="gpucore")
