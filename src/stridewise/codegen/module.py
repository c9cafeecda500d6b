"""Links compiled kernels and data into one block that runs at any address, with no LLVM and no other linker.

Each kernel stays an object of its own, which the cache keeps. The block refers to nothing outside itself but the
functions of `codegen.system`, through a table of their addresses: ours in `flat` and `coff`, and the system linker's
in `relocatable`.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from stridewise.errors import CodegenError

_PAGE = 4096  # AArch64 forms addresses from pages of this size, so the block must start on one
_MACHINES = {"x86_64": 62, "aarch64": 183}
_HEADER, _SECTION = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQIIQQ")
_SYMBOL, _RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_PROGBITS, _SYMTAB, _STRTAB, _RELA = 1, 2, 3, 4
_WRITE, _ALLOC, _EXECUTE, _INFO_LINK = 1, 2, 4, 0x40
_GLOBAL, _FUNCTION = 0x10, 2

# Kinds of relocation. x86-64's are below 256, and AArch64's above.
_THROUGH_TABLE = {9, 41, 42, 311, 312}  # GOTPCREL, GOTPCRELX, REX_GOTPCRELX; ADR_GOT_PAGE, LD64_GOT_LO12_NC
_RELATIVE = {2, 4, 9, 41, 42, 261}  # PC32, PLT32, the three above; PREL32
_PAGES = {275, 311}  # ADR_PREL_PG_HI21, ADR_GOT_PAGE
_WITHIN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, 312: 3}  # ADD and LDST8 to LDST128, with their shifts
_BRANCHES = {282, 283}  # JUMP26, CALL26

_COFF_HEADER, _COFF_SECTION = struct.Struct("<HHIIIHH"), struct.Struct("<8sIIIIIIHHI")
_COFF_SYMBOL, _COFF_RELOCATION = struct.Struct("<IIIhHBB"), struct.Struct("<IIH")
COFF_START = struct.pack("<HHI", 0x8664, 1, 0)  # x86-64, one section, no date
_COFF_CODE = 0x60700020  # code, to be read and run, on a multiple of 64 bytes
_ADDR64, _COFF_FUNCTION, _EXTERNAL, _STATIC = 1, 0x20, 2, 3


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Reference(NamedTuple):
    place: int
    kind: int
    target: int | str  # an offset in the block, or a symbol
    addend: int


def _patch(block: bytearray, place: int, kind: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", block, place)
    if kind in _RELATIVE:
        word = (target - place) & 0xFFFFFFFF
    elif kind in _PAGES:
        pages = target // _PAGE - place // _PAGE
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _WITHIN_PAGE:
        word |= target % _PAGE >> _WITHIN_PAGE[kind] << 10
    elif kind in _BRANCHES:
        word |= (target - place) >> 2 & 0x3FFFFFF
    else:
        raise CodegenError(f"compiled code has a relocation of kind {kind}, which stridewise cannot link")
    struct.pack_into("<I", block, place, word)


def _append(block: bytearray, data: bytes, alignment: int) -> int:
    block += bytes(-len(block) % max(alignment, 1))
    block += data
    return len(block) - len(data)


class Module:
    """`symbols` are offsets in the block. They never move, so data may hold the offsets of what came before it."""

    def __init__(self, architecture: str, prefix: str = "") -> None:
        """In a system's layer, `prefix` and then the name of an import is the symbol that serves it."""
        self.architecture, self._prefix = architecture, prefix
        self.layers: dict[str, Module] = {}  # by system
        self.symbols: dict[str, int] = {}
        self._block = bytearray()
        self._references: list[_Reference] = []
        self._data: dict[tuple[bytes, int], int] = {}

    def add_data(self, data: bytes, alignment: int = 64) -> int:
        """Its offset. Equal data is stored once."""
        if (data, alignment) not in self._data:
            self._data[data, alignment] = _append(self._block, data, alignment)
        return self._data[data, alignment]

    def add_object(self, code: bytes) -> None:
        """An ELF object of position-independent code and constants."""
        *_, start, _, _, _, _, size, count, _ = _HEADER.unpack_from(code)
        sections = [_Section(*_SECTION.unpack_from(code, start + index * size)) for index in range(count)]

        def content(section: _Section) -> bytes:
            return code[section.offset : section.offset + section.size]

        if any(section.flags & _WRITE for section in sections):
            raise CodegenError("compiled code has writable data, which stridewise cannot link")
        places = {
            index: _append(self._block, content(section), max(section.alignment, 64 if section.flags & _EXECUTE else 1))
            for index, section in enumerate(sections)
            if section.flags & _ALLOC
        }
        table = next(section for section in sections if section.kind == _SYMTAB)
        names = content(sections[table.link])
        targets: list[int | str] = []
        for first, info, _, home, value, _ in _SYMBOL.iter_unpack(content(table)):
            name = names[first : names.index(0, first)].decode()
            targets.append(places[home] + value if home in places else name)
            if home in places and info & _GLOBAL:
                self.symbols[name] = places[home] + value
        for section in sections:
            if section.kind == _RELA and section.info in places:
                for offset, kind, symbol, addend in _RELOCATION.iter_unpack(content(section)):
                    self._references.append(_Reference(places[section.info] + offset, kind, targets[symbol], addend))

    def imports(self) -> set[str]:
        return {str(reference.target) for reference in self._references if reference.kind in _THROUGH_TABLE}

    def served(self) -> dict[str, int]:
        """The offsets of the imports that this layer serves."""
        return {name.removeprefix(self._prefix): offset for name, offset in self.symbols.items()}

    def _with_layer(self, system: str, more: Iterable[bytes] = ()) -> tuple["Module", dict[str, int]]:
        """A copy with the layer and these objects in it, and the offsets of the imports that it now serves."""
        whole, layer = Module(self.architecture), self.layers[system]
        for part in (self, layer):
            start = _append(whole._block, bytes(part._block), 64)
            whole.symbols |= {name: start + offset for name, offset in part.symbols.items()}
            whole._references += [
                _Reference(start + place, kind, target if isinstance(target, str) else start + target, addend)
                for place, kind, target, addend in part._references
            ]
        for code in more:
            whole.add_object(code)
        return whole, {name: start + offset for name, offset in layer.served().items()}

    def _resolve(self, block: bytearray) -> Iterator[_Reference]:
        """Patch what points into the block, and yield the rest."""
        for reference in self._references:
            place, kind, target, addend = reference
            offset = self.symbols.get(target) if isinstance(target, str) else target
            if (offset is None) != (kind in _THROUGH_TABLE):
                raise CodegenError(f"compiled code refers to {target} in a way that stridewise cannot link ({kind})")
            if offset is None:
                yield reference
            else:
                _patch(block, place, kind, offset + addend)

    def flat(self) -> tuple[bytes, list[str]]:
        """The block, and the imports whose addresses belong in its last words."""
        block = bytearray(self._block)
        outward = list(self._resolve(block))
        imports = sorted({str(reference.target) for reference in outward})
        table = _append(block, bytes(8 * len(imports)), 8)
        for place, kind, target, addend in outward:
            _patch(block, place, kind, table + 8 * imports.index(str(target)) + addend)
        return bytes(block), imports

    def relocatable(self, exports: Mapping[str, str]) -> bytes:
        """An object for Linux. `exports` maps its only global names to our symbols, so a program can link several."""
        whole, served = self._with_layer("linux")
        block = bytearray(whole._block)
        outward = list(whole._resolve(block))
        imports = sorted(whole.imports())
        locals_ = [name for name in imports if name in served]
        listed = [*locals_, *exports, *(name for name in imports if name not in served)]
        titles = [".text", ".rela.text", ".symtab", ".strtab", ".note.GNU-stack"]
        names = b"\0" + b"".join(f"{name}\0".encode() for name in (*titles, *listed))

        def named(name: str) -> int:
            return names.index(f"\0{name}\0".encode()) + 1

        def symbol(name: str) -> bytes:
            if name in exports:
                return _SYMBOL.pack(named(name), _GLOBAL | _FUNCTION, 0, 1, self.symbols[exports[name]], 0)
            if name in served:
                return _SYMBOL.pack(named(name), _FUNCTION, 0, 1, served[name], 0)
            return _SYMBOL.pack(named(name), _GLOBAL, 0, 0, 0, 0)

        symbols = bytes(_SYMBOL.size) + b"".join(map(symbol, listed))
        relocations = b"".join(
            _RELOCATION.pack(place, kind, 1 + listed.index(str(target)), addend)
            for place, kind, target, addend in outward
        )
        parts = [  # content, kind, flags, link, info, alignment, entry size; the links count from 1, as `titles`
            (bytes(block), _PROGBITS, _ALLOC | _EXECUTE, 0, 0, _PAGE, 0),
            (relocations, _RELA, _INFO_LINK, 3, 1, 8, _RELOCATION.size),
            (symbols, _SYMTAB, 0, 4, 1 + len(locals_), 8, _SYMBOL.size),
            (names, _STRTAB, 0, 0, 0, 1, 0),
            (b"", _PROGBITS, 0, 0, 0, 1, 0),
        ]
        file, table = bytearray(_HEADER.size), bytes(_SECTION.size)
        for title, (data, kind, flags, *rest) in zip(titles, parts, strict=True):
            table += _SECTION.pack(named(title), kind, flags, 0, _append(file, data, 64), len(data), *rest)
        start, machine = _append(file, table, 8), _MACHINES[self.architecture]
        sizes = _HEADER.size, 0, 0, _SECTION.size, len(parts) + 1, 4
        _HEADER.pack_into(file, 0, b"\x7fELF\2\1\1", 1, machine, 1, 0, 0, start, 0, *sizes)
        return bytes(file)

    def coff(self, exports: Mapping[str, str], gates: Iterable[bytes], imported: str) -> bytes:
        """An object for Windows, as `relocatable`. `gates` define the exports; a DLL's names start with `imported`."""
        whole, served = self._with_layer("windows", gates)
        block, imports = whole.flat()
        listed = [  # name, section or 0, offset, class
            (name, 1, served[name], _STATIC) if name in served else (name.removeprefix(imported), 0, 0, _EXTERNAL)
            for name in imports
        ]
        listed += [(name, 1, whole.symbols[symbol], _EXTERNAL) for name, symbol in exports.items()]
        table, names, symbols = len(block) - 8 * len(imports), bytearray(4), b""
        for name, section, offset, kind in listed:
            place = _append(names, f"{name}\0".encode(), 1)
            symbols += _COFF_SYMBOL.pack(0, place, offset, section, _COFF_FUNCTION, kind, 0)
        struct.pack_into("<I", names, 0, len(names))
        relocations = b"".join(_COFF_RELOCATION.pack(table + 8 * n, n, _ADDR64) for n in range(len(imports)))
        start = _COFF_HEADER.size + _COFF_SECTION.size
        end = start + len(block)
        header = COFF_START + struct.pack("<IIHH", end + len(relocations), len(listed), 0, 0)
        text = _COFF_SECTION.pack(b".text", 0, 0, len(block), start, end, 0, len(imports), 0, _COFF_CODE)
        return header + text + block + relocations + symbols + names
