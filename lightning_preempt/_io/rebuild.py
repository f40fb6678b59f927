"""Puts a state tree together again from what `flatten` made. Runs no stored code unless asked to."""

import io
import pickle
import pkgutil
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from lightning_preempt._errors import IncompatibleCheckpointError
from lightning_preempt._io.flatten import Json, placeholder
from lightning_preempt._log import printable
from lightning_preempt._values import dtensors
from lightning_preempt._values.arrays import as_integers
from lightning_preempt._values.objects import ScriptClasses, build, class_name, plain_base, set_attribute
from lightning_preempt._values.types import JOINS, join_bytes

_Items = list[tuple[Json, Json]]
_TemplateFor = Callable[[str, dtensors.Shape], object]  # The live DTensor that a stored one is to be laid out as.

SAFE_LOAD_FIX = (
    "Store plain values instead, allow the class with torch.serialization.add_safe_globals, "
    "or pass weights_only=False if you trust everyone who can write to the store."
)


def rebuild(
    tree: Json,
    tensors: Mapping[str, torch.Tensor],
    *,
    weights_only: bool,
    classes: ScriptClasses | None = None,
    template_for: _TemplateFor = lambda name, shape: None,
) -> Any:
    """With `classes`, the script's own objects are filled in, and get a stand-in where it no longer has their class."""
    return _Rebuilder(tensors, weights_only, classes, template_for).decode(tree)


def tensor_names(node: Json, kinds: Collection[str] = ("tensor", "distributed")) -> set[str]:
    """Those that the tree refers to. The kind "distributed" is for the ones that were sharded."""
    if isinstance(node, dict):
        ((kind, content),) = node.items()
        if kind in kinds:
            return {content[0] if kind == "tensor" else content}
        return tensor_names(content, kinds)
    return set().union(*(tensor_names(each, kinds) for each in node)) if isinstance(node, list) else set()


def items_of(node: Json) -> _Items:
    """Those of a stored mapping, still undecoded. Anything else has none."""
    kinds: Mapping[str, Any] = node if isinstance(node, dict) else {}
    return list(kinds.get("dict") or kinds.get("ordered_dict", [[]])[0])


class _Rebuilder:
    """One walk over a stored tree. A node of the wrong shape raises."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        weights_only: bool,
        classes: ScriptClasses | None,
        template_for: _TemplateFor,
    ) -> None:
        self._template_for = template_for
        self._tensors = dict(tensors)
        self._weights_only = weights_only
        self._classes = classes
        self._kinds: dict[str, Callable[..., object]] = {
            "tensor": self._dense,
            "wrapper": self._wrapper,
            "wrapper_part": self._wrapper_part,
            "object": self._object,
            "member": self._member,
            "pickle": self._unpickle,
        }

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        if tag in JOINS:
            return JOINS[tag](self.decode(content))
        return self._tensors[content] if tag == "distributed" else self._kinds[tag](*content)

    def _dense(self, name: str, order: list[int] | None) -> torch.Tensor:
        if order is not None and type(self._tensors[name]) is torch.Tensor:
            inverse = sorted(range(len(order)), key=order.__getitem__)
            tensor = self._tensors[name]
            if not tensor.permute(order).is_contiguous():
                self._tensors[name] = (
                    as_integers(tensor).permute(order).contiguous().view(tensor.dtype).permute(inverse)
                )
        return self._tensors[name]

    def _wrapper(self, kind: str, place: str, parts: Json) -> object:
        """Its class must be one that the script uses, or that its library has declared safe to load."""
        declared = (each for each in torch.serialization.get_safe_globals() if isinstance(each, type))
        cls: Any = next((each for each in declared if class_name(each) == kind), None)
        cls = cls or (self._classes and self._classes.find(kind))
        if not cls and not self._weights_only:
            cls = pkgutil.resolve_name(kind)
        if not (cls and issubclass(cls, torch.Tensor)):
            raise IncompatibleCheckpointError(
                printable(f"{place} is a {kind}. Import it before `fit`, and pass it to add_safe_globals.")
            )
        return cls.__tensor_unflatten__(*self.decode(parts))

    def _wrapper_part(self, name: str, box: list[list[int]], local: Json) -> object:
        part = dtensors.DTensorPart(*map(tuple, box))
        template = self._template_for(name, part.whole)
        if not (dtensors.is_distributed(template) and dtensors.part_of(template) == part):
            raise IncompatibleCheckpointError(
                f"{printable(name)} is quantized and sharded, and loads only on the mesh that saved it. Use that one."
            )
        return dtensors.like(template, self.decode(local))

    def _object(self, kind: str, place: str, data: Json, member: str | None, contents: Json, items: _Items) -> object:
        if data is not None:
            try:
                return self._unpickle(data, kind, place, optional=False)
            except IncompatibleCheckpointError:
                if self._classes is None:
                    raise
        if self._classes is None:
            return placeholder(kind)  # Not even pickle could hold it.
        cls = self._classes.find(kind)
        missing = self._classes.missing
        attributes = {}
        whole = {}
        missing_before = len(missing)
        for key, node in items:
            name = self.decode(key)
            count = len(missing)
            attributes[name] = self.decode(node)
            if len(missing) == count:
                whole[name] = attributes[name]
        if member is not None and member in getattr(cls, "__members__", ()):
            return getattr(cls, member)
        if cls is None or member is not None or not plain_base(cls):
            missing[place] = kind
            return member or (SimpleNamespace(**attributes) if contents is None else self.decode(contents))
        # Only the script's own instance has what cannot be stored, such as a lock or a function.
        if (
            len(whole) < len(attributes)
            and contents is None
            and (live := self._classes.take_instance(cls, whole)) is not None
        ):
            for name, value in whole.items():
                set_attribute(live, name, value)
            while len(missing) > missing_before:
                missing.popitem()
            return live
        return build(cls, self.decode(contents), attributes)

    def _member(self, data: Json, kind: str, place: str) -> object:
        value = self._unpickle(data, kind, place, optional=True)
        if type(value) is str and self._classes is not None:
            self._classes.missing[place] = kind
        return value

    def _unpickle(self, data: Json, kind: str, place: str, optional: bool) -> object:
        try:
            pickled = io.BytesIO(join_bytes(self.decode(data)))
            return torch.load(pickled, map_location="cpu", weights_only=self._weights_only)
        except MemoryError:
            raise
        except Exception as error:
            if optional:
                return placeholder(kind)
            if self._weights_only and isinstance(error, pickle.UnpicklingError):
                problem = f"and loading it would run code from the store. {SAFE_LOAD_FIX}"
            else:
                problem = f"which failed to load ({error!r}). Make its class importable."
            raise IncompatibleCheckpointError(printable(f"{place} is a {kind}, {problem}")) from None
