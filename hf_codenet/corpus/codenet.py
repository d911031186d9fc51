"""The notebook's selection of programs, from IBM's full archive or from its mirror on the Hub."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from hf_codenet.corpus.archives import Member
from hf_codenet.corpus.documents import Document, DocumentKind, Location, ReadLog
from hf_codenet.corpus.tables import load_hub_dataset
from hf_codenet.errors import InvalidFileError, UserError
from hf_codenet.sources.decoding import decode_source

CODENET_URLS = [
    f"https://{host}/dax-project-codenet/1.0.0/Project_CodeNet_MLM.tar.gz"
    for host in ("codait-cos-dax.s3.us.cloud-object-storage.appdomain.cloud", "dax-cdn.cdn.appdomain.cloud")
]
MIRROR_REPO_ID = "iNeil77/CodeNet"
MIRROR_CONFIG = "C"
_MIRROR_COLUMNS = ["p_id", "s_id", "status", "code_size", "code"]

CODE_SIZES = range(200, 501)
MAX_PROGRAMS_PER_PROBLEM = 100
SPLIT_PROBLEMS = {"train": range(3418), "test": range(3418, 3637)}
MAX_SPLIT_PROGRAMS = {"train": 50_000, "test": 5_000}

_SUBMISSION_PATH = re.compile(r"(?:^|/)data/(p\d{5})/C/(s\d+)\.c$")
_METADATA_PATH = re.compile(r"(?:^|/)metadata/p\d{5}\.csv$")


class CodeNetSelector:
    """Collects submissions and verdicts in any order, and then selects."""

    def __init__(self, log: ReadLog, encoding: str | None = None) -> None:
        self._log = log
        self._encoding = encoding
        self._candidates: dict[str, dict[str, bytes]] = defaultdict(dict)
        self._accepted_ids: set[str] = set()
        self._has_verdicts = False

    def add_submission(self, problem_id: str, submission_id: str, code: bytes, code_size: int) -> None:
        if code_size in CODE_SIZES:
            self._candidates[problem_id][submission_id] = code
        else:
            self._log.count_skipped("not of 200-500 bytes")

    def add_verdict(self, submission_id: str, status: str | None) -> None:
        self._has_verdicts = True
        if status == "Accepted":
            self._accepted_ids.add(submission_id)

    def consume_member(self, member: Member) -> bool:
        """Read `member` if it belongs to CodeNet's layout, and return whether it does."""
        if match := _SUBMISSION_PATH.search(member.name):
            with member.open() as stream:
                code = stream.read(CODE_SIZES.stop)
            self.add_submission(match[1], match[2], code, len(code))
        elif _METADATA_PATH.search(member.name):
            with io.TextIOWrapper(member.open(), "utf-8-sig", errors="replace", newline="") as text:
                for row in csv.DictReader(text):
                    if row.get("language") == "C":
                        self.add_verdict(row["submission_id"], row.get("status"))
        elif member.name.startswith("Project_CodeNet/"):
            self._log.count_skipped("not a C submission")
        else:
            return False
        return True

    def iter_selected_submissions(self) -> Iterator[Document]:
        """Yield the selection, lowest problem and submission ids first."""
        if self._candidates and not self._has_verdicts:
            self._log.notes.append(
                "metadata/ is absent, so verdicts are unknown and wrong answers are included"
            )
        counts: Counter[str] = Counter()  # by problem and by split
        for problem_id, submissions in sorted(self._candidates.items()):
            problem_number = int(problem_id[1:])
            split = next((name for name, span in SPLIT_PROBLEMS.items() if problem_number in span), None)
            for submission_id, code in sorted(submissions.items()):
                if split is None:
                    self._log.count_skipped("outside the notebook's problems")
                elif self._has_verdicts and submission_id not in self._accepted_ids:
                    self._log.count_skipped("not accepted")
                elif (
                    counts[problem_id] == MAX_PROGRAMS_PER_PROBLEM
                    or counts[split] == MAX_SPLIT_PROGRAMS[split]
                ):
                    self._log.count_skipped("over the notebook's limit for a problem or split")
                else:
                    name = f"{problem_id}/{submission_id}.c"
                    try:
                        text = decode_source(code, name, self._encoding)
                    except InvalidFileError as error:
                        self._log.report_invalid(error)
                        continue
                    counts.update((problem_id, split))
                    location = Location(DocumentKind.CODENET_SUBMISSION, "", label=split)
                    yield Document(name, problem_id, text, True, location)


def read_mirror(revision: str | None, log: ReadLog) -> Iterator[Document]:
    """Apply the selection to the Hub mirror. `datasets` loads data files only, and runs no remote code."""
    selector = CodeNetSelector(log)
    for dataset in load_hub_dataset(MIRROR_REPO_ID, MIRROR_CONFIG, revision).values():
        if missing_columns := set(_MIRROR_COLUMNS) - set(dataset.column_names):
            raise UserError(f"{MIRROR_REPO_ID} lacks the columns {', '.join(sorted(missing_columns))}")
        for batch in dataset.select_columns(_MIRROR_COLUMNS).iter(1_000):
            for problem_id, submission_id, status, size, code in zip(*map(batch.get, _MIRROR_COLUMNS)):
                selector.add_verdict(submission_id, status)
                selector.add_submission(problem_id, submission_id, (code or "").encode(), int(size or 0))
    yield from selector.iter_selected_submissions()
