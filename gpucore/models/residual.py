"""The residual stream, which each block reads and adds to."""

from gpucore import ops
from gpucore.core.tensor import Tensor
from gpucore.ops import Projection


class Residual:
    """A branch that ends in a norm is added by the product that next reads the stream, which saves a launch."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self._waiting: tuple[Tensor, Projection] | None = None

    def project(self, projection: Projection, out: Tensor | None = None) -> Tensor:
        if not self._waiting or out is not None:
            return projection(self.tensor(), out=out)
        both: tuple[Tensor, Tensor] = ops.linear_pair(*self._waiting, self._x, projection)
        self._x, self._waiting = both[0], None
        return both[1]

    def add(self, projection: Projection, y: Tensor) -> None:
        if projection.branch_norm and not projection.post_norm:
            self._waiting = y, projection
        else:
            projection(y, residual=self._x, out=self._x)

    def tensor(self) -> Tensor:
        if self._waiting:
            (y, projection), self._waiting = self._waiting, None
            projection(y, residual=self._x, out=self._x)
        return self._x
