"""The same as `hf-codenet push`."""

import sys

from hf_codenet.cli import main

if __name__ == "__main__":
    main(["push", *sys.argv[1:]])
