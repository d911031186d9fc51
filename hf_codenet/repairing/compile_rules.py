"""Candidates for the compile errors that one token of the model cannot fix."""

import re
from collections.abc import Iterator

import numpy as np
from rapidfuzz.distance import OSA

from hf_codenet.checking.choices import is_near_spelling
from hf_codenet.checking.edits import Edit, Splice, is_operand_end
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.compiler import Compilation, Diagnostic, FixIt, decode_text, encode_text
from hf_codenet.repairing.syntax import (
    TYPE_KEYWORDS,
    build_line_insertion,
    find_closing_bracket,
    is_name,
    iter_declarators,
    iter_formatted_arguments,
)
from hf_codenet.repairing.versions import Candidate, Change

_HEADER_NAMES = {
    "stdio": "EOF FILE fgets fopen fprintf getchar printf putchar puts scanf sprintf stderr stdin stdout",
    "stdlib": "EXIT_FAILURE EXIT_SUCCESS NULL abs atoi calloc exit free malloc qsort rand realloc size_t",
    "string": "memcpy memset strcat strchr strcmp strcpy strlen strncmp strncpy strstr strtok",
    "math": "M_PI ceil cos exp fabs floor log log10 pow round sin sqrt tan",
    "ctype": "isalnum isalpha isdigit islower isspace isupper tolower toupper",
    "limits": "CHAR_BIT INT_MAX INT_MIN LLONG_MAX LLONG_MIN LONG_MAX LONG_MIN UINT_MAX",
    "float": "DBL_EPSILON DBL_MAX DBL_MIN FLT_MAX FLT_MIN",
    "stdbool": "bool false true",
    "stdint": "int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t",
    "assert": "assert",
    "time": "clock time time_t",
}
_HEADER_BY_NAME = {name: header for header, names in _HEADER_NAMES.items() for name in names.split()}
_TYPE_BY_CONVERSION = {
    "f": "float",
    "lf": "double",
    "c": "char",
    "s": "char",
    "ld": "long",
    "lld": "long long",
}
_UNDECLARED = re.compile(
    r"'(\w+)' undeclared"
    r"|(?:undeclared identifier|unknown type name|(?:declaration of|undeclared) .*function) '(\w+)'"
)
_UNUSED = re.compile(r"unused variable '(\w+)'")
_SPLIT_OPERATORS = {"=<": "<=", "=>": ">=", "=!": "!=", "<>": "!="} | {f"{c}=": f"{c}=" for c in "<>=!+-*/"}
_SPLIT_OPERATORS |= {c * 2: c * 2 for c in "&|+-"}
_TYPOGRAPHIC_CHARACTERS = str.maketrans("\u201c\u201d\u2018\u2019\u2013\u2212\uff1b\uff0c\xa0", "\"\"''--;, ")
_MAX_DELETED_COUNT = 3


def find_undeclared_name(error: Diagnostic) -> str:
    match = _UNDECLARED.search(error.message)
    return "".join(match.groups("")) if match else ""


def iter_rule_candidates(
    source: LexedSource, compilation: Compilation, error: Diagnostic
) -> Iterator[Candidate]:
    indices = source.get_line_indices(error.line)
    for fix_it in compilation.iter_fix_its():
        is_header = fix_it.text.startswith("#include")
        if (
            not is_header
            and abs(fix_it.start[0] - error.line) <= 1
            and (change := _convert_fix_it(source, fix_it))
        ):
            yield Candidate(2.5, [change])
    if name := find_undeclared_name(error):
        yield from _iter_declarations(source, name, indices, compilation.log)
        yield from _iter_renamings(source, name)
    if match := _UNUSED.search(error.message):
        yield from _iter_unused_removals(source, match[1], indices)
    if indices and source.get_directive(indices[0]) == "include":
        yield from _iter_include_fixes(source, indices)
    if (
        re.search(r"end of non-void function|should return a value|does not return a value", error.message)
        and indices
    ):
        indentation = source.get_indentation(max(indices[-1] - 1, 0))
        yield Candidate(2.0, [build_line_insertion(source, indices[-1], "return 0;", indentation)])
    yield from _iter_line_fixes(source, error.line)
    for index in indices:
        yield from _iter_token_fixes(source, index, indices)


def _convert_fix_it(source: LexedSource, fix_it: FixIt) -> Change | None:
    offsets = []
    for line, column in (fix_it.start, fix_it.end):
        if not 1 <= line <= len(source.line_index):
            return None
        prefix = decode_text(encode_text(source.line_index.get_text(line))[: column - 1])
        offsets.append(source.line_index.start_offsets[line - 1] + len(prefix))
    first, end = np.searchsorted(source.end_offsets, offsets, side="right").tolist()
    if first < len(source) and (start := source.get_span(first)[0]) < offsets[0]:  # inside a format string
        return Change(
            first,
            1,
            source.text[start : offsets[0]]
            + fix_it.text
            + source.text[offsets[1] : source.get_span(first)[1]],
        )
    return Change(first, end - first, fix_it.text.strip()) if end > first or fix_it.text.strip() else None


def _iter_declarations(source: LexedSource, name: str, line_indices: range, log: str) -> Iterator[Candidate]:
    suggested = re.search(
        rf"'{name}' is defined in header '<(\w+)\.h>|<(\w+)\.h>[^\n]*declaration (?:for|of) '{name}'", log
    )
    if header := _HEADER_BY_NAME.get(name) or (suggested and "".join(suggested.groups(""))):
        includes = [
            indices for indices in source.directives if source.get_directive_name(indices) == "include"
        ]
        yield Candidate(
            0.2,
            [
                build_line_insertion(
                    source, includes[0].start if includes else 0, f"#include <{header}.h>", ""
                )
            ],
        )
    uses = [index for index in line_indices if source.lexemes[index] == name]
    if not uses or source.get_lexeme(uses[0] + 1) == "(":
        return
    index, type_name = uses[0], _infer_type(source, name)
    declarator = f"{name}[1000]" if source.get_lexeme(index + 1) == "[" else name
    # A name that is used once, or never assigned, is more probably another name, misspelt.
    is_written = any(
        lexeme == name and (source.get_lexeme(i + 1) in ("=", "[") or source.get_lexeme(i - 1) == "&")
        for i, lexeme in enumerate(source.lexemes)
    )
    cost = 1.0 + 1.5 * (source.counts[name] == 1) + 3.0 * (not is_written) + 2.0 * (declarator != name)
    if source.get_lexeme(index - 2) == "for" and source.get_lexeme(index + 1) == "=":
        yield Candidate(cost + 0.5, [Change(index, 0, type_name)])
    blocks = list(_iter_enclosing_blocks(source, index))
    if not blocks:
        return
    for declared in iter_declarators(source):
        has_type = " ".join(source.lexemes[i] for i in declared.type_indices) == type_name
        if (
            has_type
            and declared.end_index < index
            and source.find_opening_bracket(declared.name_index, "{") == blocks[-1]
        ):
            yield Candidate(
                cost, [Change(declared.end_index, 0, f",{' ' * (', ' in source.text)}{declarator}")]
            )
            break
    yield Candidate(cost + 0.7, [build_line_insertion(source, blocks[-1] + 1, f"{type_name} {declarator};")])


def _iter_enclosing_blocks(source: LexedSource, index: int) -> Iterator[int]:
    while (opening := source.find_opening_bracket(index, "{")) is not None:
        yield (index := opening)


def _infer_type(source: LexedSource, name: str) -> str:
    """Use the conversion that reads or prints the name, or else the type of a value assigned to it."""
    for _, conversion, argument in iter_formatted_arguments(source):
        if argument and name in (source.lexemes[argument.start], source.get_lexeme(argument.start + 1)):
            return _TYPE_BY_CONVERSION.get(conversion["type"], "int")
    types = {
        source.lexemes[d.name_index]: source.lexemes[d.type_indices[-1]] for d in iter_declarators(source)
    }
    for index, lexeme in enumerate(source.lexemes):
        if lexeme == name and source.get_lexeme(index + 1) == "=":
            value = [source.lexemes[i] for i in source.get_line_indices(source.lines[index]) if i > index]
            return next((types[v] for v in value if types.get(v) in ("float", "double")), "int")
    return "int"


def _iter_renamings(source: LexedSource, name: str) -> Iterator[Candidate]:
    """Give every use of an undeclared name the spelling of a similar one."""
    indices = [index for index, lexeme in enumerate(source.lexemes) if lexeme == name]
    for other in [*filter(is_name, source.counts), *_HEADER_BY_NAME, *TYPE_KEYWORDS]:
        if other != name and is_near_spelling(name, other):
            yield Candidate(1.5 + (len(indices) == 1), [Change(index, 1, other) for index in indices])


def _iter_unused_removals(source: LexedSource, name: str, line_indices: range) -> Iterator[Candidate]:
    for type_indices, index, end_index in iter_declarators(source):
        if index in line_indices and source.lexemes[index] == name:
            end = next(i for i in range(index, end_index + 1) if source.lexemes[i] == "," or i == end_index)
            if end < end_index:
                yield Candidate(0.5, [Change(index, end + 1 - index, "")])
            else:
                start, end = (type_indices.start, end + 1) if index == type_indices.stop else (index - 1, end)
                yield Candidate(0.5, [Change(start, end - start, "")])


def _iter_include_fixes(source: LexedSource, indices: range) -> Iterator[Candidate]:
    name = "".join(source.lexemes[index] for index in indices[2:]).strip('<>";').removesuffix("h").strip(".,")
    header = min(_HEADER_NAMES, key=lambda header: OSA.distance(header, name.lower()))
    if name in ("conio", "windows"):
        yield Candidate(0.5, [Change(indices.start, len(indices), "")])
    elif len(indices) > 2 and OSA.distance(header, name.lower()) <= 2:
        yield Candidate(1.5, [Change(indices[2], len(indices) - 2, f"<{header}.h>")])


def _iter_line_fixes(source: LexedSource, line: int) -> Iterator[Candidate]:
    """Characters that break the lexing of a line: typographic ones, and a missing quote."""
    if not 1 <= line <= len(source.line_index):
        return
    text, line_start = source.line_index.get_text(line), source.line_index.start_offsets[line - 1]

    def build_edit(column: int, found: str, expected: str) -> Edit:
        start, end = line_start + column, line_start + column + len(found)
        return Edit(
            line, column + 1, found, expected, start, end, "in this line", Splice(start, end, expected)
        )

    plain_text = text.translate(_TYPOGRAPHIC_CHARACTERS)
    if plain_text != text:
        yield Candidate(
            0.5, [build_edit(i, *pair) for i, pair in enumerate(zip(text, plain_text)) if len(set(pair)) > 1]
        )
    for match in re.finditer(r"[@`]|\\(?![\"'\\0abnrtv]|$)", text):
        yield Candidate(3.0, [build_edit(match.start(), match[0], "")])
    for quote in "\"'":
        if len(re.findall(rf"(?<!\\){quote}", text)) % 2:
            gaps = re.finditer(r"(?<=\()|(?=,\s*[&\w])|(?=\)\s*;)|(?<='.)", text)
            for rank, match in enumerate(gaps):
                yield Candidate(1.5 + 0.1 * rank + (quote == "'"), [build_edit(match.start(), "", quote)])
    if unquoted := re.search(r"(?:printf|scanf)\s*\(\s*((?:%|\\n)[^\",]*?)\s*(?:,|\)\s*;)", text):
        yield Candidate(1.0, [build_edit(unquoted.start(1), unquoted[1], f'"{unquoted[1]}"')])


def _iter_token_fixes(source: LexedSource, index: int, line_indices: range) -> Iterator[Candidate]:
    lexeme, following = source.lexemes[index], source.get_lexeme(index + 1)
    if operator := _SPLIT_OPERATORS.get(lexeme + following):
        yield Candidate(0.7, [Change(index, 2, operator)])
    if lexeme == "''":
        yield Candidate(0.7, [Change(index, 1, "' '")])
    if (product := re.fullmatch(r"([\d.]+)([a-zA-Z]\w*)", lexeme)) and not re.fullmatch(
        r"(?i)[ulf]+|[xe].+", product[2]
    ):
        factors = [product[2]] if product[2] in source.counts else list(product[2])
        yield Candidate(0.7, [Change(index, 1, "*".join([product[1], *factors]))])
    if lexeme == "^" and following == "2" and is_name(source.get_lexeme(index - 1)):
        yield Candidate(1.0, [Change(index, 1, "*"), Change(index + 1, 1, source.lexemes[index - 1])])
    if lexeme in ("if", "while", "switch", "for", "printf", "scanf") and following != "(":
        end = line_indices.stop - (source.lexemes[line_indices[-1]] in "{;")
        yield Candidate(1.5, [Change(index + 1, 0, "("), Change(end, 0, ")")])
    if lexeme in "([{" and (closing := find_closing_bracket(source, index)) and closing in line_indices:
        yield from _iter_bracket_pair_fixes(source, index, closing, line_indices)
    for count in range(2, _MAX_DELETED_COUNT + 1):
        deleted = source.lexemes[index : index + count]
        is_balanced = sum(map(deleted.count, "([{")) == sum(map(deleted.count, ")]}"))
        if index + count <= line_indices.stop and is_balanced and not set(deleted) & set(";{}"):
            is_empty_pair = deleted in (["[", "]"], ["(", ")"])
            yield Candidate(2.5 if is_empty_pair else 5.0 + count, [Change(index, count, "")])


def _iter_bracket_pair_fixes(
    source: LexedSource, index: int, closing: int, line_indices: range
) -> Iterator[Candidate]:
    previous = source.get_lexeme(index - 1)
    if previous in ("if", "while") and source.get_lexeme(closing + 1) in (
        "&&",
        "||",
        "==",
        "!=",
        "<",
        ">",
        "<=",
        ">=",
    ):
        end = line_indices.stop - (source.lexemes[line_indices[-1]] == "{")
        yield Candidate(1.0, [Change(index, 0, "("), Change(end, 0, ")")])
    for pair in ("()", "[]"):
        if pair[0] != source.lexemes[index]:
            cost = 4.5 if is_operand_end(previous) or pair == "()" else 7.0
            yield Candidate(cost, [Change(index, 1, pair[0]), Change(closing, 1, pair[1])])
