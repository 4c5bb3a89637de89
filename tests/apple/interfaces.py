"""Two independent descriptions of Apple's interfaces, reduced to Objective-C type codes."""

import ast
import os
import re
import runpy
import sys
from unittest import mock

from apple.tools import installed

SIZE = "{MTLSize=QQQ}"


class PyObjC:
    """pyobjc's metadata, which has the types of all protocols' methods but only some classes'."""

    def __init__(self):
        self.methods, self.functions, self.constants = {}, {}, {}
        stub = mock.MagicMock(arch="arm64", registerMetaDataForSelector=self._register)
        for framework in ("Foundation", "Metal"):
            with mock.patch.dict(sys.modules, objc=stub):
                names = runpy.run_path(str(installed(f"macos/{framework}/_metadata.py")))
            self.functions |= {name: row[0].decode() for name, row in names["functions"].items()}
            self.constants |= dict(re.findall(r"(\w+)@(\d+)\b", names["enums"]))

    def _register(self, receiver, selector, metadata):
        """Keeps the codes that are known, by position; the result is at 0."""
        described = {index - 1: value for index, value in metadata.get("arguments", {}).items()}
        described[0] = metadata.get("retval", {})
        codes = {i: os.fsdecode(value["type"]) for i, value in described.items() if "type" in value}
        codes = {i: {"Z": "B", "^t": "*"}.get(code, code) for i, code in codes.items()}
        self.methods[receiver.decode(), selector.decode()] = codes

    def codes(self, receiver, selector):
        """pyobjc files the methods of every protocol under NSObject."""
        return self.methods.get((receiver, selector)) or self.methods.get(
            ("NSObject", selector), {}
        )


class MetalCpp:
    """Apple's C++ wrapper, which states the class and the full signature of each method."""

    _METHOD = re.compile(
        r"^_(?:MTL|NS)_INLINE ([^\n(]+) (MTL|NS)::(\w+)(?:<[^>]*>)?::\w+\((.*)\)(?: const)?\n{\n"
        r".*sendMessage<.*_PRIVATE_SEL\((\w+)\)(.*)\);",
        re.MULTILINE,
    )

    def __init__(self):
        root = installed("macos/mlx/include/metal_cpp")
        paths = [*root.glob("Foundation/*.hpp"), *root.glob("Metal/*.hpp")]
        self.text = text = "\n".join(path.read_text() for path in paths)
        enums = re.findall(r"_(MTL|NS)_(?:ENUM|OPTIONS)\(([\w:]+), (\w+)\)\s*{(.*?)}", text, re.S)
        self._underlying = {name: base for _, base, name, _ in enums}
        self._enumerators = {
            prefix + name: value
            for prefix, _, _, body in enums
            for name, value in re.findall(r"(\w+) = ([^,\n]+)", body)
        }
        selectors = dict(re.findall(r'_PRIVATE_DEF_SEL\((\w+),\s*"([^"]+)"\)', text))
        self.methods = {}
        for result, prefix, receiver, parameters, symbol, passed in self._METHOD.findall(text):
            declared = re.findall(r"(?:[^,(]|\([^)]*\))+", parameters) if passed else []
            types = [result, *(re.sub(r"\s*\w+$", "", parameter) for parameter in declared)]
            receiver = "Object" if receiver == "Referencing" else receiver
            self.methods[prefix + receiver, selectors.get(symbol)] = list(map(self._code, types))

    def _code(self, declared):
        name = re.sub(r"\b(const|class) |\w+::| ", "", declared)
        name = self._underlying.get(name, name).removeprefix("NS::")
        plain = {"void": "v", "bool": "B", "UInteger": "Q", "Integer": "q", "Size": SIZE}
        plain["OperatingSystemVersion"] = "{NSOperatingSystemVersion=qqq}"
        pointers = {"void*": "^v", "char*": "*", "Error**": "^@"}
        other = "@?" if "^" in name else "@" if name.endswith("*") else name
        return (plain | pointers).get(name, other)

    def constant(self, name):
        if name not in self._enumerators:
            return None
        value, _, shift = self._enumerators[name].partition(" << ")
        return ast.literal_eval(value) << int(shift or 0)
