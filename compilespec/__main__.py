from compilespec.cli.main import main

main(prog_name="compilespec")
