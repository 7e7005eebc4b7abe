"""Layers of hyperplanes: the classifier, and the linear layer of Shimizu et al. (2021)."""

import torch
from torch import Tensor

from fmgnn_fast import _checks, ops
from fmgnn_fast.limits import as_curvature, as_size
from fmgnn_fast.nn._curvature import Curved
from fmgnn_fast.ops._planes import plane_logits

FORMS = ("hnn", "ganea", "lorentz")


class _Planes(Curved):
    """A hyperplane for each output, with a row of `weight` as its normal."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        curvature: float | Tensor,
        learn_curvature: bool,
        bias_shape: tuple[int, ...] | None,
    ) -> None:
        super().__init__()
        self.in_channels = as_size("in_channels", in_channels, "width")
        self.out_channels = as_size("out_channels", out_channels, "classes")
        self.curvature = as_curvature(curvature)
        self._hold_curvature(curvature, self.curvature, learn_curvature)
        self.weight = torch.nn.Parameter(torch.empty(out_channels, in_channels))
        self.bias = None if bias_shape is None else torch.nn.Parameter(torch.empty(bias_shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Near the origin a logit is 4 <x, weight>, and a linear layer's coordinate is half that.
        torch.nn.init.normal_(self.weight, std=0.5 * max(self.weight.shape) ** -0.5)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)
        self._reset_curvature(self.curvature)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"


class HyperbolicMLR(_Planes):
    """Logits `[..., out]` of points `[..., in]`: scaled, signed distances to trained hyperplanes.

    With `w` for a row of `weight`, `u = w/‖w‖`, `b` for its part of `bias` and `λ = 2/(1 + k‖x‖²)`:

        hnn:      2‖w‖ arsin_k(λ ⟨x, u⟩ cos_k(2b) - (λ - 1) sin_k(2b))
        ganea:    2‖w‖ dist2plane(x, expmap0(b), w), for a vector b
        lorentz:  ‖w‖ arsin_k(⟨x, u⟩ cos_k(b) - √(1 - k‖x‖²) sin_k(b))

    Args:
        in_channels: the width of a point.
        out_channels: the number of classes.
        form: how a plane is held. `"hnn"` follows Shimizu et al. (2021), and `"ganea"` follows
            Ganea et al. (2018). `"lorentz"` takes space coordinates on the hyperboloid.
        curvature: below 0 a Poincaré ball or a hyperboloid.
        learn_curvature: train it, as the parameter `k`.
        bias: without it, every plane passes through the origin.

    Examples:
        The planes start through the origin, so opposite points have opposite logits.

        >>> head, x = nn.HyperbolicMLR(2, 5), torch.tensor([[0.3, 0.4]])
        >>> head(x).shape, torch.allclose(head(-x), -head(x))
        (torch.Size([1, 5]), True)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        form: str = "hnn",
        curvature: float | Tensor = -1.0,
        learn_curvature: bool = False,
        bias: bool = True,
    ) -> None:
        _checks.check_choice("form", form, FORMS)
        if form == "lorentz":
            _check_not_spherical(curvature, 'form="lorentz"')
        shape = (out_channels, in_channels) if form == "ganea" else (out_channels,)
        super().__init__(
            in_channels, out_channels, curvature, learn_curvature, shape if bias else None
        )
        self.form = form

    def forward(self, x: Tensor) -> Tensor:
        if self.form == "ganea" and self.bias is not None:
            _checks.check_floats(x=x)
            _checks.check_shape(
                "x", x, x.shape[-1:] == (self.in_channels,), "[..., {}]", self.in_channels
            )
            return ops.dist2plane(
                x, ops.expmap0(self.bias, self.k), 2 * self.weight, self.k, scaled=True
            )
        form = "lorentz" if self.form == "lorentz" else "hnn"  # through the origin it is Ganea's
        return plane_logits(x, self.weight.T, self.bias, self.k, form=form)


class PoincareLinear(_Planes):
    """From points `[..., in]` of a ball to points `[..., out]`, after Shimizu et al. (2021).

    The result's signed distance from the j-th coordinate plane is the j-th logit v of
    `HyperbolicMLR`. So it is `project(s/(1 + √(1 - k‖s‖²)))` for `s = sin_k(v)`, and long logits
    do not overflow.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        curvature: at most 0.
        learn_curvature: train it, as the parameter `k`. Past 0, the logits go on to those of a
            sphere, and the step from them to the point stays flat.
        bias: without it, every plane passes through the origin.

    Examples:
        >>> points = nn.PoincareLinear(2, 5)(torch.tensor([[0.6, 0.79]]))
        >>> points.shape, bool(points.norm() < 1)
        (torch.Size([1, 5]), True)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        curvature: float | Tensor = -1.0,
        learn_curvature: bool = False,
        bias: bool = True,
    ) -> None:
        _check_not_spherical(curvature, "PoincareLinear")
        shape = (out_channels,) if bias else None
        super().__init__(in_channels, out_channels, curvature, learn_curvature, shape)

    def forward(self, x: Tensor) -> Tensor:
        return plane_logits(x, self.weight.T, self.bias, self.k, to_point=True)


def _check_not_spherical(curvature: float | Tensor, what: str) -> None:
    if (value := as_curvature(curvature)) > 0:
        raise ValueError(f"curvature must be at most 0 for {what}, got {value}")
