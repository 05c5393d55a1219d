"""Put our docstrings, which are written for `help`, into the form that mkdocstrings reads."""

import re
from typing import Any

import griffe

# "a, b: As in `C`." may run over lines, and stands for an entry for each name.
_SHARED = re.compile(r"^    (\w+(?:,\s+\w+)+):\s+(.*(?:\n {8}.*)*)", re.M)
_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.M)
_NAME = re.compile(r"`(\w+\.)?(\w+)`")
_SHAPES = re.compile(r"^(Input|Output): (.*)\n(?=Output: )", re.M)


class Docstrings(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        public = {
            name: member
            for module in pkg.modules.values()
            for name, member in module.members.items()
            if name in (module.exports or ()) and module.name in pkg.modules.keys() - {"cli"}
        }

        def link(found: re.Match[str]) -> str:
            prefix, name = found.groups()
            if name in public and (prefix == f"{public[name].parent.name}." or name[0].isupper()):
                return f"[{found[0]}][{public[name].path}]"
            return found[0]

        def rewrite(thing: Any) -> None:
            if thing.docstring:
                text = _SHARED.sub(_entries, thing.docstring.value)
                text = _SHAPES.sub(r"\g<0>\n", _NAME.sub(link, text))
                thing.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", text)
            for member in thing.members.values():
                if not member.is_alias:
                    rewrite(member)

        rewrite(pkg)
        for member in public.values():
            if member.is_class:
                _adopt_methods(member.final_target if member.is_alias else member)


def _entries(found: re.Match[str]) -> str:
    return "\n".join(f"    {name}: {found[2]}" for name in re.findall(r"\w+", found[1]))


def _adopt_methods(cls: griffe.Class) -> None:
    """A private base class has no page, so its public methods are shown on its heirs'."""
    for base in cls.mro():
        if any(base.name in (m.exports or ()) for m in cls.package.modules.values()):
            return
        for name, member in base.members.items():
            if name[0] != "_" and name not in cls.members:
                cls.set_member(name, griffe.Alias(name, member))
