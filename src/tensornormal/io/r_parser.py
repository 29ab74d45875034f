"""Parse an R file with rdata, adding the compression formats and object types that it lacks."""

from compression import bz2, gzip, lzma, zstd
from pathlib import Path
from typing import Any, override

import numpy as np
from rdata.parser import DEFAULT_ALTREP_MAP, RData, RObject, RObjectType, parse_data
from rdata.parser._parser import parse_r_object_info
from rdata.parser._xdr import ParserXDR

DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ\x00": lzma.decompress,
    b"\x28\xb5\x2f\xfd": zstd.decompress,
}
WORKSPACE_HEADER_SIZE = len(b"RDX3\n")
XDR_HEADER = b"X\n"
FLAGS_SIZE = 4  # bytes

# Type codes of R's serialization format, which are the low byte of an object's flags.
PAIRLIST, WEAK_REFERENCE, RAW, BASE_NAMESPACE, PACKAGE, UNBOUND_VALUE = 2, 23, 24, 250, 248, 252
SKIPPED_TYPES = {WEAK_REFERENCE, RAW, BASE_NAMESPACE, PACKAGE, UNBOUND_VALUE}


def parse_r_file(path: Path) -> RData:
    content = path.read_bytes()
    for signature, decompress in DECOMPRESSORS.items():
        if content.startswith(signature):
            content = decompress(content)
            break
    stream = memoryview(content)[WORKSPACE_HEADER_SIZE if content.startswith(b"RD") else 0 :]
    if stream[: len(XDR_HEADER)] != XDR_HEADER:  # saved with ascii=TRUE or xdr=FALSE
        return parse_data(bytes(stream), altrep_constructor_dict=ALTREP_MAP, extension=".rds")
    return _Parser(
        stream[len(XDR_HEADER) :], expand_altrep=True, altrep_constructor_dict=ALTREP_MAP
    ).parse_all()


class _Parser(ParserXDR):
    """A parser that skips the types on which rdata fails. None of them holds numeric data."""

    @override
    def parse_R_object(
        self, reference_list: Any = None, bytecode_rep_list: Any = None, info_int: Any = None
    ) -> RObject:
        references = [] if reference_list is None else reference_list
        if info_int is None:
            type_code = self._peek_type_code()
            if type_code == PAIRLIST:
                return self._parse_pairlist(references, bytecode_rep_list)
            if type_code in SKIPPED_TYPES:
                return self._skip_object(references)
        return super().parse_R_object(references, bytecode_rep_list, info_int)

    def _peek_type_code(self) -> int:
        start = self.file.tell()
        flags = self.file.read(FLAGS_SIZE)
        self.file.seek(start)
        if len(flags) < FLAGS_SIZE:
            raise EOFError("the file is truncated")
        return flags[-1]

    def _parse_pairlist(self, *context: Any) -> RObject:
        """Parse a pairlist iteratively; recursion would limit the object count of a workspace."""
        nodes = []
        while self._peek_type_code() == PAIRLIST:
            info = parse_r_object_info(self.parse_int())
            attributes = self.parse_R_object(*context) if info.attributes else None
            tag = self.parse_R_object(*context) if info.tag else None
            nodes.append((info, attributes, tag, self.parse_R_object(*context)))
        tail = self.parse_R_object(*context)
        for info, attributes, tag, head in reversed(nodes):
            tail = RObject(info, (head, tail), attributes, tag)
        return tail

    def _skip_object(self, references: list[RObject]) -> RObject:
        """Consume an object, and return a NULL placeholder."""
        flags = self.parse_int()
        type_code, info = flags & 0xFF, parse_r_object_info(flags & ~0xFF | RObjectType.NIL.value)
        placeholder = RObject(info, None, None)
        if type_code == RAW:
            self.parse_string(self.parse_int())
        elif type_code == PACKAGE:
            self.parse_int()  # always 0
            self._parse_vector_value(references)
        if type_code in (PACKAGE, WEAK_REFERENCE):
            references.append(placeholder)
        if info.attributes:
            self.parse_R_object(references)
        return placeholder


def _expand_integer_sequence(state: RObject) -> tuple[Any, Any]:
    """Expand an integer sequence. rdata drops the last two elements of one such as 5:1."""
    length, start, step = map(int, state.value)
    values = np.arange(start, start + length * step, step).astype(np.int32)
    return parse_r_object_info(RObjectType.INT.value), values


def _expand_deferred_strings(state: RObject) -> tuple[Any, Any]:
    """Expand R's `as.character` of numbers, keeping NA and 15 digits, which rdata does not."""
    numbers = state.value[0]
    values = np.ma.filled(np.ma.asarray(numbers.value).astype(float), np.nan)
    rounded = RObject(numbers.info, [float(f"{value:.15g}") for value in values], None)
    info, strings = DEFAULT_ALTREP_MAP[b"deferred_string"](
        RObject(state.info, (rounded, state.value[1]), None)
    )
    for index in np.flatnonzero(np.isnan(values)):
        strings[index].value = None
    return info, strings


ALTREP_MAP = {
    **DEFAULT_ALTREP_MAP,
    b"compact_intseq": _expand_integer_sequence,
    b"deferred_string": _expand_deferred_strings,
    b"wrap_list": DEFAULT_ALTREP_MAP[b"wrap_real"],
}
