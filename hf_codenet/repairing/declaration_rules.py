"""Candidates for names that are undeclared, declared twice or unused, and for missing headers."""

import re
from collections.abc import Iterator

from rapidfuzz.distance import OSA

from hf_codenet.checking.choices import is_near_spelling
from hf_codenet.checking.lexed_source import LexedSource
from hf_codenet.repairing.compiler import Compilation, Diagnostic
from hf_codenet.repairing.syntax import (
    TYPE_KEYWORDS,
    build_line_insertion,
    is_name,
    iter_declarators,
    iter_formatted_arguments,
)
from hf_codenet.repairing.versions import Candidate, Change

DEFAULT_ARRAY_SIZE = "1000"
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
_REDECLARED = re.compile(r"(?:redeclaration of|redefinition of|conflicting types for) '(\w+)'")
_UNUSED = re.compile(r"unused variable '(\w+)'")


def find_undeclared_name(error: Diagnostic) -> str:
    match = _UNDECLARED.search(error.message)
    return "".join(match.groups("")) if match else ""


def iter_declaration_candidates(
    source: LexedSource, compilation: Compilation, error: Diagnostic
) -> Iterator[Candidate]:
    indices = source.get_line_indices(error.line)
    if name := find_undeclared_name(error):
        yield from _iter_declarations(source, name, indices, compilation.log)
        yield from _iter_renamings(source, name)
    if match := _UNUSED.search(error.message):
        yield from _iter_unused_removals(source, match[1], indices)
    if indices and source.get_directive(indices[0]) == "include":
        yield from _iter_include_fixes(source, indices)
    if match := _REDECLARED.search(error.message):
        yield from _iter_redeclaration_fixes(source, match[1], indices)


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
    declarator = f"{name}[{DEFAULT_ARRAY_SIZE}]" if source.get_lexeme(index + 1) == "[" else name
    # A name that is used once, or never assigned, is more probably another name, misspelt.
    is_written = any(
        lexeme == name and (source.get_lexeme(i + 1) == "=" or source.get_lexeme(i - 1) == "&")
        for i, lexeme in enumerate(source.lexemes)
    )
    cost = 0.5 + 2.0 * (source.counts[name] == 1) + 3.5 * (not is_written) + 2.0 * (declarator != name)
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
            yield Candidate(1.0 + (len(indices) == 1), [Change(index, 1, other) for index in indices])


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


def _iter_redeclaration_fixes(source: LexedSource, name: str, line_indices: range) -> Iterator[Candidate]:
    """Remove a declarator, make it an assignment if it has a value, or copy a function's type."""
    for type_indices, index, _ in iter_declarators(source):
        if source.lexemes[index] == name and index <= line_indices.stop:
            if source.get_lexeme(index + 1) != "=":
                own_line = source.get_line_indices(source.lines[index])
                for candidate in _iter_unused_removals(source, name, own_line):
                    yield candidate._replace(cost=1.0 if index in line_indices else 1.3)
            elif index in line_indices:
                yield Candidate(1.0, [Change(type_indices.start, len(type_indices), "")])
    first_index = source.first_indices.get(name, 0)
    for index in line_indices:
        is_function = source.lexemes[index : index + 2] == [name, "("] and 0 < first_index < index
        if is_function and {source.lexemes[index - 1], source.lexemes[first_index - 1]} <= TYPE_KEYWORDS | {
            "void"
        }:
            yield Candidate(0.8, [Change(first_index - 1, 1, source.lexemes[index - 1])])
