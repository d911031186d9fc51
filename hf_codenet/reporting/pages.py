"""An HTML report's files: an index, and a directory of pages. Only an earlier report's files are replaced."""

import base64
import hashlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from hf_codenet.errors import UserError, sanitize_line
from hf_codenet.files import write_atomically
from hf_codenet.reporting.text import format_count

_PAGE_NAME = re.compile(r"source-\d+\.html")
_SCRIPT = (Path(__file__).parent / "navigation.js").read_text()
# The start of every page that any version has written.
_SIGNATURE = re.compile(
    rb'<!doctype html>\s+<html lang="en">\s+<meta charset="utf-8">\s+<meta name="viewport"[^>]*>\s+'
    rb"<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'"
)


class PageSet:
    """Pages wait in a temporary directory until `publish`, so a failed run leaves the last report intact."""

    def __init__(self, path: Path, template_name: str, **variables: Any) -> None:
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
            raise UserError(f"`html` ({path}) must name an .html file")
        self._path = path
        self._page_directory = path.with_name(f"{path.stem}_files")
        self._temporary_directory = tempfile.TemporaryDirectory()
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
        )
        environment.filters |= {"count": format_count, "line": sanitize_line}
        environment.globals |= {
            "script": Markup(_SCRIPT),
            "script_hash": base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
            "page_url_prefix": f"{quote(self._page_directory.name, errors='surrogateescape')}/source-",
            **variables,
        }
        self._template = environment.get_template(template_name)

    def add_page(self, page_number: int, **variables: Any) -> None:
        index_url = f"../{quote(self._path.name, errors='surrogateescape')}"
        path = Path(self._temporary_directory.name, f"source-{page_number}.html")
        self._render(path, index_url=index_url, **variables)

    def publish(self, **index_variables: Any) -> None:
        pages = {
            self._page_directory / page.name: page for page in Path(self._temporary_directory.name).iterdir()
        }
        for target in (self._path, *pages):
            is_empty = target.is_file() and not target.stat().st_size  # as from mktemp
            if (target.exists() or target.is_symlink()) and not (is_empty or _is_report_page(target)):
                raise UserError(f"{target} is not from an earlier report; move it, or choose another `html`")
        try:
            for path in self._page_directory.glob("source-*.html"):
                if _PAGE_NAME.fullmatch(path.name) and _is_report_page(path):
                    path.unlink()
            if pages:
                self._page_directory.mkdir(parents=True, exist_ok=True)
            for target, page in pages.items():
                shutil.copyfile(page, target)
            with write_atomically(self._path) as temporary_path:
                self._render(temporary_path, **index_variables)
        except OSError as error:
            raise UserError(f"cannot write `html` ({self._path}): {error.strerror}") from error

    def close(self) -> None:
        self._temporary_directory.cleanup()

    def _render(self, path: Path, **variables: Any) -> None:
        with path.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(self._template.generate(**variables))


def _is_report_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_SIGNATURE.match(file.read(512)))
