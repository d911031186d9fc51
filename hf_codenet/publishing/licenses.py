"""The licence identifiers that the Hub accepts in a model card."""

from difflib import get_close_matches

from hf_codenet.errors import UserError

_LICENSE_LIST_URL = "https://huggingface.co/docs/hub/repositories-licenses"
# That list, without the licences of particular companies' models.
_HUB_LICENSE_IDS = """
    afl-3.0 agpl-3.0 apache-2.0 artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
    bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0
    cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0
    cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0
    cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0 creativeml-openrail-m ecl-2.0 epl-1.0 epl-2.0
    etalab-2.0 eupl-1.1 gfdl gpl gpl-2.0 gpl-3.0 isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr lppl-1.3c mit mpl-2.0
    ms-pl ncsa odbl odc-by ofl-1.1 openrail openrail++ osl-3.0 other pddl postgresql unknown unlicense
    wtfpl zlib
"""


def find_license_id(name: str) -> str | None:
    """Return the Hub's identifier for a spelling such as `Apache 2.0` or `GPL-3.0-only`, if it has one."""
    license_id = "-".join(name.lower().split()).removesuffix("-only")
    return license_id if license_id in _HUB_LICENSE_IDS.split() else None


def normalize_license(name: str) -> str:
    """Like `find_license_id`, but raise `UserError` if there is no identifier."""
    if license_id := find_license_id(name):
        return license_id
    examples = get_close_matches(name.lower(), _HUB_LICENSE_IDS.split()) or ["apache-2.0", "mit"]
    raise UserError(
        f"`license` ({name!r}) must be one of the Hub's identifiers, such as {', '.join(examples)} or other; "
        f"see {_LICENSE_LIST_URL}"
    )
