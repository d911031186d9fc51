"""The same as `hf-codenet evaluate`."""

import sys

from hf_codenet.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
