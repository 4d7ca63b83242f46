"""Execution order between feeds and fetches, and the tensor lifetimes that follow from it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T", bound=Hashable)
N = TypeVar("N")
V = TypeVar("V", bound=Hashable)

_MOST_NAMES_SHOWN = 12


class CycleError(ValueError):
    """The graph has a cycle. Each of `nodes` feeds the next, and the last feeds the first."""

    def __init__(self, nodes: Sequence[Any], name_of: Callable[[Any], str] = str) -> None:
        self.nodes = list(nodes)
        names = [name_of(node) for node in self.nodes[:_MOST_NAMES_SHOWN]]
        if len(self.nodes) > _MOST_NAMES_SHOWN:
            names.append(f"({len(self.nodes) - _MOST_NAMES_SHOWN} more)")
        super().__init__(f"The graph has a cycle: {' -> '.join([*names, names[0]])}")


class MissingInputError(ValueError):
    """The node named `missing` is not in the graph. `consumer` names its reader, or is None for a fetch."""

    def __init__(self, missing: str, consumer: str | None) -> None:
        self.missing = missing
        self.consumer = consumer
        wanted_as = "is fetched" if consumer is None else f"is an input of '{consumer}'"
        super().__init__(f"Node '{missing}' {wanted_as} but is not in the graph")


class OrderError(ValueError):
    """A sequence of nodes is not a valid execution order."""


def execution_order(
    fetches: Iterable[T],
    inputs_of: Callable[[T], Iterable[T]],
    feeds: Collection[T] = (),
    name_of: Callable[[T], str] = str,
) -> list[T]:
    """Returns the nodes that `fetches` need, producers first, in O(V+E).

    Fetches that are already in a valid order keep it. Feeds that a fetch needs are in the result;
    other feeds, and nodes that only a feed reads, are not. A producer that is in the result comes
    before its consumer even if that consumer is fed, so a feed does not excuse a cycle.

    `inputs_of` may raise KeyError for the node that it is given, or for an input that it looks up.
    """
    if not feeds:
        return _post_order(fetches, inputs_of, name_of)
    fed = set(feeds)
    order = _post_order(fetches, lambda node: () if node in fed else inputs_of(node), name_of)
    needed = set(order)
    return _post_order(order, lambda node: _inputs_that_precede(node, inputs_of, fed, needed), name_of)


def validate_order(
    order: Sequence[T],
    inputs_of: Callable[[T], Iterable[T]],
    feeds: Collection[T] = (),
    name_of: Callable[[T], str] = str,
) -> None:
    """Raises OrderError unless `order` holds each node once, after all that it reads."""
    fed, present = set(feeds), set(order)
    done: set[T] = set()
    for node in order:
        if node in done:
            raise OrderError(f"Node '{name_of(node)}' is in the order twice")
        for producer in _inputs_that_precede(node, inputs_of, fed, present):
            if producer not in done:
                fault = "does not come before it" if producer in present else "is not in the order"
                raise OrderError(f"Node '{name_of(node)}' reads '{name_of(producer)}', which {fault}")
        done.add(node)


def last_uses(
    order: Sequence[N],
    reads: Callable[[N], Iterable[V]],
    writes: Callable[[N], Iterable[V]],
    keep: Collection[V],
) -> list[list[V]]:
    """Returns, for each step, the tensors that can be freed after it. Those in `keep` never are."""
    seen = set(keep)
    freed: list[list[V]] = []
    for node in reversed(order):
        freed.append([t for t in dict.fromkeys((*reads(node), *writes(node))) if t not in seen])
        seen.update(freed[-1])
    return freed[::-1]


def peak_bytes(
    order: Sequence[N],
    reads: Callable[[N], Iterable[V]],
    writes: Callable[[N], Iterable[V]],
    keep: Collection[V],
    size_of: Callable[[V], int],
) -> int:
    """Returns the most memory that is live at once when each tensor is freed after its last use.

    A step holds its inputs and outputs together. A tensor that is read but never written is an
    input, and is live from the start.
    """
    written = {tensor for node in order for tensor in writes(node)}
    inputs = {tensor for node in order for tensor in reads(node)} - written
    peak = live = sum(map(size_of, inputs))
    for node, freed in zip(order, last_uses(order, reads, writes, keep), strict=True):
        live += sum(map(size_of, writes(node)))
        peak = max(peak, live)
        live -= sum(map(size_of, freed))
    return peak


def _inputs_that_precede(node: T, inputs_of: Callable[[T], Iterable[T]], fed: set[T], present: set[T]) -> Iterable[T]:
    if node not in fed:
        return inputs_of(node)
    try:
        return [producer for producer in inputs_of(node) if producer in present]
    except KeyError:  # A feed supplies the value, so what would have computed it may be absent.
        return ()


def _post_order(roots: Iterable[T], inputs_of: Callable[[T], Iterable[T]], name_of: Callable[[T], str]) -> list[T]:
    order: list[T] = []
    done: set[T] = set()
    path: dict[T, Iterator[T]] = {}  # From a root down, each node with its siblings left to visit.
    unvisited = iter(roots)
    while True:
        for node in unvisited:
            if node in done:
                continue
            if node in path:
                consumers_first = list(path)
                raise CycleError([node, *consumers_first[: consumers_first.index(node) : -1]], name_of)
            try:
                producers = tuple(inputs_of(node))
            except KeyError as error:
                raise _missing_input(error, node, list(path), name_of) from error
            if not done.issuperset(producers):
                path[node] = unvisited
                unvisited = iter(producers)
                break
            done.add(node)
            order.append(node)
        else:
            if not path:
                return order
            node, unvisited = path.popitem()
            done.add(node)
            order.append(node)


def _missing_input(error: KeyError, node: T, path: list[T], name_of: Callable[[T], str]) -> MissingInputError:
    if error.args and error.args[0] != node:
        return MissingInputError(str(error.args[0]), name_of(node))
    return MissingInputError(name_of(node), name_of(path[-1]) if path else None)
