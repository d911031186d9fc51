"""The dependencies. build_backend.py selects the light install; the other metadata is in pyproject.toml."""

import os

from setuptools import setup

LIGHT_REQUIREMENTS = [
    "filelock>=3.16",
    "huggingface_hub>=1.5",
    "jinja2>=3.1",
    "markupsafe>=2.1",
    "numpy>=2.0",
    "onnxruntime>=1.23",
    "pathspec>=0.12",
    "platformdirs>=4.2",
    "psutil>=6.0",
    "rapidfuzz>=3.9",
    "safetensors>=0.8",
    "tokenizers>=0.23.1,<1",
    "tqdm>=4.66.3",
    "wcwidth>=0.2.13",
]
TRAINING_REQUIREMENTS = [
    "accelerate>=1.12",
    "datasets>=4.8",
    "evaluate>=0.4.6",
    "matplotlib>=3.9",
    "onnx>=1.19",
    "onnxscript>=0.6",
    "pyarrow>=21",
    "requests>=2.32.2",
    "torch>=2.11",
    "transformers>=5.17,<6",
    "urllib3>=2.2",
]

is_light = os.environ.get("HF_CODENET_LIGHT") == "true"
setup(install_requires=LIGHT_REQUIREMENTS + ([] if is_light else TRAINING_REQUIREMENTS))
