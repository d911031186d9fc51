"""setuptools, with one more setting: `pip install . --config-settings light=true` builds the light install.

An extra can only add dependencies, and the default install has to be the complete one.
"""

import os
from functools import wraps
from inspect import signature

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403


def pass_light_setting(hook):
    @wraps(hook)
    def run_hook(*arguments, **keywords):
        settings = signature(hook).bind(*arguments, **keywords).arguments.get("config_settings") or {}
        os.environ["HF_CODENET_LIGHT"] = str(settings.get("light", "false")).lower()  # for setup.py
        return hook(*arguments, **keywords)

    return run_hook


build_editable = pass_light_setting(build_meta.build_editable)
build_wheel = pass_light_setting(build_meta.build_wheel)
prepare_metadata_for_build_editable = pass_light_setting(build_meta.prepare_metadata_for_build_editable)
prepare_metadata_for_build_wheel = pass_light_setting(build_meta.prepare_metadata_for_build_wheel)
