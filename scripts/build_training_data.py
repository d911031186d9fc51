"""Assemble the lexeme model's training data from Debian source packages and judge programs.

First download the packages on Debian 12, with a deb-src entry:
    apt-get source --download-only $(python scripts/build_training_data.py --list-packages)

The output directory gets `library/SPLIT/PACKAGE/` with the C files, `packages.json` with each package's
version and licence, and `mixture/SPLIT.jsonl`, which is the `--data` for training.
"""

import argparse
import gzip
import hashlib
import json
import re
import sys
import tarfile
from pathlib import Path, PurePosixPath

import hf_codenet
from hf_codenet.errors import InvalidFileError
from hf_codenet.sources.decoding import decode_source
from hf_codenet.tokenization.lexer import classify_lexeme, lex_class_tokens, lex_lexemes

# The main licence of each upstream project; Debian's copyright files list the exceptions.
PACKAGE_LICENSES = {
    "train": {
        "postgresql-15": "PostgreSQL",
        "sqlite3": "public domain",
        "python3.11": "Python-2.0",
        "ruby3.1": "BSD-2-Clause or Ruby",
        "php8.2": "PHP-3.01",
        "tcl8.6": "TCL",
        "tk8.6": "TCL",
        "openssl": "Apache-2.0",
        "curl": "curl",
        "nginx": "BSD-2-Clause",
        "apache2": "Apache-2.0",
        "apr": "Apache-2.0",
        "redis": "BSD-3-Clause",
        "vim": "Vim",
        "mesa": "MIT",
        "xorg-server": "MIT",
        "libx11": "MIT",
        "openssh": "BSD-style (SSH-OpenSSH)",
        "imagemagick": "ImageMagick",
        "freetype": "FTL",
        "libxml2": "MIT",
        "libjpeg-turbo": "IJG, BSD-3-Clause and Zlib",
        "tiff": "libtiff",
        "libvpx": "BSD-3-Clause",
        "opus": "BSD-3-Clause",
        "libarchive": "BSD-2-Clause",
        "libevent": "BSD-3-Clause",
        "krb5": "MIT",
        "openldap": "OLDAP-2.8",
        "subversion": "Apache-2.0",
        "hdf5": "BSD-style (HDF5)",
        "openvswitch": "Apache-2.0",
        "unbound": "BSD-3-Clause",
        "tor": "BSD-3-Clause",
        "zsh": "MIT-style (Zsh)",
        "ncurses": "X11",
        "net-snmp": "BSD-style (Net-SNMP)",
        "wpa": "BSD-3-Clause",
        "tcpdump": "BSD-3-Clause",
        "libsdl2": "Zlib",
        "mbedtls": "Apache-2.0",
        "cups": "Apache-2.0",
        "leptonlib": "BSD-2-Clause",
        "sundials": "BSD-3-Clause",
        "freerdp2": "Apache-2.0",
    },
    "validation": {"libpng1.6": "libpng-2.0", "memcached": "BSD-3-Clause", "libwebp": "BSD-3-Clause"},
    "test": {
        "zlib": "Zlib",
        "lua5.4": "MIT",
        "tmux": "ISC",
        "libuv1": "MIT",
        "jq": "MIT",
        "lighttpd": "BSD-3-Clause",
    },
}
BENCHMARK_DATASETS = ("itsp", "c-pack-ipas")  # `repair` is measured on these courses
JUDGE_REPEAT_COUNT = 4  # judge programs are then about two fifths of the lexemes
MAX_FILE_BYTES = 1 << 20
MAX_PACKAGE_TOKENS = 2_600_000
MAX_LITERAL_FRACTION = 0.3  # above this, a large file is a data table
# Bundled copies of other projects would put test code into the training split.
BUNDLED_DIRECTORY = re.compile(
    r"deps|(openbsd-)?compat|contrib|third[_-]?party|vendor|external|pkgs|zlib|gzip|lua|oniguruma|libpng|libwebp"
)
GENERATED_NOTICE = re.compile(
    r"(?i)do not (edit|modify)|(auto(matically)?|machine)[- ]?generated"
    r"|generated (by|from|automatically)|made by GNU Bison"
)


def find_upstream_archive(debian_directory, package):
    """Return the package's Debian version and its upstream tarball."""
    (description,) = debian_directory.glob(f"{package}_*.dsc")
    text = description.read_text()
    archive_name = re.search(r"(?m) (\S+\.orig\.tar\.(?:gz|xz|bz2))$", text)[1]
    return re.search(r"(?m)^Version: (\S+)", text)[1], debian_directory / archive_name


def iter_package_sources(archive_path):
    """Yield the path, text and token count of each hand-written C file that belongs to the package."""
    with tarfile.open(archive_path) as archive:
        for member in archive:
            path = PurePosixPath(*PurePosixPath(member.name).parts[1:])
            if not (member.isfile() and path.suffix in (".c", ".h") and member.size < MAX_FILE_BYTES):
                continue
            if any(part.startswith(".") or BUNDLED_DIRECTORY.fullmatch(part.lower()) for part in path.parts):
                continue
            try:
                code = decode_source(archive.extractfile(member).read(), member.name)
            except InvalidFileError:
                continue
            lexemes = lex_lexemes(code)
            literal_count = sum(classify_lexeme(lexeme) in ("number", "string") for lexeme in lexemes)
            is_data_table = len(lexemes) > 2_000 and literal_count > MAX_LITERAL_FRACTION * len(lexemes)
            if lexemes and not is_data_table and not GENERATED_NOTICE.search(code[:2_000]):
                yield path, code, len(lexemes)


def select_package_sources(archive_path):
    """Return a pseudo-random selection of files with at most MAX_PACKAGE_TOKENS tokens, and their count."""
    sources = sorted(iter_package_sources(archive_path), key=lambda s: hashlib.sha256(bytes(s[0])).digest())
    selected, token_count = {}, 0
    for path, code, file_token_count in sources:
        if token_count + file_token_count <= MAX_PACKAGE_TOKENS:
            selected[path] = code
            token_count += file_token_count
    return selected, token_count


def write_row(file, code, problem):
    file.write(json.dumps({"code": code, "problem": problem}) + "\n")


def write_library_split(split, debian_directory, output_directory, mixture_file):
    """Write the split's C files and table rows, and return a record of each package."""
    records = []
    for package, license_name in PACKAGE_LICENSES[split].items():
        version, archive_path = find_upstream_archive(debian_directory, package)
        sources, token_count = select_package_sources(archive_path)
        for path, code in sources.items():
            target = output_directory / "library" / split / package / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(code, encoding="utf-8", newline="")
            write_row(mixture_file, code, package)
        record = {"package": package, "version": version, "license": license_name, "split": split}
        records.append(record | {"tokens": token_count})
        print(f"{split} {package} {version}: {len(sources):,} files, {token_count:,} tokens", file=sys.stderr)
    return records


def write_judge_programs(judge_c, judge_c_raw, mixture_file):
    with gzip.open(judge_c_raw, "rt") as lines:
        rows = list(map(json.loads, lines))
    for row in rows * JUDGE_REPEAT_COUNT:
        if row["dataset"] not in BENCHMARK_DATASETS:
            write_row(mixture_file, row["code"], f"{row['dataset']}/{row['problem']}")

    # judge-c names no data set, so its benchmark problems are recognized by their programs.
    benchmark_rows = (row for row in rows if row["dataset"] in BENCHMARK_DATASETS)
    benchmark_texts = {" ".join(lex_class_tokens(row["code"])) for row in benchmark_rows}
    class_token_rows = hf_codenet.load_corpus(judge_c)["train"].to_list()
    benchmark_problems = {row["group"] for row in class_token_rows if row["text"] in benchmark_texts}
    for row in class_token_rows:
        if row["group"] not in benchmark_problems:
            write_row(mixture_file, row["text"], f"judge-c/{row['group']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    if "--list-packages" in sys.argv:
        print(*(package for packages in PACKAGE_LICENSES.values() for package in packages))
        return
    parser.add_argument("--debian", type=Path, required=True, help="the directory of downloaded packages")
    parser.add_argument("--judge-c", required=True, help="judge-c.tar.gz")
    parser.add_argument("--judge-c-raw", required=True, help="judge-c-raw.jsonl.gz")
    parser.add_argument("--output", type=Path, required=True, help="a new directory")
    arguments = parser.parse_args()

    (arguments.output / "mixture").mkdir(parents=True)
    records = []
    for split in PACKAGE_LICENSES:
        with (arguments.output / "mixture" / f"{split}.jsonl").open("w") as mixture_file:
            records += write_library_split(split, arguments.debian, arguments.output, mixture_file)
            if split == "train":
                write_judge_programs(arguments.judge_c, arguments.judge_c_raw, mixture_file)
    (arguments.output / "packages.json").write_text(json.dumps(records, indent=2) + "\n")


if __name__ == "__main__":
    main()
