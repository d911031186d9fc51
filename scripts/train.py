"""The same as `hf-codenet train`."""

import sys

from hf_codenet.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
