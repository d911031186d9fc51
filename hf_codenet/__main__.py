from hf_codenet.cli import main

main()
