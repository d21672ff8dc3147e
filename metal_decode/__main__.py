from metal_decode.cli import main

main(prog_name="metal-decode")
